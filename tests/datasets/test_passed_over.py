"""No object, image or label file is passed over in silence."""

import pytest
from label_files import (
    BOX,
    ROW,
    boxes,
    coco,
    cvat,
    files,
    label_studio,
    labelme,
    picture,
    region,
    said,
    text,
    voc,
    yolo,
)

from cst_d2.datasets.check import check_data, read_everything
from cst_d2.datasets.paths import find_images
from cst_d2.datasets.reading import read_labels, read_unlabeled
from cst_d2.utils.output_folders import OUTPUT_MARKER

RECTANGLE = ("cat", "rectangle", [BOX[:2], BOX[2:]])


@pytest.fixture
def root(tmp_path):
    return picture(tmp_path / "a.jpg").parent


@pytest.mark.parametrize(
    ("write", "place"),
    [
        (lambda root: coco(root / "a.json", annotations=[{"bbox": [1, 2, 3]}, {}]), "annotation 0"),
        (lambda root: coco(root / "a.json", annotations=[{"bbox_mode": 4}, {}]), "bbox_mode"),
        (lambda root: yolo(root, f"0 .5 x .1 .1\n{ROW}"), "line 1"),
        (lambda root: voc(root / "a.xml", [("ant", (1, 2, "", 4)), ("cat", BOX)]).parent, "object 1"),
        (lambda root: labelme(root / "a.json", ("ant", "polygon", [1]), RECTANGLE).parent, "shape 1"),
        (lambda root: label_studio(root / "a.json", results=[region(x=1, y=1, height=1), region()]), "region 1"),
        (
            lambda root: cvat(
                root / "a.xml", shapes='<box label="ant"/><mask label="cat" left="10" top="20" width="30" height="10"/>'
            ),
            "shape 1",
        ),
    ],
)
def test_one_odd_object_is_left_out_and_named(root, write, place):
    dataset = read_labels(write(root))
    assert (boxes(dataset), dataset.classes) == ([BOX], ["cat"]) and place in said(dataset)


def test_the_image_of_an_unreadable_label_file_is_not_background(tmp_path):
    path, image = yolo(tmp_path), picture(tmp_path / "images/train/b.jpg")
    (tmp_path / "labels/train/b.txt").write_text(ROW, encoding="utf-16")
    dataset = read_labels(path)
    assert len(dataset.samples) == 1 and "b.txt: cannot be read (it is not UTF-8" in said(dataset)
    assert [file for problem in dataset.problems for file in problem.images] == [str(image)]


@pytest.mark.parametrize(
    "write",
    [
        lambda root: voc(root / "a.xml"),
        lambda root: labelme(root / "a.json", RECTANGLE),
        lambda root: coco(root / "labels.json", ["a.jpg", "cut.jpg"]),
        lambda root: cvat(root / "annotations.xml"),
        lambda root: (text(root / "a.txt", ROW), text(root / "classes.txt", "cat")),
        lambda root: (text(root / "a.txt", ROW), text(root / "data.yaml", "train: [a.jpg]\nnames: [cat]")),
        lambda root: None,
    ],
)
def test_every_image_in_a_folder_is_used_or_reported(root, write):
    write(root)
    present = [root / "a.jpg", picture(root / "more/b.PNG"), text(root / "cut.jpg", ""), text(root / "a.CR2", "raw")]
    for dataset in (read_everything(root)[0], read_unlabeled(root)):
        reported = [file for problem in dataset.problems for file in problem.images]
        assert sorted([sample.file for sample in dataset.samples] + reported) == sorted(map(str, present))


def test_label_files_and_class_lists_that_are_not_read_are_named(root):
    text(root / "a.txt", ROW)
    assert "classes.txt is missing" in check_data(root)["problems"][0]["message"]
    voc(root / "a.xml"), coco(root / "other.json"), text(root / "classes.txt", "dog")
    problems = said(read_labels(root))
    assert (
        "label files are not read" in problems and ": 2, such as" in problems and "classes.txt: is not used" in problems
    )


@pytest.mark.parametrize("images", [None, "."])
@pytest.mark.parametrize("prefix", ["", "test/"])
def test_one_missing_image_does_not_turn_to_namesakes(tmp_path, prefix, images):
    for name in ("test/1.jpg", "test/2.jpg", "images/1.jpg", "images/2.jpg", "images/3.jpg"):
        picture(tmp_path / name)
    path = coco(tmp_path / "test.json", [f"{prefix}{number}.jpg" for number in (1, 2, 3)])
    dataset = read_labels(path, images=images and tmp_path)
    assert files(dataset, tmp_path) == ["test/1.jpg", "test/2.jpg"] and "3.jpg was not found" in said(dataset)


def test_a_named_file_is_read_or_named_and_own_output_is_no_input(root, caplog):
    odd = picture(root / "b.png").rename(root / "b.download")
    assert find_images([odd, text(root / "notes.txt", "x")]) == [odd]
    assert "notes.txt" in caplog.text
    drawn = picture(root / "out/images/a.jpg")
    text(root / "out" / OUTPUT_MARKER, ""), text(root / "c.dng", "raw")
    assert find_images([root]) == [root / "a.jpg"] and files(read_unlabeled(root), root) == ["a.jpg"]
    assert f"1, such as {drawn}" in caplog.text and "c.dng" in caplog.text
    assert find_images([root / "out"]) == [drawn]
