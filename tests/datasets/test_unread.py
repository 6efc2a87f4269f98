"""`check` never says "No problems" while a file that may hold labels or pictures goes unread."""

import pytest
from label_files import coco, picture, text, yolo
from PIL import Image

from cst_d2.datasets.check import check_data
from cst_d2.datasets.summary import format_summary

UNREAD = {
    "kitti/a.txt": "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64",
    "gt.txt": "1,1,912,484,97,109,0,7,1",
    "a.jpg.json": '{"things": [{"x": 3, "y": 4}]}',
    "other.json": '{"a.jpg": [[10, 20, 40, 30]]}',
    "a.geojson": '{"type": "FeatureCollection", "features": []}',
    "via.json": '{"a.jpg1": {"regions": [{"shape_attributes": {}}]}}',
    "dlib.xml": '<dataset><box top="1" left="2"/></dataset>',
    "boxes.shp": "binary",
    "boxes.mat": "binary",
    "labels.zip": "binary",
    "clip.ts": "binary",
    "clip.dav": "binary",
    "photo": "binary",
}


@pytest.fixture(params=["bare", "coco"])
def folder(request, tmp_path):
    picture(tmp_path / "a.jpg")
    if request.param == "coco":
        coco(tmp_path / "labels.json")
    return tmp_path


def messages(path):
    return [problem["message"] for problem in check_data(path)["problems"]]


@pytest.mark.parametrize("name", UNREAD)
def test_a_file_that_may_hold_labels_or_pictures_is_named(folder, name):
    file = text(folder / name, UNREAD[name])
    assert [str(file) in message for message in messages(folder)] == [True]


@pytest.mark.parametrize(("name", "format_name"), [("via.json", "VIA"), ("a.geojson", "GeoJSON")])
def test_a_known_format_is_named_with_a_way_out(folder, name, format_name):
    text(folder / name, UNREAD[name])
    (message,) = messages(folder)
    assert format_name in message and "COCO JSON" in message


def test_notes_and_scripts_are_counted_but_are_no_problem(folder):
    for name in ("README.roboflow.txt", "LICENSE", "paper.pdf", "convert.py", "Thumbs.db"):
        text(folder / name, "Versions 1, 2, 3, 4")
    text(folder / "camera.json", '{"lens": "wide"}')
    summary = check_data(folder)
    assert summary["other_files"] == 6 and format_summary(summary).endswith("No problems.")


def test_a_video_in_a_folder_that_a_data_yaml_names_is_reported(tmp_path):
    data_yaml = yolo(tmp_path)
    video = text(tmp_path / "images/train/day 2/clip.asf", "binary")
    assert [str(video) in message for message in messages(data_yaml)] == [True]


def test_the_further_pages_of_a_tiff_are_reported(tmp_path):
    page = Image.effect_noise((100, 50), 50)
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page])
    bare = messages(tmp_path)
    assert messages(coco(tmp_path / "labels.json", ["a.tif"])) == bare
    assert ["only the first is read" in message for message in bare] == [True]


def test_labels_without_a_size_on_a_photo_that_exif_turns_are_reported(tmp_path):
    data_yaml = yolo(tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.effect_noise((100, 50), 50).save(tmp_path / "images/train/a.jpg", exif=exif)
    assert ["EXIF turns" in message for message in messages(data_yaml)] == [True]
