import json

import numpy as np
import pytest
from detectron2.data import MetadataCatalog
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from helpers import SHARED, detections, needs_shared, noisy_detections, sample
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cst_d2.data.catalog import load_dataset
from cst_d2.ensemble.fusion import fuse
from cst_d2.evaluation.matching import best_f1
from cst_d2.evaluation.scores import format_results, score
from cst_d2.evaluation.voc import voc_ap50
from cst_d2.structures.dataset import Dataset, Sample


@pytest.mark.parametrize("data", ["generated", pytest.param("real", marks=needs_shared)])
def test_coco_ap_is_that_of_pycocotools_on_the_file_itself(data, use_datasets, generated_root):
    use_datasets(SHARED if data == "real" else generated_root)
    dataset, metadata = load_dataset("coco_2017_val"), MetadataCatalog.get("coco_2017_val")
    found = noisy_detections(dataset.samples, 80, seed=0)
    truth = COCO(metadata.json_file)
    truth.dataset.setdefault("info", {})
    ids = list(metadata.thing_dataset_id_to_contiguous_id)
    records = [
        {"image_id": image, "category_id": ids[category], "bbox": [*box[:2], *(box[2:] - box[:2])], "score": value}
        for image, each in zip(sorted(truth.imgs), found, strict=True)
        for box, value, category in zip(each.boxes, each.scores, each.classes, strict=True)
    ]
    scorer = COCOeval(truth, truth.loadRes(records), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    ours = score(dataset, found)
    expected = [pytest.approx(100 * value) if value >= 0 else None for value in scorer.stats[:6]]
    assert [ours[key] for key in ("AP", "AP50", "AP75", "APs", "APm", "APl")] == expected
    assert 10 < ours["AP"] < 90


@needs_shared
@pytest.mark.parametrize("eleven_point", [True, False])
def test_voc_ap50_is_detectron2s(eleven_point, use_datasets, tmp_path):
    use_datasets(SHARED)
    dataset, kit = load_dataset("voc_2007_test"), SHARED / "VOC2007"
    found = noisy_detections(dataset.samples, 20, seed=1)
    expected = []
    for category in {a.category for each in dataset.samples for a in each.annotations if not a.difficult}:
        lines = [
            " ".join([image.file.rpartition("/")[2][:-4], *map(str, [value, box[0] + 1, box[1] + 1, *box[2:]])])
            for image, each in zip(dataset.samples, found, strict=True)
            for box, value in zip(
                each.boxes[each.classes == category], each.scores[each.classes == category], strict=True
            )
        ]
        name = dataset.classes[category]
        (tmp_path / name).write_text("\n".join(lines))
        files = f"{tmp_path}/{{}}", f"{kit}/Annotations/{{}}.xml", f"{kit}/ImageSets/Main/test.txt"
        expected.append(100 * voc_eval(*files, name, use_07_metric=eleven_point)[2])
    assert voc_ap50(dataset.samples, found, eleven_point=eleven_point) == pytest.approx(np.mean(expected))


def test_each_figure_names_its_metric():
    # One of two objects is found, and a difficult third is not. VOC: recall 0.5 reaches 6 of 11 points.
    # COCO-style: recall 1/3 reaches 34 of 101.
    labels = (
        sample([0, 0, 10, 10, 0], [20, 20, 30, 30, 0]).annotations
        + sample([50, 50, 60, 60, 0], difficult=True).annotations
    )
    figures = score(Dataset("voc", ["cat"], [Sample("x", 99, 99, labels)], 2007), [detections([0, 0, 10, 10, 0.9, 0])])
    assert (figures["VOC_AP50"], figures["AP50"]) == pytest.approx((600 / 11, 3400 / 101))
    table = format_results({"teacher1": figures})
    assert all(words in table for words in ("detector", "COCO-style", "VOC_AP50 is Pascal VOC's own"))


def test_no_detections_score_zero_in_valid_json():
    figures = score(Dataset("x", ["a", "b"], [sample([0, 0, 10, 10, 0])]), [detections()])
    assert json.loads(json.dumps(figures, allow_nan=False))["AP_per_class"] == {"a": 0, "b": None}


def test_best_f1_by_hand():
    truth = sample([0, 0, 10, 10, 0], [20, 0, 30, 10, 0], [40, 0, 50, 10, 1])
    rows = [[0, 0, 10, 10, 0.9, 0], [0, 0, 10, 10, 0.8, 0], [20, 0, 30, 10, 0.6, 0], [40, 0, 50, 10, 0.2, 0]]
    assert best_f1([truth], [detections(*rows)]) == pytest.approx((2 * 2 / (3 + 3), 0.4))


def test_the_fusion_gets_a_threshold_for_its_own_scores():
    dataset = Dataset("x", ["a"], [sample([0, 0, 10, 10, 0], [20, 0, 30, 10, 0])])
    both = detections([0, 0, 10, 10, 0.9, 0], [20, 0, 30, 10, 0.8, 0], [60, 60, 70, 70, 0.6, 0])
    fused = fuse([both, both[:1]], iou=0.55)
    assert len(fused.above(score(dataset, [both])["threshold"])) == 1
    assert len(fused.above(score(dataset, [fused])["threshold"])) == 2


def test_more_than_a_hundred_objects_can_all_be_found():
    grid = [[x, y, x + 4, y + 4] for x in range(0, 75, 5) for y in range(0, 50, 5)]
    dataset, found = (
        Dataset("x", ["a"], [sample(*([*box, 0] for box in grid))]),
        detections(*([*box, 0.9, 0] for box in grid)),
    )
    assert [score(dataset, [each])["AP"] for each in (found[:100], found)] == pytest.approx([6700 / 101, 100])
