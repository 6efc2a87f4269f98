"""Data sets that a config names."""

from detectron2.data import DatasetCatalog
from detectron2.data.datasets import load_coco_json, register_coco_instances, register_pascal_voc
from label_files import BOX, boxes, coco, files, picture, text, voc, yolo

from cst_d2.data.catalog import load_dataset


def test_the_registered_function_decides(tmp_path, use_datasets):
    use_datasets(tmp_path)
    labels = str(coco(tmp_path / "a.json", [picture(tmp_path / name).name for name in ("a.jpg", "b.jpg")]))
    register_coco_instances("mine", {}, labels, str(tmp_path))
    assert len(load_dataset("mine").samples) == 2
    DatasetCatalog.remove("mine")
    DatasetCatalog.register("mine", lambda: load_coco_json(labels, str(tmp_path), "mine")[:1])
    assert files(load_dataset("mine"), tmp_path) == ["a.jpg"]


def test_a_registered_voc_set_counts_pixels_from_one(tmp_path, use_datasets):
    use_datasets(tmp_path)
    picture(tmp_path / "JPEGImages/a.jpg"), voc(tmp_path / "Annotations/a.xml")
    text(tmp_path / "ImageSets/Main/train.txt", "a")
    register_pascal_voc("mine", str(tmp_path), "train", 2012, ["ant", "cat"])
    dataset = load_dataset("mine")
    assert (boxes(dataset), dataset.samples[0].annotations[0].category) == ([(9, 19, *BOX[2:])], 1)


def test_a_path_stands_for_the_split_that_its_role_needs(tmp_path):
    path = yolo(tmp_path, settings="train: images/train\nval: images/val\nnames: [cat]")
    picture(tmp_path / "images/val/b.jpg")
    assert files(load_dataset(str(path)), tmp_path) == ["images/train/a.jpg"]
    assert files(load_dataset(str(path), scoring=True), tmp_path) == ["images/val/b.jpg"]
