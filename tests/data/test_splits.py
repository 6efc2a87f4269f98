import json
import os
import shutil

import pytest
from detectron2.data import get_detection_dataset_dicts
from helpers import ROOT, SHARED, needs_shared, run_python, tiny_config

from cst_d2.data.catalog import load_dataset
from cst_d2.data.splits import load_training_data, published_split, require_data
from cst_d2.datasets.generated import write_shapes
from cst_d2.datasets.reading import read_labels
from cst_d2.utils.errors import UserError


def test_a_seeded_draw_repeats_and_hides_the_other_labels(shapes):
    first, again, other = (load_training_data(tiny_config(f"DATALOADER.RANDOM_DATA_SEED {n}")) for n in (1, 1, 2))
    assert first == again != other
    assert len({sample.file for sample in first.labeled + first.unlabeled}) == 8
    assert [len(sample.annotations) for sample in first.unlabeled] == [0] * 4


@needs_shared
def test_a_split_file_counts_positions_in_detectron2s_order(use_datasets, tmp_path, monkeypatch):
    use_datasets(SHARED)
    monkeypatch.setattr("detectron2.data.build.print_instances_class_histogram", lambda *_: None)
    records = get_detection_dataset_dicts(["coco_2017_train"])
    (tmp_path / "split.txt").write_text(json.dumps({"10.0": {"0": [48, 3, 30, 17]}}))
    data = load_training_data(
        tiny_config(f"DATALOADER.SUP_PERCENT 10 DATALOADER.RANDOM_DATA_SEED_PATH {tmp_path}/split.txt")
    )
    assert [sample.file for sample in data.labeled] == [records[n]["file_name"] for n in (3, 17, 30, 48)]


@needs_shared
def test_the_published_file_fits_the_full_coco_alone():
    file = SHARED / "coco" / "COCO_supervision.txt"
    assert len(published_split(file, 117266, 1.0, 0)) == 1172
    for size in (49, 118287):
        with pytest.raises(UserError, match=rf"about 117,2\d\d images, but this one has {size:,}"):
            published_split(file, size, 1.0, 0)
    with pytest.raises(UserError, match="no split of 3% with seed 0"):
        published_split(file, 117266, 3.0, 0)


def test_a_split_file_for_another_data_set_is_refused(shapes, tmp_path):
    (tmp_path / "split.txt").write_text(json.dumps({"50.0": {"0": [0, 1, 2]}}))
    with pytest.raises(UserError, match="about 6 images, but this one has 8"):
        load_training_data(tiny_config(f"DATALOADER.RANDOM_DATA_SEED_PATH {tmp_path}/split.txt"))


def test_everything_missing_is_reported_at_once(use_datasets, tmp_path):
    use_datasets(tmp_path)
    with pytest.raises(UserError, match=r"(?s)instances_train2017.json.*val2017.*split.txt.*datasets/README.md"):
        require_data(tiny_config("DATALOADER.RANDOM_DATA_SEED_PATH split.txt"), training=True)


@needs_shared
def test_real_voc_has_its_published_counts(use_datasets):
    use_datasets(SHARED)
    parts = [load_dataset(name).samples for name in ("voc_2007_trainval", "voc_2007_test", "voc_2012_trainval")]
    labels = [label for part in parts for sample in part for label in sample.annotations]
    assert ([len(part) for part in parts], len(labels), sum(a.difficult for a in labels)) == ([35, 35, 30], 273, 38)


def test_the_script_lists_the_coco_images_with_a_voc_class(generated_root, use_datasets, tmp_path):
    root = use_datasets(shutil.copytree(generated_root, tmp_path / "data"))
    file = root / "coco" / "annotations" / "instances_train2017.json"
    coco = json.loads(file.read_text())
    for label in coco["annotations"]:
        label["category_id"] = {2: 63, 5: 72}.get(label["image_id"], 25)  # couch, tv; otherwise giraffe
    file.write_text(json.dumps(coco))
    assert run_python(ROOT / "datasets" / "prepare_coco_for_voc20.py").returncode == 0
    assert [sample.file[-8:] for sample in load_dataset("coco_2017_for_voc20").samples] == ["0002.png", "0005.png"]


def test_the_egg_script_holds_out_15_per_cent(tmp_path):
    (tmp_path / "eggs").mkdir()
    content = json.loads(write_shapes(tmp_path / "eggs" / "data", 20, 0, size=32).read_text())
    content["images"] = [image | {"file_name": image["file_name"].removeprefix("data/")} for image in content["images"]]
    (tmp_path / "eggs" / "labels.json").write_text(json.dumps(content))
    done = run_python(ROOT / "datasets" / "prepare_eggs.py", env=os.environ | {"DETECTRON2_DATASETS": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    train, val = (
        {each.file for each in read_labels(tmp_path / "eggs" / name).samples} for name in ("train.json", "val.json")
    )
    assert (len(train), len(val), len(train | val)) == (17, 3, 20)
