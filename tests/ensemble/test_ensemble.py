"""`cst-d2 fuse` and `cst-d2 score`."""

import contextlib
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import SHARED, detections, needs_shared, run_python, sample
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from typer.testing import CliRunner

from cst_d2.commands.app import app
from cst_d2.datasets.generated import write_shapes
from cst_d2.ensemble.ensemble import EGGS, Ensemble
from cst_d2.ensemble.fusion import prune
from cst_d2.evaluation.matching import macro_f1, mean_iou
from cst_d2.evaluation.score_file import score_file
from cst_d2.inference.fuse_files import choose_ensemble, fuse_files
from cst_d2.structures.boxes import box_iou
from cst_d2.utils.errors import UserError

EGG_DATA = SHARED / "eggs"
BOX, ELSEWHERE = [10, 10, 30, 30], [60, 60, 90, 90]


def saved(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def box(image, category=0, score=0.9, bbox=(10, 10, 20, 20)):
    key = "image_id" if isinstance(image, int) else "file_name"
    return {key: image, "category_id": category, "score": score, "bbox": list(bbox)}


def submission(*boxes):
    return {"annotations": list(boxes)}


def labels(*names, classes=("egg", "cyst"), first_class=0):
    return {
        "categories": [{"id": at, "name": name} for at, name in enumerate(classes, first_class)],
        "images": [{"id": at, "file_name": name} for at, name in enumerate(names, 7)],
        "annotations": [box(at, first_class) | {"id": at} for at in range(7, 7 + len(names))],
    }


@needs_shared
def test_the_published_submission_and_its_score_without_detectron2(tmp_path):
    inputs, out = sorted((EGG_DATA / "predictions").glob("*.json")), tmp_path / "fused.json"
    code = "import sys; sys.modules.update(torch=None, detectron2=None); from cst_d2.commands.app import main; main()"
    assert run_python("-c", code, "fuse", *inputs, "--preset", "eggs", "--out", out).returncode == 0
    ours, published = (
        sorted(json.loads(file.read_text())["annotations"], key=lambda each: (each["file_name"], -each["score"]))
        for file in (out, EGG_DATA / "published_fusion.json")
    )
    assert len(ours) == len(published) == 2225
    for one, other in zip(ours, published, strict=True):
        assert (one["file_name"], one["category_id"]) == (other["file_name"], other["category_id"])
        assert one["score"] == pytest.approx(other["score"], abs=1e-5)
        corners = [np.reshape(each["bbox"], (2, 2)).cumsum(axis=0) for each in (one, other)]
        assert np.abs(corners[0] - corners[1]).max() <= 2

    figures = json.loads(run_python("-c", code, "score", out, "--data", EGG_DATA / "labels_test.json", "--json").stdout)
    assert (round(figures["mF1"], 4), round(figures["mIoU"], 3)) == (0.9881, 0.940)
    assert all(score_file(file, EGG_DATA / "labels_test.json")["mF1"] < figures["mF1"] for file in inputs)


def test_the_egg_settings_by_hand():
    sure, weak, silent = detections([*BOX, 0.9, 0]), detections([*ELSEWHERE, 0.3, 1]), detections([*BOX, 0.08, 0])
    assert EGGS([sure, sure, silent]).scores == pytest.approx([0.9])  # the third abstains
    assert EGGS([sure, sure, weak]).scores == pytest.approx([0.6])  # here it votes against
    assert EGGS([sure, weak, weak]).scores.tolist() == [0.9]  # 0.3 is too little, so the best box of any
    assert replace(EGGS, fallback=1)([sure, weak, weak]).boxes.tolist() == [ELSEWHERE]
    assert len(replace(EGGS, fallback=2)([sure, weak, silent])) == len(EGGS([silent, silent])) == 0
    assert Ensemble(weights=[3, 1])([sure, detections()]).scores == pytest.approx([0.675])
    assert Ensemble(weights=[0, 1], fill_empty=True)([sure, detections()]).scores.size == 0
    assert Ensemble(weights=[3, 1])([detections([*BOX, 1, 0], [*BOX, 1, 0]), detections()]).scores.tolist() == [1]


@pytest.mark.parametrize("seed", range(5))
def test_pruning_leaves_no_overlap_and_drops_only_what_a_better_box_covers(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 40, (60, 2))
    found = detections(*np.c_[corners, corners + rng.uniform(5, 30, (60, 2)), rng.random(60), rng.integers(3, size=60)])
    kept = prune(found, 0.4)
    assert 0 < len(kept) < 60 and (np.triu(box_iou(kept.boxes, kept.boxes), 1) <= 0.4).all()
    assert ((box_iou(found.boxes, kept.boxes) > 0.4) & (kept.scores >= found.scores[:, None])).any(axis=1).all()


def test_mean_iou_and_macro_f1_by_hand():
    truth = [sample([*BOX, 0], [*ELSEWHERE, 1]), sample([*BOX, 0])]
    found = [
        detections([10, 10, 30, 26, 0.9, 0], [*BOX, 0.2, 0], [*ELSEWHERE, 0.9, 2]),
        detections([10, 10, 30, 18, 1, 0]),
    ]
    assert mean_iou(truth, found) == pytest.approx((1 + 0 + 0.4) / 3)
    # Class 0 has one right of three boxes, for two objects. Class 1 is missed, 2 made up, and 3 has no say.
    assert macro_f1(truth, found, 4) == pytest.approx((2 / 5 + 0 + 0) / 3)


def test_fused_results_score_as_in_pycocotools_and_the_same_in_every_format(tmp_path):
    data = write_shapes(tmp_path / "val", 6, 0)
    rng, truth = np.random.default_rng(0), json.loads(data.read_text())["annotations"]
    inputs = [
        saved(
            tmp_path / name,
            [box(a["image_id"], a["category_id"], rng.random(), a["bbox"] + rng.uniform(-4, 4, 4)) for a in truth],
        )
        for name in ("a.json", "b.json")
    ]
    for kind in ("coco", "challenge", "labels"):
        fuse_files(inputs, tmp_path / f"{kind}.json", Ensemble(), file_format=kind, data=data)
    fuse_files(inputs, tmp_path / "alone.json", Ensemble())
    fuse_files([tmp_path / "labels.json"], tmp_path / "converted.json", Ensemble(iou=1), file_format="challenge")
    with contextlib.redirect_stdout(io.StringIO()):
        (coco := COCO(data)).dataset["info"] = {}
        scorer = COCOeval(coco, coco.loadRes(str(tmp_path / "alone.json")), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert 0.1 < scorer.stats[0] < 0.9
    for name in ("coco", "challenge", "labels", "alone", "converted"):
        figures = score_file(tmp_path / f"{name}.json", data)
        assert [figures[key] for key in ("AP", "AP50", "APm")] == pytest.approx(100 * scorer.stats[[0, 1, 4]])


@pytest.mark.parametrize(
    ("known", "given", "right"),
    [
        (["a.jpg", "b.jpg"], ["b.jpg", "a.jpg"], 2),
        (["data/a.jpg", "data/b.jpg"], ["a.jpg", "B.JPG"], 2),
        (["a.jpg", "b.jpg"], ["C:\\test\\a.jpg", "/test/b.jpg"], 2),
        (["here/a.jpg", "here/b.jpg"], ["there/a.jpg", "there/b.jpg"], 2),
        (["val/a.jpg", "val/b.jpg"], ["val/a.jpg", "train/a.jpg", "train/b.jpg"], 1),
        (["a.jpg", "more/a.jpg"], ["a.jpg"], 1),
    ],
)
def test_images_are_joined_on_their_names(tmp_path, known, given, right):
    figures = score_file(
        saved(tmp_path / "p.json", submission(*map(box, given))), saved(tmp_path / "d.json", labels(*known))
    )
    assert (figures["mIoU"], figures["boxes"]) == (right / 2, right)


def test_named_classes_are_joined_on_their_names(tmp_path):
    first = saved(tmp_path / "a.json", labels("x.jpg"))
    second = labels("y.jpg", "x.jpg", classes=("Cyst", "Egg", "worm"), first_class=1)
    second["annotations"] = [box(8, 2, 0.5), box(7, 3)]
    fuse_files([first, saved(tmp_path / "b.json", second)], out := tmp_path / "out.json", Ensemble())
    fused = json.loads(out.read_text())
    images = {each["id"]: each["file_name"] for each in fused["images"]}
    classes = {each["id"]: each["name"] for each in fused["categories"]}
    rows = [(images[a["image_id"]], classes[a["category_id"]], round(a["score"], 3)) for a in fused["annotations"]]
    assert rows == [("x.jpg", "egg", 0.7), ("y.jpg", "worm", 0.45)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (submission(box("z.jpg")), "None of the images of .*z.jpg"),
        (submission(box("a.jpg")), "could be one/a.jpg or two/a.jpg"),
        (submission(box("one/a.jpg", category=2)), "category_id 2 and no class names"),
        (submission(box("one/a.jpg", score=87)), "box 1, cannot be read: the score 87"),
        ([box(7), box(7, bbox=(0, 0, float("nan"), 1))], "box 2, cannot be read: bbox"),
        ([{"image_id": 7, "category_id": 0, "bbox": BOX}], "no score"),
        (labels("one/a.jpg", classes=["cat"]), r"has the classes \['cat'\]"),
        ({"boxes": []}, "holds no predictions"),
        ([box(7) | {"category_name": name} for name in ("egg", "cyst")], "box 2, .* both egg and cyst"),
        ([3], "box 1, cannot be read"),
    ],
)
def test_a_file_that_would_score_wrongly_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        score_file(saved(tmp_path / "p.json", content), saved(tmp_path / "d.json", labels("one/a.jpg", "two/a.jpg")))


def test_fuse_guesses_nothing_and_overwrites_nothing(tmp_path):
    named, numbered = saved(tmp_path / "a.json", submission(box("a.jpg"))), saved(tmp_path / "b.json", [box(7)])
    whole, empty, out = saved(tmp_path / "c.json", labels("a.jpg")), saved(tmp_path / "e.json", []), tmp_path / "o.json"
    for inputs, options, message in [
        ([named, numbered], {}, "names its images"),
        ([named, whole], {}, "names its classes"),
        ([named], {"file_format": "coco"}, "has the data's image ids"),
        ([whole], {"file_format": "coco"}, "has the data's image ids"),
        ([whole], {"file_format": "challenge"}, "has the data's category ids"),
        ([numbered], {"file_format": "challenge"}, "has file names"),
        ([named, tmp_path], {}, "name the images"),
    ]:
        with pytest.raises(UserError, match=message):
            fuse_files(inputs, out, Ensemble(), **options)
    fuse_files([empty, named], out, Ensemble())
    assert [each["score"] for each in json.loads(out.read_text())["annotations"]] == pytest.approx([0.45])
    with pytest.raises(UserError, match="exists"):
        fuse_files([named], out, Ensemble())
    with pytest.raises(UserError, match="also an input"):
        fuse_files([named], named, Ensemble(), overwrite=True)

    assert choose_ensemble([named, tmp_path / "TOOD.json"], "eggs", None).fallback == 1
    assert choose_ensemble([named, numbered], "eggs", numbered, threshold=0.3) == replace(
        EGGS, fallback=1, threshold=0.3
    )
    for options, message in [
        ({}, "--fallback"),
        ({"weights": [1]}, "takes 2 weights"),
        ({"iou": 55}, "between 0 and 1"),
    ]:
        with pytest.raises(UserError, match=message):
            choose_ensemble([named, numbered], "eggs", None, **options)


def test_a_class_name_on_each_box_counts_for_more_than_its_id_also_after_fusing(tmp_path):
    data = saved(tmp_path / "d.json", labels("a.jpg", first_class=1))
    first = saved(tmp_path / "a.json", [box(7, 0) | {"category_name": "egg"}])
    second = saved(tmp_path / "b.json", [box(7, 2, 0.5) | {"category_name": "Egg"}])
    fuse_files([first, second], fused := tmp_path / "fused.json", Ensemble())
    numbers_as_names = saved(tmp_path / "c.json", [box(7, 1) | {"category_name": "1"}])
    for file in (first, second, fused, numbers_as_names):
        figures = score_file(file, data)
        assert (figures["AP"], figures["boxes"]) == (pytest.approx(100), 1)


def test_results_of_megadetector_are_named(tmp_path):
    image = {"file": "a.jpg", "detections": [{"category": "1", "conf": 0.9, "bbox": [0.1, 0.1, 0.2, 0.2]}]}
    results = saved(tmp_path / "md.json", {"images": [image], "detection_categories": {"1": "egg"}})
    with pytest.raises(UserError, match="MegaDetector"):
        score_file(results, saved(tmp_path / "d.json", labels("a.jpg")))


@pytest.mark.parametrize(("lowest_score", "cut_at"), [(0.001, None), (0.051, None), (0.25, 0.25)])
def test_ap_of_a_file_without_weak_boxes_says_so_beside_the_figure(lowest_score, cut_at, tmp_path):
    file = saved(tmp_path / "p.json", [box(7), box(7, score=lowest_score)])
    arguments = ["score", str(file), "--data", str(saved(tmp_path / "d.json", labels("a.jpg")))]
    assert json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout).get("cut_at") == cut_at
    _, row, *notes = CliRunner().invoke(app, arguments).stdout.splitlines()
    assert ("cut at 0.25" in row) == ("--threshold 0" in notes[-1]) == bool(cut_at)


def test_a_file_that_states_a_threshold_of_zero_is_whole_however_high_its_scores(tmp_path):
    content = labels("a.jpg") | {"annotations": [box(7, score=0.25)], "info": {"score_threshold": 0}}
    assert "cut_at" not in score_file(saved(tmp_path / "p.json", content), saved(tmp_path / "d.json", labels("a.jpg")))


def test_a_fusion_of_cut_files_is_cut_too(tmp_path):
    Image.new("RGB", (100, 100)).save(tmp_path / "a.jpg")
    whole = labels("a.jpg")
    whole["annotations"].append(box(7, 1, score=0.01))
    inputs = [
        saved(tmp_path / "a.json", whole),
        saved(tmp_path / "b.json", whole | {"info": {"score_threshold": 0.005}}),
    ]
    fuse_files(inputs, tmp_path / "fused.json", Ensemble())
    assert score_file(tmp_path / "fused.json", inputs[0])["cut_at"] == 0.005
    with pytest.raises(UserError, match="model-labelled"):
        score_file(inputs[0], tmp_path / "fused.json")
