"""Finding the labels in a folder, and the images that they name."""

import unicodedata

import pytest
from label_files import BOX, ROW, box_table, boxes, coco, cvat, files, labelme, picture, said, text, voc, yolo

from cst_d2.datasets.paths import find_images
from cst_d2.datasets.reading import list_splits, read_labels, read_unlabeled
from cst_d2.structures.dataset import Annotation, Sample
from cst_d2.utils.errors import UserError


def test_a_bare_folder_gives_every_image_and_nothing_else(tmp_path):
    wanted = ["A.JPG", "deep/er/A.JPG", "deep/b.tiff"]
    for name in (*wanted, "._A.JPG", ".cache/c.jpg", "__MACOSX/d.jpg"):
        picture(tmp_path / name)
    for name in ("Thumbs.db", ".DS_Store", "notes.json", "x.jpg/readme.txt"):
        text(tmp_path / name, "junk")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    (tmp_path / "again").symlink_to(tmp_path / "deep")
    dataset = read_unlabeled(tmp_path)
    assert (files(dataset, tmp_path), dataset.classes, dataset.problems) == (sorted(wanted), [], [])
    assert find_images([tmp_path, tmp_path / "again", tmp_path / "A.JPG", tmp_path / "Thumbs.db"]) == [
        tmp_path / name for name in sorted(wanted)
    ]


def test_nothing_to_read(tmp_path):
    with pytest.raises(UserError, match="has no images"):
        read_unlabeled(tmp_path)
    with pytest.raises(UserError, match="absent does not exist"):
        find_images([tmp_path / "absent"])
    with pytest.raises(UserError, match="holds no labels"):
        read_labels(tmp_path)


def test_unlabeled_data_from_a_data_yaml_leaves_the_validation_images_alone(tmp_path):
    path = yolo(tmp_path, settings="train: images/train\nval: images/val\nnames: [cat]")
    picture(tmp_path / "images/val/b.jpg")
    for given in (path, tmp_path):
        dataset = read_unlabeled(given)
        assert (files(dataset, tmp_path), boxes(dataset)) == (["images/train/a.jpg"], [])


def test_roboflows_paths_stay_inside_its_export(tmp_path):
    for name in ("set/train/images/a.jpg", "set/valid/images/b.jpg", "train/images/stranger.jpg"):
        picture(tmp_path / name)
    text(tmp_path / "set/train/labels/a.txt", ROW)
    path = text(
        tmp_path / "set/data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat]"
    )
    assert list_splits(path) == ["train", "val"]
    assert boxes(read_labels(path)) == [BOX]
    assert files(read_labels(path.parent, split="valid"), tmp_path) == ["set/valid/images/b.jpg"]
    with pytest.raises(UserError, match=r"no split called test\. It has: train, val"):
        read_labels(path, split="test")


@pytest.mark.parametrize(
    "name",
    [
        "images\\Été 1.jpg",
        "images/1/Été 1.jpg",
        "..\\..\\label-studio\\media\\upload\\4\\Été 1.jpg",
        "C:\\Users\\me\\Été 1.jpg",
        "/home/me/.local/share/label-studio/media/upload/1/Été 1.jpg",
        "IMAGES/ÉTÉ 1.JPG",
        unicodedata.normalize("NFD", "Été 1.jpg"),
    ],
)
def test_label_studios_paths(tmp_path, name):
    picture(tmp_path / "images/Été 1.jpg")
    assert files(read_labels(coco(tmp_path / "result.json", [name])), tmp_path) == ["images/Été 1.jpg"]


@pytest.mark.parametrize(
    ("names", "image", "label"),
    [
        ("classes.txt", "images/a.jpg", "labels/a.txt"),
        ("classes.txt", "a.jpg", "a.txt"),
        ("Labels/Classes.txt", "Images/a.JPG", "Labels/A.TXT"),
        ("obj.names", "obj_train_data/a.jpg", "obj_train_data/a.txt"),
    ],
)
def test_yolo_without_a_yaml(tmp_path, names, image, label):
    picture(tmp_path / image)
    text(tmp_path / label, ROW)
    text(tmp_path / names, "red cat\r\ndog\r\n\r\n")
    text(tmp_path / "notes.json", '{"categories": []}')
    dataset = read_labels(tmp_path)
    assert (dataset.classes, boxes(dataset), dataset.problems) == (["red cat", "dog"], [BOX], [])


@pytest.mark.parametrize("folder", ["val2017", "images/val2017", "images"])
def test_the_usual_places_of_coco_images(tmp_path, folder):
    for name in (folder, "train2017"):
        picture(tmp_path / name / "a.jpg")
    assert files(read_labels(coco(tmp_path / "annotations/instances_val2017.json")), tmp_path) == [f"{folder}/a.jpg"]


def test_images_elsewhere_need_the_option(tmp_path):
    file = picture(tmp_path / "far/away/a.jpg")
    text(tmp_path / "yolo/labels/train/a.txt", ROW)
    text(tmp_path / "listed/labels/train/a.txt", ROW)
    text(tmp_path / "listed/train.txt", "data/images/train/a.jpg")
    for path in (
        coco(tmp_path / "coco/a.json"),
        voc(tmp_path / "voc/a.xml").parent,
        labelme(tmp_path / "labelme/a.json", ("cat", "rectangle", [BOX[:2], BOX[2:]])).parent,
        text(tmp_path / "yolo/data.yaml", "train: images/train\nnames: [cat]"),
        text(tmp_path / "listed/data.yaml", "train: train.txt\nnames: [cat]"),
    ):
        with pytest.raises(UserError, match=f"{path.name}.*--images"):
            read_labels(path)
        assert read_labels(path, images=tmp_path / "far").samples == [Sample(str(file), 100, 50, (Annotation(BOX, 0),))]


def test_namesakes_are_never_confused(tmp_path):
    for name in ("x/1.jpg", "x/2.jpg", "y/1.jpg", "y/3.jpg", "4.jpg"):
        picture(tmp_path / "images" / name)
    dataset = read_labels(coco(tmp_path / "a.json", ["y/1.jpg", "x/1.jpg", "x/2.jpg", "x/3.jpg", "p/4.jpg", "q/4.jpg"]))
    assert files(dataset, tmp_path / "images") == ["y/1.jpg", "x/1.jpg", "x/2.jpg"]
    assert all(name in said(dataset) for name in ("x/3.jpg", "p/4.jpg", "q/4.jpg"))
    dataset = read_labels(coco(tmp_path / "b.json", ["1.jpg", "2.jpg"]), images=tmp_path / "images")
    assert files(dataset, tmp_path / "images") == ["x/2.jpg"]
    assert "1.jpg was not found, or several" in said(dataset)


@pytest.mark.parametrize(
    "settings",
    [
        "path: /content/data\ntrain: images/train\ntest:",
        "path: ../datasets/mine\ntrain: [Images\\Train]",
        "train: C:\\work\\mine\\images\\train",
        "path: .\nTrain: train.txt",
    ],
)
def test_yaml_paths_from_other_machines(tmp_path, settings):
    text(tmp_path / "train.txt", "data/images/train/a.jpg\n")
    dataset = read_labels(yolo(tmp_path, settings=f"{settings}\nnames: [cat]"))
    assert (boxes(dataset), dataset.problems) == ([BOX], [])


def test_notes_beside_the_labels_do_not_change_their_format(tmp_path):
    for kind in ("labelme", "voc"):
        picture(tmp_path / kind / "a.jpg")
        for name, content in {"classes.txt": "cat", "README.txt": "Ours", "notes.yaml": "a: 1\n---\nb: 2"}.items():
            text(tmp_path / kind / name, content)
    labelme(tmp_path / "labelme/a.json", ("cat", "rectangle", [BOX[:2], BOX[2:]]))
    voc(tmp_path / "voc/a.xml")
    assert boxes(read_labels(tmp_path / "labelme")) == boxes(read_labels(tmp_path / "voc")) == [BOX]
    (tmp_path / "labelme/notes.yaml").unlink()
    assert boxes(read_labels(tmp_path / "labelme")) == [BOX]
    text(tmp_path / "yolo/notes.json", "{}"), text(tmp_path / "yolo/eggs.yaml", "names: [")
    with pytest.raises(UserError, match=r"eggs\.yaml"):
        read_labels(tmp_path / "yolo")


def test_a_linked_image_has_the_labels_beside_the_link(tmp_path):
    yolo(tmp_path / "set", "0 .5 .5 1 1")
    path = yolo(tmp_path / "out", f"{ROW} 0.9")
    (link := tmp_path / "out/images/train/a.jpg").unlink()
    link.symlink_to(tmp_path / "set/images/train/a.jpg")
    assert boxes(read_labels(path)) == [BOX]


@pytest.mark.parametrize(
    "name",
    [
        "mes%20photos/%C3%A9t%C3%A9.jpg",
        "https://example.org/mes%20photos/été.jpg?key=1",
        "/data/?d=mes%20photos/été.jpg",
    ],
)
def test_names_may_be_encoded_as_urls(tmp_path, name):
    for file in ("mes photos/été.jpg", "50%25.jpg", "50%.jpg"):
        picture(tmp_path / file)
    dataset = read_labels(coco(tmp_path / "a.json", [name, "50%25.jpg"]))
    assert files(dataset, tmp_path) == ["mes photos/été.jpg", "50%25.jpg"]


@pytest.mark.parametrize(
    "write",
    [
        lambda root: coco(root / "annotations/fruit_instances_train.json"),
        lambda root: box_table(root / "tables/boxes.csv"),
        lambda root: voc(root / "truth/a.xml"),
        lambda root: cvat(root / "annotations.xml"),
        lambda root: (text(root / "labels/a.txt", ROW), text(root / "data.yaml", "train: images\nnames: [cat]")),
    ],
)
def test_images_at_any_depth_in_the_named_folder_are_found(tmp_path, write):
    picture(tmp_path / "raw/photos/a.jpg")
    write(tmp_path)
    dataset = read_labels(tmp_path)
    assert (files(dataset, tmp_path), boxes(dataset), dataset.problems) == (["raw/photos/a.jpg"], [BOX], [])


def test_two_splits_do_not_share_an_image_that_was_found_by_its_name_alone(tmp_path):
    picture(tmp_path / "raw/a.jpg")
    coco(tmp_path / "train.json"), coco(tmp_path / "test.json")
    with pytest.raises(UserError, match="--images"):
        read_labels(tmp_path)


def test_coco_files_of_one_image_each_are_joined_by_class_name(tmp_path):
    for folder, stem, name in (("train", "a", "cat"), ("train", "b", "ant"), ("test", "c", "cat")):
        picture(tmp_path / folder / "images" / f"{stem}.jpg")
        coco(tmp_path / folder / "json" / f"{stem}.json", [f"{stem}.jpg"], categories=[{"id": 1, "name": name}])
    dataset = read_labels(tmp_path, split="train")
    assert [dataset.classes[sample.annotations[0].category] for sample in dataset.samples] == ["cat", "ant"]
    assert (list_splits(tmp_path), dataset.problems) == (["train", "test"], [])


def test_a_name_from_cvat_leads_back_to_its_folder(tmp_path):
    for name in ("day1/a~~b.jpg", "day2/a~~b.jpg", "day2/c.jpg"):
        picture(tmp_path / "pool" / name)
    export = cvat(tmp_path / "annotations.xml", ["day2~~a~~b.jpg", "day2~~c.jpg"])
    assert files(read_labels(export, images=tmp_path / "pool"), tmp_path / "pool") == ["day2/a~~b.jpg", "day2/c.jpg"]
