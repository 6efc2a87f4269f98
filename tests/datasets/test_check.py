import json
import shutil
from dataclasses import replace

import pytest
from helpers import SHARED, needs_shared, sample
from PIL import Image

from cst_d2.datasets.check import check_data
from cst_d2.datasets.classes import align_classes
from cst_d2.datasets.reading import read_labels
from cst_d2.datasets.summary import format_summary, summarize
from cst_d2.splitting.identity import shared_images
from cst_d2.structures.dataset import Dataset, Problem


@pytest.fixture
def data_yaml(tmp_path):
    """Two images a split, of one file size; only those called a have a label."""
    for shade, name in enumerate(("train/a", "train/b", "val/a", "val/b")):
        for folder in ("images", "labels"):
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (200, 100), shade).save(tmp_path / f"images/{name}.bmp")
        if name.endswith("a"):
            (tmp_path / f"labels/{name}.txt").write_text("1 .5 .5 .2 .4")
    (tmp_path / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [ant, cat]")
    return tmp_path / "data.yaml"


@needs_shared
@pytest.mark.parametrize(
    ("name", "split", "counts"),
    [
        # One split at a time, since the search for leaks between large ones would take most of the time.
        ("blood_cells/data.yaml", "train", {"train": (850, 14989)}),
        ("blood_cells/data.yaml", "val", {"val": (244, 4331)}),
        ("blood_cells/data.yaml", "test", {"test": (127, 2301)}),
        ("pcb_defects", "train", {"train": (1000, 3645)}),
        ("pcb_defects", "val", {"val": (500, 1706)}),
        ("fruits/data.yaml", "train", {"train": (900, 3402)}),
        ("fruits/data.yaml", "val", {"val": (250, 818)}),
        ("VOC2007", None, {"trainval": (35, 78), "test": (35, 101)}),
        ("VOC2012", None, {"trainval": (30, 94)}),
        ("nuclei/train.json", None, {None: (60, 1655)}),
        ("nuclei/val.json", None, {None: (20, 474)}),
        ("coco/annotations/instances_train2017.json", None, {None: (50, 470)}),
        ("coco/annotations/instances_val2017.json", None, {None: (50, 382)}),
        ("eggs/test6.json", None, {None: (6, 6)}),
    ],
)
def test_the_counts_of_the_real_sets(name, split, counts):
    summary = check_data(SHARED / name, split=split)
    assert [summary["images"], summary["boxes"]] == [sum(column) for column in zip(*counts.values(), strict=True)]
    assert summary["splits"] == {name: {"images": a, "boxes": b} for name, (a, b) in counts.items() if name}
    assert sum(summary["boxes_per_class"].values()) == summary["boxes"]
    assert summary["crowd_regions"] == 5 * name.startswith("coco")


@needs_shared
@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("eggs/labels_train.json", (11000, 11031)),
        ("eggs/labels_test.json", (2200, 2228)),
        ("exports/cvat_coco_voc100.json", (100, 273)),
    ],
)
def test_the_counts_of_real_labels_without_images(name, counts):
    summary = check_data(SHARED / name)
    assert (summary["images"], summary["boxes"]) == counts
    assert ["--images" in problem["message"] for problem in summary["problems"]] == [True]


def test_the_summary_counts_images_without_labels(data_yaml):
    summary = json.loads(json.dumps(check_data(data_yaml), allow_nan=False))
    assert (summary["images"], summary["images_without_labels"]) == (4, 2)
    assert summary["boxes_per_class"] == {"ant": 0, "cat": 2}
    assert summary["object_sizes"] == {"min": 40, "median": 40, "max": 40, "small": 0, "medium": 2, "large": 0}
    assert "4 images, 2 boxes\n  train  2 images, 1 box\n" in format_summary(summary)
    assert check_data(data_yaml, split="valid")["images"] == 2
    assert summarize(read_labels(data_yaml)).keys() == summary.keys()


def test_yolo_labels_without_images_are_counted(data_yaml):
    shutil.rmtree(data_yaml.parent / "images")
    summary = check_data(data_yaml)
    assert (summary["images"], summary["boxes"], summary["object_sizes"], len(summary["problems"])) == (2, 2, None, 1)


def test_a_copy_in_the_validation_set_is_reported(data_yaml):
    images = data_yaml.parent / "images"
    assert shared_images(read_labels(data_yaml), read_labels(data_yaml, split="val")) == {}
    shutil.copy(original := images / "train/a.bmp", copy := images / "val/b.bmp")
    assert shared_images(read_labels(data_yaml), read_labels(data_yaml, split="val")) == {str(copy): str(original)}
    assert check_data(data_yaml)["problems"][-1] == {
        "file": str(copy),
        "message": f"is in the val split and also in the train split, as {original}",
    }


def test_one_folder_for_both_splits_is_counted_once(data_yaml):
    data_yaml.write_text("train: images/train\nval: images/train\nnames: [ant, cat]")
    summary = check_data(data_yaml)
    assert (summary["images"], summary["boxes"]) == (2, 1)
    assert list(summary["splits"]) == ["train"]
    assert "the val split only repeats the train split" in summary["problems"][0]["message"]


def test_nothing_but_crowds_is_said_aloud():
    summary = summarize(Dataset("a.json", ["cat"], [sample((0, 0, 9, 9, 0), crowd=True)]))
    assert "nothing to train on" in summary["problems"][0]["message"]


def test_classes_are_matched_by_name():
    dataset = Dataset(
        "val.json", ["unused", " Cat", "e\u0301", "a", "A"], [sample(*((0, 0, 9, 9, n) for n in (1, 2, 3, 4)))]
    )
    aligned = align_classes(dataset, classes := ["A", "é", "a", "extra", "cat"])
    assert (aligned.classes, [each.category for each in aligned.samples[0].annotations]) == (classes, [4, 1, 2, 0])


@pytest.mark.parametrize(("own", "classes"), [(["dog"], ["cat"]), (["dog"], ["Dog", "DOG"]), (["dog", "Dog"], ["Dog"])])
def test_an_unknown_or_ambiguous_class_is_never_taken_for_a_known_one(own, classes):
    aligned = align_classes(Dataset("val.json", own, [sample((0, 0, 9, 9, 0))]), classes)
    assert (aligned.classes, aligned.samples[0].annotations[0].category) == ([*classes, "dog"], len(classes))


def test_user_text_cannot_steer_the_terminal():
    dataset = Dataset("a", ["\x1b[2J{0}细胞"], [sample((0, 0, 9, 9, 0))])
    text = format_summary(summarize(replace(dataset, problems=[Problem("a\nb\udcff.jpg", "\u202ebad")])))
    assert "\\x1b[2J{0}细胞" in text
    assert text.endswith("1 problem:\n  a\\nb\\udcff.jpg: \\u202ebad")
