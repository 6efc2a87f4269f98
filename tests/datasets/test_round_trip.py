"""To Label Studio or CVAT and back. The exports are built as benchmarks/round_trip has seen the tools write them."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from urllib.parse import unquote
from xml.etree import ElementTree
from zipfile import ZipFile

import numpy as np
import pytest
from helpers import detections
from label_files import coco, picture, text, voc
from pictures import labeled, names, photos, save, scene, start
from PIL import Image

from cst_d2.datasets.check import check_data
from cst_d2.datasets.listing import read_listing
from cst_d2.datasets.reading import read_labels, read_truth
from cst_d2.datasets.seal import CVAT, seal
from cst_d2.media.images import read_image
from cst_d2.outputs.prediction import Prediction
from cst_d2.outputs.writers import WRITERS
from cst_d2.planning.options import TrainOptions
from cst_d2.planning.selection import select_images
from cst_d2.planning.start import Start
from cst_d2.splitting.sources import sources
from cst_d2.utils.errors import UserError
from cst_d2.utils.output_folders import OUTPUT_MARKER

CLASSES = ["cat", '<a & "b">']
FOUND = detections([10, 20, 40, 30, 0.9, 0], [50.25, 5, 90, 45.5, 0.8, 1])
BOXES = [("cat", (10, 20, 40, 30)), (CLASSES[1], (50.25, 5, 90, 45.5))]
NAMES = ["accepted.png", "day 2/corrected (é+#1).jpg", "empty.tif", "untouched.png"]


def write(out, images, formats, classes=CLASSES):
    text(out / OUTPUT_MARKER, "")
    with ExitStack() as stack:
        writers = [stack.enter_context(WRITERS[name](out, classes)) for name in formats]
        for file, name, found in images:
            for writer in writers:
                writer(Prediction(file, PurePosixPath(name), read_image(file), found))
    return out


@pytest.fixture
def batch(tmp_path):
    """The output folder, on a computer that has the same images in another place."""
    images = [(save(tmp_path / "first/pool" / name, 50 + at), name, FOUND) for at, name in enumerate(NAMES)]
    out = write(tmp_path / "first/batch", images, ["label-studio", "cvat", "coco", "yolo", "csv"])
    save(out / "pictures" / NAMES[1], 99)
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in out.rglob("*") if file.is_file())
    shutil.copytree(tmp_path / "first", tmp_path, symlinks=True, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "first")
    return tmp_path / "batch"


def selected(batch, export, **options):
    """The new labelled images' boxes by the scene that they show, and the scenes of the unlabelled images."""
    old = labeled(batch.parent / "old", photos(range(3)))
    val = labeled(batch.parent / "val", photos([9]))
    chosen = select_images([old, export], batch.parent / "pool", val, **options)

    def shown(sample):
        return np.argmin([np.abs(read_image(sample.file) - np.int16(scene(50 + at))).mean() for at in range(4)])

    classes, new = chosen.labeled.classes, chosen.labeled.samples[3:]
    assert classes == (CLASSES if new else CLASSES[:1])  # a class that only a model's boxes have is not learned
    boxes = {shown(s): [(classes[a.category], pytest.approx(a.box, abs=0.1)) for a in s.annotations] for s in new}
    return boxes, {shown(sample) for sample in chosen.unlabeled.samples}


EXPECTED = {0: BOXES, 1: BOXES[1:], 2: []}, {3}


@pytest.mark.parametrize("place", ["beside", "inside", "uploaded", "uploaded and named"])
def test_label_studio(batch, place):
    tasks = json.loads((batch / "tasks.json").read_text())
    config = ElementTree.parse(batch / "label_config.xml")
    assert [node.get("value") for node in config.iter("Label")] == CLASSES
    for task in tasks:
        with Image.open(batch.parent / unquote(task["data"]["image"].removeprefix("/data/local-files/?d="))) as image:
            assert image.format in ("PNG", "JPEG")
        assert "Model-labelled" in task["predictions"][0]["model_version"]
    with pytest.raises(UserError, match="only predictions"):
        read_labels(batch / "tasks.json")

    uploads = [
        "86b20f0a-accepted.png",
        "8098d732-corrected_%C3%A91.jpg",
        "cb0ec2d2-empty.png",
        "234142b9-untouched.png",
    ]
    for at, task in enumerate(tasks):
        task["annotations"] = [{"result": task["predictions"][0]["result"][at:], "was_cancelled": at == 3}]
        if "uploaded" in place:
            task["data"]["image"] = f"/data/upload/2/{uploads[at]}"
    export = text((batch if place in ("inside", "uploaded") else batch.parent) / "export.json", json.dumps(tasks))
    assert selected(batch, export, images=batch if "named" in place else None) == EXPECTED


@pytest.mark.parametrize("with_images", [True, False])
def test_cvat(batch, with_images):
    with ZipFile(batch / "cvat.zip") as archive:
        root = ElementTree.fromstring(archive.read("annotations.xml"))
        assert {*archive.namelist()} == {"annotations.xml", *(f"images/{e.get('name')}" for e in root.iter("image"))}
        assert all(name.count("/") <= 1 for name in archive.namelist())  # CVAT looks no deeper
        archive.extractall(folder := batch.parent / "export")
    with pytest.raises(UserError, match="still have the tag"):
        read_labels(folder)

    accepted, corrected, empty, _ = root.iter("image")
    accepted.remove(accepted.find("tag"))
    corrected.remove(corrected[0])
    empty[:] = []
    ElementTree.ElementTree(root).write(export := (folder if with_images else batch) / "annotations.xml")
    assert selected(batch, export) == EXPECTED


def test_untouched_images_are_known_in_cvats_other_formats_too(batch):
    with ZipFile(batch / "cvat.zip") as archive:
        images = list(ElementTree.fromstring(archive.read("annotations.xml")).iter("image"))
    classes, entries = ["cat", "model-labelled", CLASSES[1]], []
    for at, image in enumerate(images):
        for box in reversed(image.findall("box")[at == 1 :]):
            x1, y1, x2, y2 = (float(box.get(key)) for key in ("xtl", "ytl", "xbr", "ybr"))
            category = 0 if at == 2 else classes.index(box.get("label"))
            entries.append({"image_id": at, "category_id": category, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": at, "name": name} for at, name in enumerate(classes)]
    export = coco(batch / "default.json", [image.get("name") for image in images], entries, categories)
    assert select_images(export).labeled.classes == CLASSES
    assert selected(batch, export) == ({1: BOXES[1:], 2: [("cat", box) for _, box in BOXES[::-1]]}, {0, 3})


@pytest.fixture(params=["predictions.json", "predictions.csv", "labels"])
def copied_predictions(request, batch):
    """One format of predict's labels with the images, in a folder that shows nothing of where they came from."""
    folder = batch.parent / "elsewhere"
    shutil.copytree(batch / "images", folder / "images")
    if request.param == "labels":
        shutil.copytree(batch / "labels", folder / "labels")
        return folder
    if request.param.endswith(".csv"):
        return shutil.copy(batch / request.param, folder / "boxes.csv")
    content = json.loads((batch / request.param).read_text())
    annotations = [{key: value for key, value in entry.items() if key != "score"} for entry in content["annotations"]]
    return text(folder / "boxes.json", json.dumps(content | {"annotations": annotations[::-1], "info": {}}, indent=1))


def test_a_models_labels_are_never_validated_on_wherever_they_are_copied(batch, copied_predictions):
    assert check_data(copied_predictions)["model_labelled_images"] == 4
    assert selected(batch, copied_predictions) == ({}, {0, 1, 2, 3})
    alone = select_images(copied_predictions)
    assert (len(alone.labeled.samples), alone.val.samples) == (4, [])
    with pytest.raises(UserError, match="model-labelled and unchanged"):
        select_images(batch.parent / "old.json", val=copied_predictions)
    with pytest.raises(UserError, match="model-labelled and unchanged"):
        read_truth(copied_predictions, None, None)


def test_a_models_labels_are_known_without_their_images(batch):
    (folder := batch.parent / "elsewhere").mkdir()
    listing = read_listing(shutil.copy(batch / "predictions.json", folder / "boxes.json"))
    assert [sample.is_model_labelled for sample in listing.dataset.samples] == [True] * 4


def test_only_the_images_whose_boxes_were_changed_count_as_labelled(batch):
    corrected, _, nothing_found = ((batch / "labels" / name).with_suffix(".txt") for name in NAMES[1:])
    corrected.write_text(corrected.read_text().splitlines()[1])
    nothing_found.write_text("")
    assert selected(batch, batch / "data.yaml") == ({1: BOXES[1:]}, {0, 2, 3})
    assert names(read_truth(batch / "data.yaml", None, None)) == {Path(NAMES[1]).name}


def test_untouched_boxes_are_known_in_cvats_voc_export(tmp_path):
    (box,) = seal(detections([2, 3, 20, 30, 0.9, 0]), ["cell"], (100, 50), CVAT).boxes
    for stem, corners in (("untouched", box), ("moved", box + 1)):
        voc(picture(tmp_path / f"{stem}.png").with_suffix(".xml"), [("cell", corners)])
    text(tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:::\ncell:::\nmodel-labelled:::\n")
    truth = read_truth(tmp_path, None, None)
    assert (truth.classes, names(truth)) == (["cell"], {"moved.png"})


def test_predictions_on_a_val_split_are_not_validated_on(tmp_path):
    images = [(save(tmp_path / name, 50 + at), name, FOUND) for at, name in enumerate(["train/a.png", "val/b.png"])]
    out = write(tmp_path / "out", images, ["coco"])
    chosen = select_images([labeled(tmp_path / "old", photos(range(5))), out / "predictions.json"])
    assert (names(chosen.labeled) | names(chosen.val), names(chosen.unlabeled)) == ({*photos(range(5))}, {"a.png"})


def test_one_project_may_hold_several_folders_with_namesakes(tmp_path):
    tasks = []
    for number in range(2):
        image = save(tmp_path / f"camera{number}" / "a.png", number), "a.png", FOUND
        out = write(tmp_path / f"batch{number}", [image], ["label-studio"])
        tasks += [task | {"annotations": task["predictions"]} for task in json.loads((out / "tasks.json").read_text())]
    files = [sample.file for sample in read_labels(text(out / "export.json", json.dumps(tasks))).samples]
    assert files == [str(tmp_path / f"batch{number}/images/a.png") for number in range(2)]


@pytest.mark.parametrize("name", ["550e8400-e29b.png", "é (1).png"])
def test_an_exports_prefix_comes_before_any_other(tmp_path, name):
    file = save(tmp_path / "images" / name, 0)
    stated = name if name.isascii() else "8098d732-%C3%A9_1.png"
    assert read_labels(coco(tmp_path / "result.json", [f"images/a236fd08__{stated}"])).samples[0].file == str(file)


def test_a_photo_that_exif_turns_is_shown_upright(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    scene(0).save(file := tmp_path / "a.jpg", exif=exif)
    write(tmp_path / "out", [(file, "a.jpg", detections())], ["label-studio"], [])
    with Image.open(tmp_path / "out/converted/a.jpg") as image:
        assert (image.size, dict(image.getexif())) == ((50, 100), {})


@pytest.mark.parametrize("with_own_video", [False, True])
def test_no_validation_image_returns_to_training(tmp_path, with_own_video):
    """Neither for a class that only it has, nor because it had to share its video with training."""
    old = {f"reef_frame_{at:03}.png": at for at in range(10)} if with_own_video else photos(range(10))
    first = start(tmp_path / "run1", labeled=labeled(tmp_path / "a", old))
    again = labeled(tmp_path / "a", old, lambda name: ["cat", *["new"] * (name == min(names(first.val)))])
    new = labeled(tmp_path / "b", photos(range(20, 40)))
    second = start(tmp_path / "run2", tmp_path / "run1", labeled=[again, new])
    assert names(first.val) < names(second.val)
    assert names(first.labeled) < names(second.labeled)


def test_a_run_with_more_labels_keeps_the_given_validation_set(tmp_path):
    old, val = (text(tmp_path / name, "") for name in ("old.json", "val.json"))
    earlier = Start("", "", earlier_options=TrainOptions(labeled=old, val=val).as_json())
    assert Path(earlier.with_earlier_validation(TrainOptions(labeled=[old, "new.json"])).val) == val
    assert earlier.with_earlier_validation(TrainOptions(labeled="other.json")).val is None
    assert earlier.with_earlier_validation(TrainOptions(labeled=old, val="own.json")).val == "own.json"


@pytest.mark.parametrize(
    "placed", ["batch/images/cam1/frame_0002.jpg", "batch/converted/cam1/frame_0002.png", "cvat/cam1~~frame_0002.jpg"]
)
def test_an_image_that_was_sent_out_for_labelling_has_the_source_of_its_original(placed, tmp_path):
    (tmp_path / "batch").mkdir()
    (tmp_path / "batch" / OUTPUT_MARKER).touch()
    pool = [f"pool/cam{camera}/frame_000{number}.jpg" for camera in (0, 1) for number in (1, 2)]
    copy, other_video, _, own_video, _ = sources([str(tmp_path / each) for each in (placed, *pool)])
    assert copy.scene == own_video.scene != other_video.scene


def test_frames_of_one_folder_stay_one_video_over_several_batches(tmp_path):
    for number in (1, 2):
        (tmp_path / f"batch{number}").mkdir()
        (tmp_path / f"batch{number}" / OUTPUT_MARKER).touch()
    first, second = sources([str(tmp_path / f"batch{number}/images/frame_{number}.jpg") for number in (1, 2)])
    assert first.scene and first == second
