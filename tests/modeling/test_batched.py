"""What works on a whole batch at once, against torchvision and Detectron2 on one image at a time."""

import pytest
import torch
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference
from detectron2.structures import Boxes, pairwise_iou
from helpers import instances, tiny_config
from torchvision.ops import batched_nms

from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Features, Targets
from cst_d2.modeling.kernels import nms
from cst_d2.modeling.matching import match


def whole_boxes(*shape):
    """On a small grid, so that many have no area, or an IoU of exactly a half."""
    corners = torch.randint(8, (*shape, 2))
    return torch.cat([corners, corners + torch.randint(9, (*shape, 2))], dim=-1).float()


@pytest.mark.parametrize("method", [nms._one_by_one, nms._by_matrices])
@pytest.mark.parametrize(("iou", "class_count", "pairs_at_once"), [(0.5, 1, 10**6), (0.5, 3, 5000), (0.25, 1, 1)])
def test_nms_keeps_what_torchvisions_does(method, iou, class_count, pairs_at_once, monkeypatch):
    monkeypatch.setattr(nms, "_one_by_one", method)
    monkeypatch.setattr(nms, "_PAIRS_AT_ONCE", pairs_at_once)
    torch.manual_seed(0)
    boxes, classes = whole_boxes(3, 2, 70), torch.randint(class_count, (3, 2, 70))
    scores, filler = torch.rand(3, 2, 70).sort(descending=True).values, torch.rand(3, 2, 70) < 0.2
    boxes[0, 0] = torch.arange(70.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 4, 4])  # a long chain
    filler[0], filler[2] = False, True
    boxes[filler], scores[filler] = torch.nan, -torch.inf
    found = nms.suppress(boxes, scores, iou, 60, classes if class_count > 1 else None)
    groups = classes + class_count * torch.arange(2)[:, None]
    for image, (positions, kept_scores, count, candidates) in enumerate(zip(*found, strict=True)):
        rows = (~filler[image]).flatten().nonzero()[:, 0]
        wanted = batched_nms(*(each[image].flatten(0, 1)[rows] for each in (boxes, scores, groups)), iou)
        assert (positions[:count].tolist(), candidates) == (rows[wanted[:60]].tolist(), len(rows))
        assert torch.equal(kept_scores[:count], scores[image].flatten()[positions[:count]])


@pytest.mark.parametrize("pairs", [1, 700, 10**6])
def test_images_are_matched_together_as_detectron2_matches_each(pairs, monkeypatch):
    monkeypatch.setattr("cst_d2.modeling.targets._PAIRS_ON_CPU", pairs)
    torch.manual_seed(0)
    matcher, boxes = Matcher([0.3, 0.7], [0, -1, 1], allow_low_quality_matches=True), whole_boxes(5, 50)
    images = [instances(whole_boxes(count).tolist(), [0] * count) for count in (2, 0, 7, 1, 0)]
    found = match(matcher, Targets(images).padded, boxes)
    for image, own, *results in zip(images, boxes, *found, strict=True):
        assert all(map(torch.equal, results, matcher(pairwise_iou(image.gt_boxes, Boxes(own))), strict=False))


@pytest.mark.parametrize("first_try", [5, 40, 1000])
def test_detections_do_not_depend_on_how_many_candidates_are_tried_first(first_try, monkeypatch):
    monkeypatch.setattr("cst_d2.modeling.roi_heads.fast_rcnn._CANDIDATES", first_try)
    monkeypatch.setattr("cst_d2.modeling.roi_heads.fast_rcnn._CANDIDATES_PER_DETECTION", 0)
    torch.manual_seed(0)
    heads, lengths, sizes = build_detector(tiny_config()).roi_heads, [60, 0, 9], [(30, 34), (9, 9), (64, 20)]
    proposals = torch.rand(69, 4) * 6 + torch.tensor([0, 0, 30, 30])
    logits, deltas = torch.randn(69, 4), torch.randn(69, 12)
    deltas[3, 0] = torch.inf
    found = heads.select(Features({}, sizes), list(proposals.split(lengths)), logits, deltas, 0.2)
    boxes = heads.box_predictor.box2box_transform.apply_deltas(deltas, proposals)
    wanted, _ = fast_rcnn_inference(boxes.split(lengths), logits.softmax(1).split(lengths), sizes, 0.2, 0.5, 5)
    for image, expected in zip(found, wanted, strict=True):
        assert torch.equal(image.scores, expected.scores) and torch.equal(image.pred_classes, expected.pred_classes)
        torch.testing.assert_close(image.pred_boxes.tensor, expected.pred_boxes.tensor)
