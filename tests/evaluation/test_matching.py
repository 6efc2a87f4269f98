"""Matching and AP on whole arrays, against pycocotools' loops."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cst_d2.evaluation.coco import coco_ap
from cst_d2.evaluation.matching import FALSE_ALARM, IN_CROWD, match_objects
from cst_d2.structures.boxes import box_iou, overlapping_pairs
from cst_d2.structures.dataset import Annotation, Sample
from cst_d2.structures.detections import Detections


def on_a_grid(rng, count):
    """So coarse that IoUs tie, and hit the thresholds and the borders of the size ranges exactly."""
    corners = 16.0 * rng.integers(3, size=(count, 2))
    return np.hstack([corners, corners + 16 * rng.choice([1, 2, 2, 3, 6, 6, 7, 8], (count, 2))])


def scene(rng):
    boxes, count = on_a_grid(rng, rng.integers(12)), rng.integers(3) * 12
    labels = (
        Annotation(tuple(box), int(rng.integers(3)), rng.random() < 0.1, area=rng.choice([None, 500.0, 1024.0]))
        for box in boxes.tolist()
    )
    found = Detections(on_a_grid(rng, count), rng.integers(1, 6, count) / 5, rng.integers(4, size=count))
    return Sample("", 200, 200, tuple(labels)), found


def evaluated(samples, detections):
    def record(image, box, category, area=None):
        width, height = box[2] - box[0], box[3] - box[1]
        fields = {"image_id": image, "category_id": category, "bbox": [*box[:2], width, height]}
        return fields | {"area": area or width * height}

    labels = [
        record(image, label.box, label.category, label.area) | {"iscrowd": label.crowd, "position": at}
        for image, sample in enumerate(samples)
        for at, label in enumerate(sample.annotations)
    ]
    results = [
        record(image, box, category) | {"score": score, "position": at}
        for image, found in enumerate(detections)
        for at, (box, score, category) in enumerate(zip(found.boxes, found.scores, found.classes, strict=True))
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": at} for at in range(len(samples))],
        "categories": [{"id": at} for at in range(4)],
        "annotations": [label | {"id": at} for at, label in enumerate(labels, start=1)],
    }
    truth.createIndex()
    scorer = COCOeval(truth, truth.loadRes(results), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer


@pytest.mark.parametrize("seed", range(6))
def test_ties_crowds_and_size_ranges_score_as_in_pycocotools(seed, monkeypatch):
    monkeypatch.setattr("cst_d2.evaluation.matching._BATCH_PAIRS", (1, 600, 10**6)[seed % 3])
    rng = np.random.default_rng(seed)
    samples, detections = zip(*(scene(rng) for _ in range(20)), strict=True)
    scorer, ours = evaluated(samples, detections), coco_ap(samples, detections, "abcd")
    expected = [pytest.approx(100 * value) if value >= 0 else None for value in scorer.stats[:6]]
    assert [ours[key] for key in ("AP", "AP50", "AP75", "APs", "APm", "APl")] == expected
    assert ours["AP_per_class"]["b"] == pytest.approx(100 * scorer.eval["precision"][:, :, 1, 0, 2].mean())
    assert ours["AP_per_class"]["d"] is None and ours["AP"] > 0

    matches = list(map(match_objects, detections, samples, strict=False))
    for each in (each for each in scorer.evalImgs if each and each["aRng"] == scorer.params.areaRng[0]):
        crowds = [label.crowd for label in samples[each["image_id"]].annotations]
        for found, label in zip(each["dtIds"], each["dtMatches"][0], strict=True):
            at = scorer.cocoGt.anns[label]["position"] if label else None
            expected = FALSE_ALARM if at is None else IN_CROWD if crowds[at] else at - sum(crowds[:at])
            assert matches[each["image_id"]][scorer.cocoDt.anns[found]["position"]] == expected


def test_overlapping_pairs_are_those_of_the_whole_matrix(monkeypatch):
    monkeypatch.setattr("cst_d2.structures.boxes._AT_ONCE", 100)
    rng = np.random.default_rng(0)
    first, second = (on_a_grid(rng, count) + rng.integers(-300, 300, (count, 1)) for count in (200, 150))
    groups = rng.integers(4, size=200), rng.integers(3, size=150)
    expected = box_iou(first, second) * (groups[0][:, None] == groups[1])
    rows, columns, iou = overlapping_pairs(first, second, 1e-9, groups)
    assert len(rows) == np.count_nonzero(expected) > 500 and np.array_equal(iou, expected[rows, columns])
    assert not len(overlapping_pairs(first[:0], second, 0.5)[0]) + len(overlapping_pairs(first, second[:0], 0.5)[0])
