"""Boxes and masks, against pycocotools."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from cst_d2.structures import boxes
from cst_d2.structures.masks import Runs


def random_boxes(rng, count):
    """As corners, and as COCO's x, y, width and height."""
    bboxes = rng.integers(1, 40, (count, 4)).astype(float)
    return np.hstack([bboxes[:, :2], bboxes[:, :2] + bboxes[:, 2:]]), bboxes


@pytest.mark.parametrize("seed", range(5))
def test_the_overlapping_pairs_are_those_of_the_whole_matrix(seed, monkeypatch):
    monkeypatch.setattr(boxes, "_PAIRS_AT_ONCE", 50)
    rng = np.random.default_rng(seed)
    (first, first_bboxes), (second, second_bboxes) = random_boxes(rng, 60), random_boxes(rng, 45)
    groups, crowd = (rng.integers(3, size=60), rng.integers(3, size=45)), rng.random(45) < 0.2
    assert boxes.box_iou(first, second) == pytest.approx(coco_mask.iou(first_bboxes, second_bboxes, [0] * 45))

    expected = coco_mask.iou(first_bboxes, second_bboxes, crowd.tolist()) * (groups[0][:, None] == groups[1])
    rows, columns, iou = boxes.overlapping_pairs(first, second, 0.11, groups, crowd)
    assert sorted(zip(rows, columns, strict=True)) == sorted(zip(*np.nonzero(expected >= 0.11), strict=True))
    assert iou == pytest.approx(expected[rows, columns])


@pytest.mark.parametrize("seed", range(5))
def test_a_run_length_code_is_cropped_and_enlarged_as_its_pixels_are(seed):
    pixels = (np.random.default_rng(seed).random((9, 6)) < 0.3).repeat(10, axis=0).repeat(10, axis=1)
    runs = Runs.of(coco_mask.encode(np.asfortranarray(pixels, np.uint8)))
    assert np.array_equal(runs.crop((5, 30, 45, 70), pixels.shape, 40), pixels[30:70, 5:45])
    assert np.array_equal(runs.pixels(180, 120), pixels.repeat(2, axis=0).repeat(2, axis=1))
