"""The egg configs match anchors to objects by mmdetection's rules."""

import numpy as np
import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, pairwise_iou
from helpers import ROOT, instances

from cst_d2.config.files import load_config
from cst_d2.modeling.matching import IGNORED, NEGATIVE, POSITIVE
from cst_d2.modeling.proposal_generator.rpn import SampledRPN
from cst_d2.modeling.targets import Targets

HEIGHT, WIDTH = 480, 640  # the smallest training size
STRIDES = {f"p{level}": 2**level for level in range(2, 7)}


def matched(images, *overrides):
    """Returns the anchors, and for each image their objects and their labels."""
    cfg = load_config(ROOT / "configs/eggs/cascade_hrnet.yaml", overrides)
    rpn = SampledRPN(cfg, {name: ShapeSpec(channels=1, stride=stride) for name, stride in STRIDES.items()})
    maps = [torch.zeros(1, 1, HEIGHT // stride, WIDTH // stride) for stride in STRIDES.values()]
    anchors = rpn._anchors(maps)
    return anchors.boxes, *rpn._match(anchors, maps, Targets(images))


def eggs(count):
    """Boxes with sides of 20 to 300 pixels, up to twice as long as wide. About half of them touch the border."""
    rng = np.random.default_rng(0)
    size = np.exp(rng.uniform(np.log(29), np.log(212), (count, 1)))
    sides = size * 2 ** (rng.uniform(-0.5, 0.5, (count, 1)) * [1, -1])
    corner = rng.uniform(-0.2, 1.2, (count, 2)).clip(0, 1) * ([WIDTH, HEIGHT] - sides)
    return np.hstack([corner, corner + sides]).tolist()


def test_every_egg_gets_a_positive_anchor_which_detectron2s_rules_do_not_give():
    images = [instances([box], [0], (HEIGHT, WIDTH)) for box in eggs(200)]
    _, _, labels = matched(images)
    assert (labels == POSITIVE).any(dim=1).all()
    _, _, labels = matched(images[:50], "MODEL.RPN.MATCHING", "detectron2")
    assert not (labels == POSITIVE).any(dim=1).all()


def test_an_egg_keeps_its_best_anchor_although_that_overlaps_its_neighbour_more():
    image = instances([[88, 88, 152, 152], [89, 89, 151, 151]], [0, 0], (HEIGHT, WIDTH))
    for matching, objects in (("mmdetection", {0, 1}), ("detectron2", {0})):
        _, matches, labels = matched([image], "MODEL.RPN.MATCHING", matching)
        assert set(matches[labels == POSITIVE].tolist()) == objects


@pytest.mark.parametrize("size", [(HEIGHT, WIDTH), (400, 500)])
def test_the_matches_are_those_of_mmdetections_rules_written_out(size):
    images = [instances(eggs(count), [0] * count, size) for count in (30, 7)]
    anchors, all_matches, all_labels = matched(images)
    inside = (anchors[:, :2] >= 0).all(dim=1) & (anchors[:, 2] < size[1]) & (anchors[:, 3] < size[0])
    for image, matches, labels in zip(images, all_matches, all_labels, strict=True):
        iou = pairwise_iou(image.gt_boxes, Boxes(anchors[inside]))
        best_iou, expected_matches = iou.max(dim=0)
        expected = torch.where(best_iou < 0.3, NEGATIVE, torch.where(best_iou < 0.7, IGNORED, POSITIVE))
        for position, overlaps in enumerate(iou):
            if overlaps.max() >= 0.3:
                expected[overlaps == overlaps.max()] = POSITIVE
                expected_matches[overlaps == overlaps.max()] = position
        assert (labels[~inside] == IGNORED).all()
        assert labels[inside].tolist() == expected.tolist()
        assert torch.equal(matches[inside][expected == POSITIVE], expected_matches[expected == POSITIVE])
