"""Every format gives the same splits, however they are spelt, and training sees only its own."""

import json
import shutil
from pathlib import Path

import pytest
from label_files import BOX, ROW, box_table, coco, cvat, files, label_studio, labelme, picture, said, text, voc, yolo

from cst_d2.datasets.check import check_data, read_everything
from cst_d2.datasets.listing import read_listing
from cst_d2.datasets.reading import list_splits, read_labels, read_named_split, read_unlabeled
from cst_d2.datasets.split_names import SCORING, TRAINING
from cst_d2.utils.errors import UserError

STEMS = {"train": ["a", "b"], "val": ["c"], "test": ["d"]}
RECTANGLE = ("cat", "rectangle", [BOX[:2], BOX[2:]])


def in_folders(write):
    def make(root, spelt):
        for split, stems in STEMS.items():
            for stem in stems:
                picture(root / spelt[split] / f"{stem}.jpg")
            write(root / spelt[split], [f"{stem}.jpg" for stem in stems])

    return make


def in_lists(write, lists, line):
    def make(root, spelt):
        for split, stems in STEMS.items():
            for stem in stems:
                picture(root / "pool" / f"{stem}.jpg")
            write(root / "pool", [f"{stem}.jpg" for stem in stems])
            text(root / lists.format(spelt[split]), "".join(line.format(stem) for stem in stems))

    return make


def voc_files(folder, names):
    for name in names:
        voc((folder / name).with_suffix(".xml"))


def labelme_files(folder, names):
    for name in names:
        labelme((folder / name).with_suffix(".json"), RECTANGLE, image=name)


def yolo_files(folder, names):
    text(folder.parent / "obj.names", "cat")
    for name in names:
        text((folder / name).with_suffix(".txt"), ROW)


def yaml_entry(folder, names):
    yolo_files(folder, names)
    with (folder.parent / "data.yaml").open("a") as file:
        file.write(f"{'names: [cat]' * (names[0] == 'a.jpg')}\n{folder.name}: {folder.name}\n")


LAYOUTS = {
    "coco in each folder": in_folders(lambda folder, names: coco(folder / "_annotations.coco.json", names)),
    "coco in annotations": in_folders(lambda f, names: coco(f.parent / f"annotations/instances_{f.name}.json", names)),
    "cvat folders": in_folders(lambda folder, names: cvat(folder / "annotations.xml", names)),
    "label studio files": in_folders(lambda f, names: label_studio(f.parent / f"{f.name}.json", names)),
    "a table for each": in_folders(lambda f, names: box_table(f.parent / f"{f.name}_labels.csv", names)),
    "a table in each folder": in_folders(lambda folder, names: box_table(folder / "_annotations.csv", names)),
    "voc folders": in_folders(voc_files),
    "labelme folders": in_folders(labelme_files),
    "yolo folders": in_folders(yolo_files),
    "data.yaml": in_folders(yaml_entry),
    "voc lists": in_lists(voc_files, "ImageSets/Main/{}.txt", "{}\r\n"),
    "voc lists for each class": in_lists(voc_files, "ImageSets/Main/cat_{}.txt", "{}  1\n"),
    "labelme lists": in_lists(labelme_files, "{}.txt", "pool\\{}.JPG\n"),
    "darknet lists": in_lists(yolo_files, "{}.txt", "data/pool/{}.jpg\n"),
}


def training(path):
    return read_named_split(path, None, TRAINING, None)


def stems(dataset):
    return [Path(sample.file).stem for sample in dataset.samples]


def spelling(words):
    return dict(zip(STEMS, words.split(), strict=True))


def assert_splits(root):
    assert list_splits(root) == list(STEMS)
    whole, splits = read_everything(root)
    assert {name: stems(each) for name, each in splits.items()} == STEMS
    assert sorted(stems(whole)) == ["a", "b", "c", "d"]
    assert stems(training(root)) == stems(read_unlabeled(root)) == STEMS["train"]
    assert stems(read_named_split(root, None, SCORING, None)) == stems(read_listing(root).dataset) == STEMS["val"]
    assert stems(read_named_split(root, "Testing", SCORING, None)) == STEMS["test"]
    return whole


@pytest.mark.parametrize("words", ["train valid test", "Training VALIDATION Test"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_command_sees_the_same_splits(tmp_path, layout, words):
    LAYOUTS[layout](tmp_path, spelling(words))
    assert assert_splits(tmp_path).problems == []


@pytest.mark.parametrize(
    "words", ["train2017 val2017 test-dev", "obj_train_data obj_valid_data TestSet", "egg_train egg_val egg_test"]
)
def test_a_split_folders_name_may_hold_other_words(tmp_path, words):
    LAYOUTS["voc folders"](tmp_path, spelling(words))
    assert_splits(tmp_path)


def test_a_word_in_a_folders_name_alone_makes_no_split(tmp_path):
    LAYOUTS["voc folders"](tmp_path, spelling("beakers interval test_tubes"))
    assert (list_splits(tmp_path), len(training(tmp_path).samples)) == ([], 4)


@pytest.mark.parametrize("store", ["elsewhere", "set/raw"])
@pytest.mark.parametrize("layout", ["coco in each folder", "labelme folders", "yolo folders"])
def test_split_folders_may_be_links(tmp_path, layout, store):
    LAYOUTS[layout](root := tmp_path / "set", spelling("train val test"))
    (tmp_path / store).mkdir()
    for number, split in enumerate(SCORING):
        (root / split).rename(target := tmp_path / store / f"day{number}")
        (root / split).symlink_to(target)
    assert_splits(root)


def test_a_bare_folder_has_splits_too(tmp_path):
    in_folders(lambda *_: None)(tmp_path, spelling("Train Valid Test"))
    picture(tmp_path / "more/e.jpg")
    assert {name: each["images"] for name, each in check_data(tmp_path)["splits"].items()} == {
        "train": 3,
        "val": 1,
        "test": 1,
    }
    pool = read_unlabeled(tmp_path)
    assert stems(pool) == ["a", "b", "e"]
    assert sorted(Path(file).stem for file in pool.problems[0].images) == ["c", "d"]
    assert stems(read_unlabeled(tmp_path / "Test")) == ["d"]


def test_one_file_may_hold_all_splits(tmp_path):
    in_folders(lambda *_: None)(tmp_path / "images", spelling("Train Validation Test"))
    names = ["Train/a.jpg", "Train/b.jpg", "Validation/c.jpg", "Test/d.jpg"]
    subsets = cvat(tmp_path / "annotations.xml", [name[-5:] for name in names], subsets=[n[:-6] for n in names])
    for file in (subsets, coco(tmp_path / "labels.json", names)):
        assert list_splits(file) == list(STEMS)
        assert stems(training(file)) == stems(read_unlabeled(file)) == STEMS["train"]
    assert len(training(coco(tmp_path / "train.json", names)).samples) == 4


def test_darknets_data_file_names_the_lists(tmp_path):
    LAYOUTS["darknet lists"](tmp_path, spelling("first second test"))
    text(tmp_path / "obj.data", "classes = 1\ntrain  = data/first.txt\nvalid=data/second.txt\nbackup = backup/")
    assert_splits(tmp_path)


@pytest.mark.parametrize("lists", [{"val": "c", "test": "d"}, {"trainval": "a\nb\nc", "val": "c", "test": "d"}])
def test_without_a_train_list_the_other_images_are_trained_on(tmp_path, lists):
    LAYOUTS["voc lists"](tmp_path, spelling("train val test"))
    shutil.rmtree(tmp_path / "ImageSets")
    for name, content in lists.items():
        text(tmp_path / f"ImageSets/Main/{name}.txt", content)
    assert stems(training(tmp_path)) == STEMS["train"]


@pytest.mark.parametrize(
    ("layout", "lost"),
    [
        ("data.yaml", "valid"),
        ("coco in each folder", "valid/_annotations.coco.json"),
        ("voc lists", "pool/c.xml"),
        ("darknet lists", "valid.txt"),
    ],
)
def test_a_missing_split_is_named_and_never_replaced(tmp_path, layout, lost):
    LAYOUTS[layout](tmp_path, spelling("train valid test"))
    if layout == "darknet lists":
        text(tmp_path / "obj.data", "train = train.txt\nvalid = valid.txt")
    shutil.rmtree(tmp_path / lost) if lost == "valid" else (tmp_path / lost).unlink()
    assert list_splits(tmp_path) == ["train", "test"]
    train = training(tmp_path)
    assert stems(train) == STEMS["train"] and "the val split is missing" in said(train)
    with pytest.raises(UserError, match="no split called val"):
        read_named_split(tmp_path, None, SCORING, None)
    with pytest.raises(UserError, match=r"val split is missing: .*valid"):
        read_named_split(tmp_path, None, SCORING, None)


def test_a_missing_folder_is_not_read_as_that_of_another_split(tmp_path):
    picture(tmp_path / "images/a.jpg")
    path = text(tmp_path / "data.yaml", "train: images\nval: day2/images\ntest: Test/images\nnames: [cat]")
    assert list_splits(path) == ["train"]
    assert "val split is missing" in said(read_labels(path)) and "test split is missing" in said(read_labels(path))


def test_a_data_yaml_finds_its_split_under_another_spelling(tmp_path):
    for name in ("train/images/a.jpg", "val/images/c.jpg"):
        picture(tmp_path / name)
    path = text(tmp_path / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [cat]")
    assert stems(read_labels(path, split="val")) == ["c"]


def test_training_needs_a_train_split_and_scoring_on_it_is_said(tmp_path, caplog):
    picture(tmp_path / "images/a.jpg")
    with pytest.raises(UserError, match=r"no split called train\. It has: test"):
        training(text(tmp_path / "data.yaml", "test: images\nnames: [cat]"))
    path = text(tmp_path / "data.yaml", "train: images\nnames: [cat]")
    assert stems(read_named_split(path, None, SCORING, None)) == ["a"]
    assert "has no val or test split, so its train split is used" in caplog.text


def test_split_files_match_classes_by_name_and_keep_their_own_ids(tmp_path):
    for split, names in (("train", ["ant", "cat"]), ("valid", ["cat", "bee"])):
        picture(tmp_path / split / "a.jpg")
        coco(tmp_path / split / "labels.json", categories=[{"id": n, "name": name} for n, name in enumerate(names, 1)])
    assert check_data(tmp_path)["boxes_per_class"] == {"ant": 1, "cat": 1, "bee": 0}
    listing = read_listing(tmp_path)
    assert dict(zip(listing.dataset.classes, listing.category_ids(), strict=True)) == {"cat": 1, "bee": 2}
    assert listing.image_ids == [0]


def test_a_list_never_takes_a_namesake_from_another_folder(tmp_path):
    for name in ("x/1", "x/2", "y/2"):
        picture(tmp_path / f"{name}.jpg")
        text(tmp_path / f"{name}.txt", ROW)
    for name, content in {"obj.names": "cat", "train.txt": "x/1.jpg\nx/2.jpg", "val.txt": "y/1.jpg\ny/2.jpg"}.items():
        text(tmp_path / name, content)
    val = read_labels(tmp_path, split="val")
    assert [sample.file for sample in val.samples] == [str(tmp_path / "y/2.jpg")]
    assert "y/1.jpg was not found" in said(val)


def test_a_lone_val_file_keeps_its_images_out_of_the_unlabelled_ones(tmp_path):
    picture(tmp_path / "c.jpg"), coco(tmp_path / "val.json", ["c.jpg"])
    assert stems(training(tmp_path)) == ["c"]  # the user has nothing else
    picture(tmp_path / "a.jpg")
    assert stems(read_unlabeled(tmp_path)) == ["a"]


def flat_set(root):
    for stem in "abc":
        picture(root / "images" / f"{stem}.jpg")
        voc(root / "Annotations" / f"{stem}.xml")
    return root


@pytest.mark.parametrize("folder", ["lists", "ImageSets/Segmentation"])
@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("trn", "tst"), ("Train", "hold-out")])
def test_a_pair_of_lists_counts_in_any_folder(folder, train, test, tmp_path):
    text(flat_set(tmp_path) / folder / f"{train}.txt", "a\nb")
    text(tmp_path / folder / f"{test}.txt", "c")
    assert stems(training(tmp_path)) == ["a", "b"]


POOLS = {
    "voc": lambda root, names: voc_files(root / "pool", names),
    "labelme": lambda root, names: labelme_files(root / "pool", names),
    "darknet": lambda root, names: yolo_files(root / "pool", names),
    "coco": lambda root, names: coco(root / "labels.json", [f"pool/{name}" for name in names]),
    "table": lambda root, names: box_table(root / "boxes.csv", [f"pool/{name}" for name in names]),
    "data.yaml": lambda root, names: (
        yolo_files(root / "pool", names),
        text(root / "data.yaml", "train: pool\nnames: [cat]"),
    ),
}
SPLIT_TABLES = {
    "a split column": {"metadata.csv": "file_name,split\na.jpg,train\nb.jpg,Train\nc.jpg,valid\nd.jpg,test"},
    "a column of any name": {"meta/images.tsv": "ID\tUse\na\ttraining\nb\ttraining\nc\tdev\nd\tholdout"},
    "a table for each": {"train.csv": "image\na.jpg\nb.jpg", "val.csv": "image\nc.jpg", "test.csv": "image\nd.jpg"},
    "no table for train": {"valid.csv": "image_id;n\nc;1", "test.csv": "path\nC:\\data\\pool\\d.JPG"},
    "a flag": {"train.csv": "fname,is_valid\na.jpg,False\nb.jpg,False\nc.jpg,True", "test.csv": "fname\nd.jpg"},
    "json": {"splits.json": '{"train": ["a", "b"], "validation": ["c"], "test": ["d.jpg"], "seed": 1}'},
}


def pool(root, kind):
    POOLS[kind](root, [picture(root / "pool" / f"{stem}.jpg").name for stem in "abcd"])


@pytest.mark.parametrize("tables", SPLIT_TABLES)
@pytest.mark.parametrize("kind", POOLS)
def test_tables_state_splits_beside_labels_of_any_format(tmp_path, kind, tables):
    pool(tmp_path, kind)
    for name, content in SPLIT_TABLES[tables].items():
        text(tmp_path / name, content)
    problems = assert_splits(tmp_path).problems
    assert ["a table puts into val or test" in problem.message for problem in problems] == [True] * (
        kind == "data.yaml"
    )


@pytest.mark.parametrize(("kind", "name"), [("coco", "labels.json"), ("table", "boxes.csv"), ("data.yaml",) * 2])
def test_a_table_beside_a_named_label_file_counts(tmp_path, kind, name):
    pool(tmp_path, kind)
    text(tmp_path / "test.csv", "image\nd.jpg")
    assert stems(training(tmp_path / name)) == ["a", "b", "c"]


def test_a_table_of_boxes_may_have_a_split_column(tmp_path):
    rows = [
        f"{picture(tmp_path / f'{stem}.jpg').name},cat,10,20,40,30,{split}" for split in STEMS for stem in STEMS[split]
    ]
    text(tmp_path / "boxes.csv", "\n".join(["image,class,xmin,ymin,xmax,ymax,split", *rows]))
    assert assert_splits(tmp_path).problems == []


def test_a_table_never_puts_a_test_image_into_training(tmp_path):
    LAYOUTS["data.yaml"](tmp_path, spelling("train val test"))
    text(tmp_path / "metadata.csv", "image,split\na.jpg,train\nd.jpg,train")
    assert_splits(tmp_path)


def test_kaggles_unlabelled_test_images_take_no_namesake_out_of_training(tmp_path):
    for name in ("train/1.jpg", "train/2.jpg", "test/1.jpg"):
        picture(tmp_path / name)
    box_table(tmp_path / "train.csv", ["1", "2"])
    text(tmp_path / "test.csv", "image_id\n1")
    for dataset in (training(tmp_path), read_unlabeled(tmp_path)):
        assert files(dataset, tmp_path) == ["train/1.jpg", "train/2.jpg"]
    assert "test.csv: states splits, but names no labelled image" in said(training(tmp_path))


def test_a_split_column_that_does_not_say_what_trains_is_refused(tmp_path):
    text(flat_set(tmp_path) / "metadata.csv", "image,split\na.jpg,0\nb.jpg,0\nc.jpg,1")
    with pytest.raises(UserError, match=r"metadata\.csv has a split column with the values 0, 1"):
        training(tmp_path)


def test_a_table_about_other_things_states_no_split(tmp_path):
    text(flat_set(tmp_path) / "notes.csv", "image,vehicle,is_valid\na.jpg,train,1\nb.jpg,bus,1\nc.jpg,train,0")
    assert list_splits(tmp_path) == []


def test_an_entry_of_a_data_yaml_that_looks_like_a_split_is_reported(tmp_path):
    data = yolo(tmp_path, settings="train: images/train\ntest_b: images/b\ntest_size: 640\nnames: [cat]")
    assert said(training(data)) == "data.yaml: test_b is not read; the splits are called train, val and test"


def test_a_voc_year_without_a_train_list_gives_its_trainval_images(tmp_path):
    for year, lists in {
        "2007": {"trainval": "ab", "test": "c"},
        "2012": {"trainval": "de", "train": "d", "val": "e"},
    }.items():
        for split, own in lists.items():
            text(tmp_path / year / "ImageSets/Main" / f"{split}.txt", "\n".join(own))
            for stem in own:
                picture(tmp_path / year / "JPEGImages" / f"{stem}.jpg")
                voc(tmp_path / year / "Annotations" / f"{stem}.xml")
    assert stems(training(tmp_path)) == ["a", "b", "d"]


def test_the_split_that_a_coco_file_states_for_each_image_counts(tmp_path):
    content = json.loads((file := coco(flat_set(tmp_path) / "all.json", ["a.jpg", "b.jpg", "c.jpg"])).read_text())
    for image, split in zip(content["images"], ("Train", "valid", "test"), strict=True):
        image["split"] = split
    text(file, json.dumps(content))
    assert (list_splits(file), stems(training(file))) == (["train", "val", "test"], ["a"])
