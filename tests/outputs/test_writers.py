"""What the writers make of given detections and names."""

import csv
import json
from pathlib import PurePosixPath
from xml.etree import ElementTree
from zipfile import ZipFile

import numpy as np
import pytest
from helpers import detections
from PIL import Image

from cst_d2.media.images import read_image
from cst_d2.outputs.names import output_names
from cst_d2.outputs.prediction import Prediction
from cst_d2.outputs.writers import WRITERS

CLASSES = ["cat", "dog"]


def picture(file, level=0):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (100, 80), (level,) * 3).save(file)
    return file


def write(out, writer, images, classes=CLASSES):
    out.mkdir(exist_ok=True)
    with WRITERS[writer](out, classes) as write_image:
        for file, name, boxes in images:
            write_image(Prediction(file, PurePosixPath(name), read_image(file), boxes))


def test_labelling_tools_get_one_box_for_each_object(tmp_path):
    stacked = detections(
        [10, 10, 40, 40, 0.5, 0],  # the next one with other corners
        [13, 13, 43, 43, 0.9, 0],
        [13, 13, 43, 43, 0.6, 1],  # the same with another class
        [30, 13, 60, 43, 0.4, 1],  # a neighbour
    )
    for writer in ("label-studio", "cvat", "csv"):
        write(tmp_path / "out", writer, [(picture(tmp_path / "a.png"), "a.png", stacked)])
    (task,) = json.loads((tmp_path / "out/tasks.json").read_text())
    regions = [region["value"] for region in task["predictions"][0]["result"]]
    assert [(region["x"], *region["rectanglelabels"]) for region in regions] == [(13, "cat"), (30, "dog")]
    with ZipFile(tmp_path / "out/cvat.zip") as archive:
        boxes = ElementTree.fromstring(archive.read("annotations.xml")).iter("box")
    assert [(round(float(box.get("xtl"))), box.get("label")) for box in boxes] == [(13, "cat"), (30, "dog")]
    assert len((tmp_path / "out/predictions.csv").read_text().splitlines()) == 1 + 4  # these are what `eval` scores


@pytest.mark.parametrize("with_output_names", [True, False])
def test_every_image_arrives_in_cvat_whatever_it_is_called(with_output_names, tmp_path):
    deep = "/".join(["f" * 100] * 3)
    names = ["a/x.png", "b/x.png", "A/x.bmp", "a~~x.png", "a/b/x.png", "a~~b/x.png", "a/b~~x.png", "x.tif"]
    names += ["converted/x.png", "y\x01.png", "y_.png", f"1/{deep}/x.png", f"2/{deep}/x.png"]
    files = [picture(tmp_path / "in" / name, level) for level, name in enumerate(names)]
    names = output_names(files) if with_output_names else names
    write(tmp_path / "out", "cvat", [(file, name, detections()) for file, name in zip(files, names, strict=True)])

    with ZipFile(tmp_path / "out/cvat.zip") as archive:
        archive.extractall(tmp_path / "cvat")
    listed = [node.get("name") for node in ElementTree.parse(tmp_path / "cvat/annotations.xml").iter("image")]
    assert [read_image(tmp_path / "cvat/images" / name)[0, 0, 0] for name in listed] == list(range(len(files)))
    assert len({name.rpartition(".")[0].lower() for name in listed}) == len(files)
    assert listed[:2] == ["a~~x.png", "b~~x.png"]


def test_yolo_rows_are_centres_and_sides_as_fractions(tmp_path):
    write(tmp_path / "out", "yolo", [(picture(tmp_path / "a.png"), "a.png", detections([10, 20, 40, 60, 0.9, 1]))])
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out/labels/a.txt"), [1, 0.25, 0.5, 0.3, 0.5], atol=2e-4)


def test_counts_have_a_row_for_every_image_and_a_distinct_column_for_every_class(tmp_path):
    boxes = detections(*([0, 0, 9, 9, 1, category] for category in (0, 0, 3)))
    file = picture(tmp_path / "a.png")
    classes = ["total", "total (class)", "image", "@cat"]
    write(tmp_path / "out", "counts", [(file, "=a.png", boxes), (file, "b.png", detections())], classes)
    with (tmp_path / "out/counts.csv").open(encoding="utf-8-sig", newline="") as table:
        assert list(csv.reader(table)) == [
            ["image", "total (class) (class)", "total (class)", "image (class)", "'@cat", "total"],
            ["'=a.png", "2", "0", "0", "1", "3"],
            ["b.png", "0", "0", "0", "0", "0"],
        ]
