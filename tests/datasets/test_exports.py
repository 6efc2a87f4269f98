"""What labelling tools and scripts write beside the plain forms."""

import json
from pathlib import Path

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
    yolo,
)
from PIL import Image

from cst_d2.datasets.reading import read_labels, read_unlabeled
from cst_d2.utils.errors import UserError

RECTANGLE = ("cat", "rectangle", [BOX[:2], BOX[2:]])
UPRIGHT = (20, 10, 30, 40)  # BOX turned by 90° about its centre


@pytest.fixture
def root(tmp_path):
    return picture(tmp_path / "a.jpg").parent


def names(dataset):
    return [dataset.classes[label.category] for sample in dataset.samples for label in sample.annotations]


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({"bbox": BOX, "bbox_mode": 0}, ""),
        ({"bbox_mode": 1}, ""),
        ({"bbox": [40, 30, -30, -10]}, "negative"),
        ({"bbox": [0.1, 0.4, 0.3, 0.2]}, "normalised"),
        ({"attributes": {"rotation": "sideways"}}, ""),
    ],
)
def test_other_ways_to_write_a_coco_box(root, entry, problem):
    dataset = read_labels(coco(root / "a.json", annotations=[entry]))
    assert (boxes(dataset), len(dataset.problems)) == ([BOX], bool(problem)) and problem in said(dataset)


def test_cocos_ignore_flag_makes_a_crowd_region(root):
    dataset = read_labels(coco(root / "a.json", annotations=[{"ignore": 0}, {"ignore": 1}]))
    assert [label.crowd for label in dataset.samples[0].annotations] == [False, True]


def test_a_panoptic_file_gives_the_boxes_of_its_things(root):
    segments = [{"category_id": 1, "bbox": [10, 20, 30, 10]}, {"category_id": 2, "bbox": [0, 0, 100, 9]}]
    categories = [{"id": 1, "name": "cat", "isthing": 1}, {"id": 2, "name": "sky", "isthing": 0}]
    dataset = read_labels(coco(root / "a.json", annotations=[{"segments_info": segments}], categories=categories))
    assert (boxes(dataset), dataset.classes) == ([BOX], ["cat"]) and "stuff" in said(dataset)


@pytest.mark.parametrize(
    ("shapes", "box"),
    [
        ('<box label="cat" xtl="10" ytl="20" xbr="40" ybr="30"/><tag label="day"/>', BOX),
        ('<box label="cat" xtl="10" ytl="20" xbr="40" ybr="30" rotation="90.00"/>', UPRIGHT),
        ('<ellipse label="cat" cx="25" cy="25" rx="15" ry="5" rotation="90"/>', UPRIGHT),
        ('<mask label="cat" rle="0, 300" left="10" top="20" width="30" height="10"/>', BOX),
        (
            '<polygon label="cat" points="10,20;15,20;15,25" group_id="1"/>'
            '<polygon label="cat" points="30,25;40,25;40,30" group_id="1"/>',
            BOX,
        ),
    ],
)
def test_cvats_shapes(tmp_path, shapes, box):
    picture(tmp_path / "images/a.jpg")
    for path in (cvat(tmp_path / "annotations.xml", shapes=shapes), tmp_path):
        dataset = read_labels(path)
        assert (boxes(dataset), dataset.classes, dataset.problems) == ([pytest.approx(box)], ["cat"], [])


def test_cvats_video_format_is_named(root):
    with pytest.raises(UserError, match="CVAT for video"):
        read_labels(text(root / "annotations.xml", '<annotations><meta/><track id="0" label="cat"/></annotations>'))


@pytest.mark.parametrize(
    "results",
    [
        [region(), region(choices=["day"])],
        # Turned about its own top left corner, which thereby becomes the top right one: 10 px along, 30 px across.
        [region(x=40, y=40, width=10, height=60, rotation=90, rectanglelabels=["cat"])],
        [region(points=[[10, 40], [40, 40], [20, 60]], polygonlabels=["cat"])],
        [region(x=25, y=50, radiusX=15, radiusY=10, ellipselabels=["cat"])],
        [region(x=10, y=40, width=30, height=20) | {"id": "r"}, region(x=10, y=40, labels=["cat"]) | {"id": "r"}],
    ],
)
def test_label_studios_regions(root, results):
    dataset = read_labels(label_studio(root / "tasks.json", results=results))
    assert (boxes(dataset), dataset.classes, dataset.problems) == ([BOX], ["cat"], [])


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/0b1c2d3e-%C3%A9t%C3%A9%20+1.jpg",
        "/data/local-files/?d=me%2Fphotos%2F%C3%A9t%C3%A9%20+1.jpg",
        "s3://bucket/photos/été +1.jpg",
        "https://example.org/photos/%C3%A9t%C3%A9%20%2B1.jpg?signature=1",
    ],
)
def test_label_studios_urls(tmp_path, url):
    picture(tmp_path / "photos/été +1.jpg")
    dataset = read_labels(label_studio(tmp_path / "export/tasks.json", [url]), images=tmp_path / "photos")
    assert files(dataset, tmp_path) == ["photos/été +1.jpg"]


def test_only_label_studios_finished_annotations_count(tmp_path):
    right, wrong = {"result": [region()]}, {"result": [region(x=0, y=0, width=9, height=9, rectanglelabels=["ant"])]}
    tasks = {
        "a": {"annotations": [wrong | {"updated_at": "2024"}, right | {"updated_at": "2025"}], "predictions": [wrong]},
        "b": {"annotations": [right, wrong | {"was_cancelled": True}]},
        "empty": {"annotations": [{"result": []}]},
        "predicted": {"annotations": [], "predictions": [wrong]},
        "skipped": {"annotations": [{"result": [], "was_cancelled": True}]},
    }
    content = [task | {"data": {"photo": picture(tmp_path / f"{name}.jpg").name}} for name, task in tasks.items()]
    dataset = read_labels(text(tmp_path / "tasks.json", json.dumps(content)))
    assert (files(dataset, tmp_path), boxes(dataset)) == (["a.jpg", "b.jpg", "empty.jpg"], [BOX, BOX])
    assert [Path(file).stem for each in dataset.problems for file in each.images] == ["predicted", "skipped"]
    assert len(read_unlabeled(tmp_path / "tasks.json").samples) == 5


def test_label_studios_short_json(root):
    task = {"image": "/data/upload/1/a.jpg", "annotation_id": 1, "label": [region()["value"]]}
    assert boxes(read_labels(text(root / "tasks.json", json.dumps([task])))) == [BOX]


def test_an_upload_prefix_is_taken_off_but_a_date_is_not(tmp_path):
    picture(tmp_path / "photos/a.jpg")
    text(tmp_path / "export/classes.txt", "cat")
    label = text(tmp_path / "export/labels/0b1c2d3e-a.txt", ROW)
    dataset = read_labels(tmp_path / "export", images=tmp_path / "photos")
    assert (boxes(dataset), dataset.problems) == ([BOX], [])
    label.rename(label.with_name("20240131-a.txt"))
    with pytest.raises(UserError, match="20240131-a"):
        read_labels(tmp_path / "export", images=tmp_path / "photos")


def test_labelmes_reserved_labels_and_embedded_pictures(root):
    labelme(root / "a.json", RECTANGLE, ("__ignore__", *RECTANGLE[1:]))
    text(root / "b.json", json.dumps({"shapes": [], "imagePath": "b.jpg", "imageData": "AAAA"}))
    dataset = read_labels(root)
    assert (dataset.classes, boxes(dataset)) == (["cat"], [BOX])
    assert "__ignore__" in said(dataset) and "b.json: has its picture only in imageData" in said(dataset)


@pytest.mark.parametrize(
    ("content", "box"),
    [
        ("<polygon><x1>10</x1><y1>20</y1><x2>40</x2><y2>20</y2><x3>20</x3><y3>30</y3></polygon>", BOX),
        ("<polygon><pt><x>10</x><y>20</y></pt><pt><x>40</x><y>30</y></pt></polygon>", BOX),
        ("<robndbox><cx>25</cx><cy>25</cy><w>30</w><h>10</h><angle>1.5707963268</angle></robndbox>", UPRIGHT),
        (
            "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>40</xmax><ymax>30</ymax></bndbox>"
            "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
            UPRIGHT,
        ),
    ],
)
def test_voc_objects_without_an_upright_box(root, content, box):
    text(root / "a.xml", f"<annotation><object><name>cat</name>{content}</object></annotation>")
    assert boxes(read_labels(root)) == [pytest.approx(box)]


def test_other_forms_of_a_data_yaml(tmp_path):
    dataset = read_labels(yolo(tmp_path, settings="train: [images/train/a.jpg]\nnc: 2"))
    assert (boxes(dataset), dataset.classes, dataset.problems) == ([BOX], ["class 0", "class 1"], [])
    (tmp_path / "labels").rename(tmp_path / "labelTxt")
    text(tmp_path / "labelTxt/train/a.txt", "gsd:0.1\n10 25 20 20 40 25 30 30 red cat 0")
    dataset = read_labels(text(tmp_path / "data.yaml", "train: images/train\nnames: [ant, red cat]"))
    assert (boxes(dataset), names(dataset), dataset.problems) == ([BOX], ["red cat"], [])


@pytest.mark.parametrize("points", [".15 .45 .35 .45 .3 .55", ".15 .45 2 0 0 0 .3 .55 2", ".15 .45 1 .3 .55 2"])
def test_key_points_are_known_without_kpt_shape(tmp_path, points):
    dataset = read_labels(yolo(tmp_path, f"{ROW} {points}"))
    assert boxes(dataset) == [BOX] and "key points" in said(dataset)


def test_a_small_outline_in_the_middle_is_no_box_with_key_points(tmp_path):
    dataset = read_labels(yolo(tmp_path, "0 .5 .5 .6 .5 .6 .6 .5 .6"))
    assert (boxes(dataset), dataset.problems) == ([(50, 25, 60, 30)], [])


@pytest.mark.parametrize(("listed", "numbers"), [("ant\n\ncat", "01"), ("\nant\n \ncat\n", "01"), ("ant\n\ncat", "02")])
def test_a_blank_line_does_not_shift_the_classes(root, listed, numbers):
    text(root / "classes.txt", listed)
    text(root / "a.txt", "\n".join(number + ROW[1:] for number in numbers))
    assert names(read_labels(root)) == ["ant", "cat"]


def test_rows_follow_the_class_list_beside_them(root):
    picture(root / "later/b.jpg")
    for name, content in {"classes": "ant\ncat", "a": ROW, "later/classes": "cat\nant\nbee", "later/b": ROW}.items():
        text(root / f"{name}.txt", content)
    dataset = read_labels(root)
    assert (names(dataset), dataset.classes) == (["ant", "cat"], ["ant", "cat", "bee"])
    assert "lists the classes differently" in said(dataset)


def test_two_class_lists_for_the_same_rows_must_agree(tmp_path):
    path = yolo(tmp_path, settings="train: images/train\nnames: [cat, ant]")
    own = text(tmp_path / "labels/train/classes.txt", "Cat")
    assert read_labels(path).problems == []
    text(own, "cat\nemmet")
    renamed = read_labels(path)
    assert renamed.classes == ["cat", "ant"] and "but emmet in" in said(renamed)
    text(own, "ant\ncat")
    with pytest.raises(UserError, match=r"Class 0 is cat in .*data\.yaml, but ant in .*train/classes\.txt"):
        read_labels(path)
    text(path.rename(tmp_path / "classes.txt"), "cat\nant")
    with pytest.raises(UserError, match=r"Class 0 is ant in .*train/classes\.txt, but cat in .*classes\.txt"):
        read_labels(tmp_path)


def edited(file, change):
    content = json.loads(file.read_text())
    change(content)
    return text(file, json.dumps(content))


@pytest.mark.parametrize("key", ["filename", "path", "coco_url"])
def test_cocos_keys_may_have_other_names(root, key):
    def rename(content):
        content["images"][0][key] = content["images"][0].pop("file_name")
        content["annotation"] = content.pop("annotations")

    dataset = read_labels(edited(coco(root / "a.json"), rename).parent)
    assert (boxes(dataset), dataset.problems) == ([BOX], [])


def test_a_species_without_a_box_is_not_background_but_an_empty_image_is(root):
    images = [picture(root / f"{stem}.jpg").name for stem in "abc"]
    entries = [{}, {"image_id": 1, "category_id": 0, "bbox": None}, {"image_id": 2, "bbox": None}]
    dataset = read_labels(
        coco(root / "a.json", images, entries, [{"id": 0, "name": "empty"}, {"id": 1, "name": "cat"}])
    )
    assert (files(dataset, root), boxes(dataset)) == (["a.jpg", "b.jpg"], [BOX])
    assert "c.jpg has no box, only the class cat" in said(dataset)


def test_a_rotated_coco_box_needs_its_outline(root):
    entry = {"bbox": [25, 25, 10, 30, 90]}
    with pytest.raises(UserError, match="rotated boxes"):
        read_labels(coco(root / "a.json", annotations=[entry]))
    entry["segmentation"] = [[10, 20, 40, 20, 40, 30, 10, 30]]
    assert boxes(read_labels(coco(root / "a.json", annotations=[entry]))) == [BOX]


def from_label_studio(file):
    return edited(file, lambda content: content.update(info={"contributor": "Label Studio"}))


def test_label_studios_coco_boxes_are_on_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (50, 100)).save(tmp_path / "a.jpg", exif=exif)
    dataset = read_labels(from_label_studio(coco(tmp_path / "result.json", size=(50, 100))))
    assert (boxes(dataset), dataset.problems) == ([BOX], [])


def test_label_studios_coco_file_has_the_latest_labelling_first(root):
    entries = [{}, {"image_id": 1, "bbox": [1, 2, 3, 4]}]
    dataset = read_labels(from_label_studio(coco(root / "result.json", ["a.jpg", "a.jpg"], entries)))
    assert (len(dataset.samples), boxes(dataset)) == (1, [BOX]) and "a later one" in said(dataset)


def test_regions_go_to_the_image_of_their_tag(root):
    def two_images(*tags):
        results = [region(x=10, y=40, width=30, height=20, labels=[name]) | {"to_name": tag} for name, tag in tags]
        task = {"data": {"left": "a.jpg", "right": picture(root / "b.jpg").name}, "annotations": [{"result": results}]}
        return read_labels(text(root / "tasks.json", json.dumps([task])))

    dataset = two_images(("cat", "right"), ("ant", "left"))
    assert (files(dataset, root), names(dataset)) == (["a.jpg", "b.jpg"], ["ant", "cat"])
    with pytest.raises(UserError, match="several images"):
        two_images(("cat", "view1"), ("ant", "view2"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '[{"data": {"video": "/data/upload/1/a.mp4"}, "annotations": []}]', "Label Studio's video format"),
        ("a.json", '{"a.jpg1": {"filename": "a.jpg", "regions": [{"shape_attributes": {}}]}}', "VIA"),
        ("a.csv", "filename,region_shape_attributes\na.jpg,{}", "VIA"),
        ("a.json", '{"detection_categories": {}, "images": [{"file": "a.jpg"}]}', "MegaDetector"),
        ("a.json", '[{"image": "a.jpg", "annotations": [{"coordinates": {"x": 1}}]}]', "Create ML"),
        ("a.geojson", '{"type": "FeatureCollection"}', "GeoJSON"),
        (
            "a.xml",
            '<annotations><meta><task><mode>interpolation</mode></task></meta><image name="frame_0"/></annotations>',
            "frames of a video.*Save images",
        ),
    ],
)
def test_a_format_that_is_not_read_is_named(root, name, content, cause):
    for path in (text(root / name, content), root):
        with pytest.raises(UserError, match=cause):
            read_labels(path)
