import json
import shutil

import pytest
from pictures import labeled, names, photos, save

from cst_d2.datasets.generated import write_shapes
from cst_d2.planning.selection import select_images
from cst_d2.utils.errors import UserError


def files(dataset):
    return {sample.file for sample in dataset.samples}


def test_a_fifth_is_held_out_whatever_the_seed_and_hidden_labels_are_gone(tmp_path):
    labels = write_shapes(tmp_path / "train", 20, seed=0, size=48)
    first, second = (select_images(labels, count=5, seed=seed) for seed in (0, 1))
    assert [len(files(part)) for part in (first.labeled, first.unlabeled, first.val)] == [5, 11, 4]
    assert len(files(first.labeled) | files(first.unlabeled) | files(first.val)) == 20
    assert not any(sample.annotations for sample in first.unlabeled.samples)
    assert files(first.val) == files(second.val)
    assert files(first.labeled) != files(second.labeled)


@pytest.mark.parametrize("image", range(1, 6))
def test_the_only_image_of_a_class_is_never_held_out(image, tmp_path):
    labels = write_shapes(tmp_path / "train", 5, seed=0, size=48)
    coco = json.loads(labels.read_text())
    for label in coco["annotations"]:
        label["category_id"] = 2 if label["image_id"] == image else 1
    labels.write_text(json.dumps(coco))
    (held,) = select_images(labels).val.samples
    assert not held.file.endswith(f"{image}.png")


def test_a_validation_image_is_reported_and_never_trained_on(tmp_path, caplog):
    train, val = (
        write_shapes(tmp_path / "train", 6, seed=0, size=48),
        write_shapes(tmp_path / "val", 2, seed=0, size=48),
    )
    write_shapes(tmp_path / "pool", 3, seed=1, size=48)
    shutil.copy(tmp_path / "val" / "0001.png", tmp_path / "pool" / "copy.png")
    shutil.copy(tmp_path / "val" / "0001.png", tmp_path / "pool" / "second copy.png")
    selection = select_images(train, tmp_path / "pool", val)
    assert [len(files(part)) for part in (selection.labeled, selection.unlabeled, selection.val)] == [4, 3, 2]
    assert "2 labelled images are also in the validation set" in caplog.text
    assert "copy.png" in caplog.text


def test_a_validation_set_that_is_the_training_set_is_replaced(tmp_path):
    labels = write_shapes(tmp_path / "train", 10, seed=0, size=48)
    selection = select_images(labels, None, labels)
    assert (len(files(selection.labeled) - files(selection.val)), len(files(selection.val))) == (8, 2)


def test_an_image_without_a_label_file_is_unlabelled_and_one_with_an_empty_file_is_background(tmp_path):
    write_shapes(tmp_path / "images", 4, seed=0, size=48)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "0001.txt").write_text("0 0.5 0.5 0.2 0.2")
    (tmp_path / "labels" / "0002.txt").touch()
    (tmp_path / "data.yaml").write_text("train: images\nnames: [a]")
    selection = select_images(tmp_path / "data.yaml")
    assert [len(sample.annotations) for sample in selection.labeled.samples] == [1, 0]
    assert len(selection.unlabeled.samples) == 2


def test_a_class_that_only_the_validation_set_has_is_named(tmp_path, caplog):
    train, val = (
        write_shapes(tmp_path / "train", 4, seed=0, size=48),
        write_shapes(tmp_path / "val", 4, seed=1, size=48),
    )
    val.write_text(val.read_text().replace("disc", "disk"))
    selection = select_images(train, None, val)
    assert selection.labeled.classes == selection.val.classes == ["disc", "square", "triangle", "disk"]
    assert "cannot be learned: disk" in caplog.text


@pytest.mark.parametrize(
    ("annotated", "options", "expected"),
    [
        (5, {"empty_is_unlabeled": True}, (5, 7)),
        (10, {}, (12, 0)),
        (10, {"unlabeled": "train"}, (10, 2)),
        (5, {"empty_is_background": True}, (12, 0)),
    ],
)
def test_a_partly_labelled_export_does_not_teach_background(annotated, options, expected, tmp_path):
    coco = json.loads((labels := write_shapes(tmp_path / "train", 12, seed=0, size=48)).read_text())
    coco["annotations"] = [label for label in coco["annotations"] if label["image_id"] <= annotated]
    labels.write_text(json.dumps(coco))
    selection = select_images(labels, **{k: tmp_path / v if k == "unlabeled" else v for k, v in options.items()})
    assert (len(files(selection.labeled) | files(selection.val)), len(selection.unlabeled.samples)) == expected


def test_phone_photos_are_unlabelled_images_or_are_counted_as_left_out(tmp_path):
    labels = labeled(tmp_path / "set", photos(range(5)))
    for number, name in enumerate(("p.png", "r.AVIF"), start=5):
        save(tmp_path / "phone" / name, number)
    (damaged := tmp_path / "phone" / "s.HEIC").write_bytes(b"damaged")
    selection = select_images(labels, tmp_path / "phone")
    assert (names(selection.unlabeled), list(selection.left_out)) == ({"p.png", "r.AVIF"}, [str(damaged)])


def test_folders_named_after_splits_are_splits(tmp_path):
    for seed, (split, count) in enumerate({"train": 3, "valid": 2, "test": 1}.items()):
        write_shapes(tmp_path / "set" / "images" / split, count, seed, size=48).unlink()
        (tmp_path / "set" / "labels" / split).mkdir(parents=True)
        for number in range(1, count + 1):
            (tmp_path / "set" / "labels" / split / f"000{number}.txt").write_text("0 0.5 0.5 0.2 0.2")
    (tmp_path / "set" / "classes.txt").write_text("a")
    selection = select_images(tmp_path / "set")
    folders = [[file.split("/")[-2] for file in files(part)] for part in (selection.labeled, selection.val)]
    assert folders == [["train"] * 3, ["valid"] * 2]
    (tmp_path / "set" / "images" / "train" / "0001.txt").write_text("0 0.4 0.4 0.2 0.2")
    with pytest.raises(UserError, match="two label files that differ"):
        select_images(tmp_path / "set")
