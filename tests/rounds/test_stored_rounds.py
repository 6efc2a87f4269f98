"""A rounds folder that the first release made, with stand-ins for its checkpoints, and which images stay held out."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import NARROW
from PIL import Image

from cst_d2.rounds import members, pipeline
from cst_d2.rounds.data import read_images
from cst_d2.rounds.pipeline import run_rounds
from cst_d2.rounds.settings import load_settings
from cst_d2.runs.folder import RunFolder
from cst_d2.runs.history import record_images
from cst_d2.structures.dataset import Sample

STORED = Path(__file__).with_name("format_1.json")  # from a file's path in the folder to its content


def write_labels(file, names, seed=0):
    """Noise with one box each. Bitmaps have the same bytes whichever version of Pillow writes them."""
    random, images, boxes = np.random.RandomState(seed), [], []
    for number, name in enumerate(names, start=1):
        (path := file.parent / name).parent.mkdir(exist_ok=True)
        Image.fromarray(random.randint(256, size=(8, 8, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)).save(path)
        images.append({"id": number, "file_name": name, "width": 32, "height": 32})
        boxes.append({"id": number, "image_id": number, "category_id": 1 + (number == 2), "bbox": [number, 4, 9, 12]})
    classes = [{"id": 1, "name": "egg"}, {"id": 2, "name": "rare"}]
    file.write_text(json.dumps({"images": images, "annotations": boxes, "categories": classes}))


def project(root, *more, names=tuple(f"labeled/{name}.bmp" for name in "abcdefgh"), labeled=("labels.json",)):
    write_labels(root / "labels.json", names), write_labels(root / "pool.json", ["pool/x.bmp", "pool/y.bmp"], 1)
    config = {
        "DATA": {"LABELED": [str(root / name) for name in labeled], "UNLABELED": str(root / "pool"), "HOLD_OUT": 0.25},
        "ROUNDS": 1,
        "MASK_MODEL": "ellipse",
        "MEMBERS": {"gfl": {"PRESET": "paper", "METHOD": "cst"}, "htc": {"PRESET": "paper", "WEIGHT": 2}},
        "SETTINGS": {"SOLVER": {"MAX_ITER": 6, "STEPS": [4]}, "MODEL": {"DENSE": {"NUM_CONVS": 1}}},
    }
    (root / "rounds.yaml").write_text(yaml.safe_dump(config))
    return load_settings(root / "rounds.yaml", [*NARROW, *more])


def held_out(settings, root, *earlier):
    """The validation and the training images' names, after an earlier start in another place held out these."""
    folder = RunFolder(root / "earlier")
    folder.data.mkdir(parents=True, exist_ok=True)
    folder.rounds.write_text(json.dumps({"settings": {"data": {"hold_out": 0.25}}}))
    (folder.data / "val.json").write_text(json.dumps({"images": [{"file_name": f"/old/{name}"} for name in earlier]}))
    images = read_images(settings, folder)
    parts = (images.val.samples, images.labeled.samples + images.unlabeled.samples)
    return [{Path(sample.file).relative_to(root).as_posix() for sample in part} for part in parts]


def test_a_stored_folder_goes_on_where_it_was_and_redoes_nothing(tmp_path, monkeypatch):
    run, stored, trained = tmp_path / "run", json.loads(STORED.read_text()), []
    for name, content in stored.items():
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text(content)
    note = run / "round1" / "htc" / "stage.json"
    note.write_text(json.dumps(json.loads(note.read_text()) | {"done": False}))
    monkeypatch.setattr(members.MemberPlan, "train", lambda self, out, **_: trained.append(out))
    monkeypatch.setattr(members, "gflops", lambda detector: 1.0)
    monkeypatch.setattr(pipeline, "write_report", lambda runs: None)
    run_rounds(project(tmp_path), run)
    assert trained == [note.parent] and not (run / "superseded").exists()
    before = json.loads(stored["results.json"])
    assert json.loads((run / "results.json").read_text()) == before | {"fused": before["fused"] | {"default": True}}


def test_the_images_that_were_held_out_stay_so_unless_their_share_changes_or_one_is_gone(tmp_path):
    settings, earlier = project(tmp_path), {"labeled/a.bmp", "labeled/e.bmp"}
    fresh = held_out(settings, tmp_path)[0]
    assert held_out(settings, tmp_path, *earlier)[0] == earlier != fresh
    assert held_out(settings, tmp_path, "labeled/c.bmp")[0] == {"labeled/c.bmp"}  # whole groups miss the exact share
    assert held_out(settings, tmp_path, "labeled/a.bmp", "labeled/gone.bmp")[0] == fresh
    assert len(held_out(project(tmp_path, "DATA.HOLD_OUT", "0.5"), tmp_path, *earlier)[0]) == 4


@pytest.mark.parametrize("earlier", [(), ("labeled/a_jpg.rf.1.bmp", "labeled/c_jpg.rf.2.bmp")])
def test_no_sibling_of_a_validation_image_is_labelled_or_pseudo_labelled(tmp_path, earlier):
    names = [f"labeled/{photo}_jpg.rf.{copy}.bmp" for photo in "acde" for copy in (1, 2)]
    write_labels(tmp_path / "more.json", [f"pool/{photo}_jpg.rf.3.bmp" for photo in "acde"], 2)
    val, training = held_out(project(tmp_path, names=names), tmp_path, *earlier)
    assert len(val) == 2 and len(training) == 6 + 3 + 2
    assert {Path(name).name[0] for name in val}.isdisjoint(Path(name).name[0] for name in training)


def test_what_a_members_starting_weights_were_trained_on_is_not_held_out(tmp_path):
    first = held_out(project(tmp_path), tmp_path)[0]
    source = RunFolder(tmp_path / "source")
    record_images(source, [Sample(str(tmp_path / name), 32, 32, ()) for name in first], [], [])
    source.config.touch(), source.final.touch()
    settings = project(tmp_path, "MEMBERS.htc.SETTINGS.MODEL.WEIGHTS", str(source.final))
    val = held_out(settings, tmp_path, *first)[0]
    assert len(val) == 2 and val.isdisjoint(first)


def test_several_labelled_sets_are_merged(tmp_path):
    write_labels(tmp_path / "more.json", [f"more/{name}.bmp" for name in "klmn"], 2)
    val, training = held_out(project(tmp_path, labeled=("labels.json", "more.json")), tmp_path)
    assert (len(val), len(training)) == (4, 8 + 2)  # the smaller folder is held out whole
