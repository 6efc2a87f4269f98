"""Files that are read a part at a time, or on several cores, give what they would give at once."""

import json
import os
import tracemalloc
from operator import methodcaller
from pathlib import Path

import numpy as np
import pytest
from coco_like import write_labels, write_results
from detectron2.data import MetadataCatalog
from detectron2.data.datasets import load_coco_json, register_coco_instances
from label_files import picture
from peers import fuse as plain_fusion

from cst_d2.data.catalog import load_dataset
from cst_d2.datasets.check import check_data
from cst_d2.datasets.reading import read_labels
from cst_d2.ensemble.ensemble import Ensemble
from cst_d2.ensemble.prediction_files import read_predictions
from cst_d2.inference.fuse_files import fuse_files
from cst_d2.splitting.identity import checksum, identify_images
from cst_d2.utils.digests import file_digest
from cst_d2.utils.errors import UserError
from cst_d2.utils.parallel import in_processes


@pytest.fixture
def labels(tmp_path, monkeypatch):
    monkeypatch.setattr("cst_d2.utils.parallel.usable_cores", lambda: 2)
    files = [picture(tmp_path / "a.jpg"), picture(tmp_path / "b.png", (80, 120))]
    objects = write_labels(tmp_path / "labels.json", tmp_path / "images", files, 40, 600, 38)
    for model in (0, 1):
        write_results(tmp_path / f"{model}.json", objects, 2, model)
    return tmp_path / "labels.json"


def test_a_catalogued_file_gives_detectron2s_records(labels, use_datasets):
    use_datasets(labels.parent)
    content = json.loads(labels.read_text())
    content["images"].reverse(), content["categories"].reverse()
    changes = {"segmentation": [[1, 2, 3, 4]]}, {"segmentation": []}, {"image_id": 99}, {"iscrowd": 1}
    for entry, change in zip(content["annotations"], changes, strict=False):
        entry |= change
    labels.write_text(json.dumps(content))
    register_coco_instances("mine", {}, str(labels), str(labels.parent / "images"))
    dataset = load_dataset("mine")
    records = load_coco_json(str(labels), str(labels.parent / "images"), "theirs", ["area"])
    assert sum(len(sample.annotations) for sample in dataset.samples) == 598
    for sample, record in zip(dataset.samples, records, strict=True):
        assert (sample.file, sample.width, sample.height) == (record["file_name"], record["width"], record["height"])
        for label, entry in zip(sample.annotations, record["annotations"], strict=True):
            x, y, width, height = entry["bbox"]
            assert label.box == (x, y, x + width, y + height)
            assert (label.category, label.crowd, label.area) == (entry["category_id"], entry["iscrowd"], entry["area"])
    for key in ("thing_classes", "thing_dataset_id_to_contiguous_id"):
        assert MetadataCatalog.get("mine").get(key) == MetadataCatalog.get("theirs").get(key)


def test_a_catalogued_file_is_never_parsed_whole(tmp_path, use_datasets):
    """COCO has 860,001 boxes, so 1 GB is 1,160 bytes for each."""
    use_datasets(tmp_path)
    write_labels(tmp_path / "a.json", tmp_path / "images", [picture(tmp_path / "a.jpg")], 1000, 7300, 1000)
    register_coco_instances("mine", {}, str(tmp_path / "a.json"), str(tmp_path / "images"))
    tracemalloc.start()
    try:
        assert len(load_dataset("mine").samples) == 1000
        assert tracemalloc.get_traced_memory()[1] < 1160 * 7300
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("encoding", "extra"), [("utf-8-sig", 0), ("utf-16", 0), ("utf-8", float("nan")), ("utf-8", "\udcff")]
)
def test_json_that_only_pythons_parser_takes_reads_the_same(encoding, extra, labels):
    expected, content = read_labels(labels).samples, json.loads(labels.read_text())
    content["annotations"][400]["note"] = extra
    labels.write_text(json.dumps(content), encoding=encoding)
    assert read_labels(labels).samples == expected


@pytest.mark.parametrize(
    ("change", "cause"), [({"score": 2}, "the score 2 is not"), ({"bbox": [1, 2, 3]}, "bbox is not the four")]
)
def test_a_faulty_box_far_into_a_file_is_named(change, cause, labels):
    entries = json.loads((file := labels.with_name("0.json")).read_text())
    entries[1100] |= change
    file.write_text(json.dumps(entries))
    with pytest.raises(UserError, match=f"box 1101, cannot be read: {cause}"):
        read_predictions(file)


def test_fusing_on_two_cores_gives_the_boxes_of_a_plain_loop(labels):
    inputs, outputs = [labels.with_name(f"{model}.json") for model in (0, 1)], labels.parent / "out"
    fuse_files(inputs, outputs / "ours.json", Ensemble())
    plain_fusion(outputs / "plain.json", *inputs)
    ours, plain = (
        np.array(
            sorted([e["image_id"], e["category_id"], e["score"], *e["bbox"]] for e in json.loads(file.read_text()))
        )
        for file in (outputs / "ours.json", outputs / "plain.json")
    )
    assert len(ours) > 1000 and ours == pytest.approx(plain, abs=1e-3)


def test_checking_on_two_cores_names_the_broken_image_and_remembers_the_others(labels, monkeypatch):
    files = sorted(map(str, labels.with_name("images").iterdir()))
    (broken := Path(files[30])).unlink()
    broken.write_bytes(labels.with_name("a.jpg").read_bytes()[:-40])
    summary = check_data(labels)
    assert summary["images"] == 39 and [problem["file"] for problem in summary["problems"]] == [files[30]]
    monkeypatch.delattr("cst_d2.splitting.identity._inspect")
    monkeypatch.delattr("cst_d2.splitting.identity.file_digest")
    assert identify_images(files)[7].checksum == checksum(files[7]) == file_digest(files[7])


def test_other_processes_keep_the_order_and_pass_on_a_users_mistake(labels):
    assert os.getpid() not in in_processes(methodcaller("__call__"), [os.getpid] * 40)
    assert list(in_processes(abs, range(-99, 0))) == list(range(99, 0, -1))
    with pytest.raises(UserError, match=r"lost\.json does not exist"):
        list(in_processes(read_predictions, [labels.with_name("0.json"), labels.with_name("lost.json")], fewest=1))
