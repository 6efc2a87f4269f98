"""Whether an image without boxes teaches background, or counts as unlabelled."""

import pytest
from label_files import ROW, coco, cvat, label_studio, labelme, picture, text, voc, yolo

from cst_d2.datasets.inputs import read_inputs
from cst_d2.datasets.unfinished import set_aside_unfinished
from cst_d2.utils.errors import UserError

EMPTY = ["b", "c", "d"]  # beside the image a, which has a box
IMAGES = [f"{stem}.jpg" for stem in ("a", *EMPTY)]


def counts(labeled, unlabeled=None, **options):
    """Of the images that keep their labels, and of those that are set aside."""
    inputs = set_aside_unfinished(read_inputs(labeled, unlabeled, None, None), **options)
    set_aside = inputs.unlabeled[: len(inputs.unlabeled) - bool(unlabeled)]
    return len(inputs.labeled[0].samples), sum(len(dataset.samples) for dataset in set_aside)


def pictures(folder):
    for name in IMAGES:
        picture(folder / name)
    return folder


def empty_yolo_files(root):
    pictures(root / "images/train")
    for stem in EMPTY:
        text(root / f"labels/train/{stem}.txt", "")
    return yolo(root)


def empty_voc_files(root):
    for stem in EMPTY:
        voc(root / f"{stem}.xml", objects=())
    voc(root / "a.xml")
    return pictures(root)


def empty_labelme_files(root):
    for stem in EMPTY:
        labelme(root / f"{stem}.json", image=f"{stem}.jpg")
    labelme(root / "a.json", ("cat", "rectangle", [[10, 20], [40, 30]]))
    return pictures(root)


def submitted_tasks(root):
    file = label_studio(pictures(root) / "tasks.json", IMAGES[:1])
    tasks = "".join(f', {{"annotations": [{{"result": []}}], "data": {{"image": "{name}"}}}}' for name in IMAGES[1:])
    return text(file, f"{file.read_text()[:-1]}{tasks}]")


def missing_yolo_files(root):
    pictures(root / "images/train")
    return yolo(root)


def cvat_yolo(root):
    text(root / "obj.names", "cat")
    text(root / "obj.data", "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/")
    text(root / "train.txt", "\n".join(f"data/obj_train_data/{name}" for name in IMAGES))
    for stem in ("a", *EMPTY):
        text(root / f"obj_train_data/{stem}.txt", ROW if stem == "a" else "")
    return pictures(root / "obj_train_data").parent


def cvat_voc(root):
    text(root / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:1,2,3::\n")
    return empty_voc_files(root)


def cvat_coco(root):
    return coco(pictures(root) / "default.json", IMAGES, [{"attributes": {"occluded": False, "rotation": 0}}])


def cvat_xml(root):
    file = cvat(pictures(root) / "annotations.xml", IMAGES[:1])
    images = "".join(f'<image name="{name}" subset="default" width="100" height="50"/>' for name in IMAGES[1:])
    return text(file, file.read_text().replace("</annotations>", f"{images}</annotations>"))


def unusable_boxes(root):
    data_yaml = empty_yolo_files(root)
    for stem in EMPTY:
        text(root / f"labels/train/{stem}.txt", "0 250 250 30 20")
    return data_yaml


@pytest.mark.parametrize("write", [empty_yolo_files, empty_voc_files, empty_labelme_files, submitted_tasks])
def test_an_empty_label_file_teaches_background_even_in_the_majority(write, tmp_path):
    labels = write(tmp_path)
    assert counts(labels) == counts(labels, unlabeled=tmp_path) == (4, 0)
    assert counts(labels, empty_is_unlabeled=True) == (1, 3)


@pytest.mark.parametrize("write", [missing_yolo_files, cvat_yolo, cvat_voc, cvat_coco, cvat_xml, unusable_boxes])
def test_an_image_that_may_be_unfinished_counts_as_unlabelled(write, tmp_path, caplog):
    labels = write(tmp_path)
    assert counts(labels) == (1, 3) and "3 images without boxes count as unlabelled" in caplog.text
    assert counts(labels, empty_is_background=True) == (4, 0)


def test_if_nothing_tells_why_most_images_are_empty_the_user_is_asked(tmp_path):
    labels = coco(pictures(tmp_path) / "labels.json", IMAGES)
    with pytest.raises(UserError, match=r"3 of the 4 images .* --empty-is-background .* --empty-is-unlabeled"):
        counts(labels)
    assert counts(labels, empty_is_background=True) == (4, 0)
    assert counts(labels, empty_is_unlabeled=True) == counts(labels, unlabeled=tmp_path) == (1, 3)
    with pytest.raises(UserError, match="not both"):
        counts(labels, empty_is_background=True, empty_is_unlabeled=True)


def test_a_few_listed_images_without_boxes_teach_background(tmp_path):
    labels = coco(pictures(tmp_path) / "labels.json", IMAGES, [{"image_id": at} for at in range(3)])
    assert counts(labels) == (4, 0)
