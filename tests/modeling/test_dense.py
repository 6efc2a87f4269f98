import math

import pytest
import torch
from detectron2.structures import Boxes
from helpers import TINY_VIT, instances, random_image, tiny_config
from torchvision.ops import box_iou, deform_conv2d, sigmoid_focal_loss

from cst_d2.modeling.build import build_detector
from cst_d2.modeling.dense_heads.assigners import assign_aligned, assign_atss, is_inside
from cst_d2.modeling.dense_heads.cells import Cells
from cst_d2.modeling.dense_heads.losses import distribution_focal_loss, focal_loss, quality_focal_loss
from cst_d2.modeling.detector import Features, Targets
from cst_d2.modeling.meta_arch.dense import as_distribution
from cst_d2.modeling.meta_arch.tood import align_sides

ROW = torch.tensor([[0.0, 0], [8, 0], [16, 0], [24, 0], [32, 0]])  # the points of five cells


def test_atss_keeps_candidates_above_mean_plus_deviation():
    # Anchors of side 16. With the box, the nearest three have IoU 14/18, 10/22 and 6/26: mean 0.488, deviation 0.275.
    found = assign_atss(ROW, torch.full((5,), 16.0), [5], torch.tensor([[10.0, -8, 26, 8]]), nearest=3)
    assert found.positive.tolist() == [False, False, True, False, False]
    assert found.quality.tolist() == pytest.approx([0, 0, math.sqrt(6 / 10), 0, 0])


def test_atss_needs_the_point_inside_and_gives_a_contested_cell_to_the_higher_iou():
    sides = torch.full((5,), 16.0)
    assert not assign_atss(ROW, sides, [5], torch.tensor([[10.0, 0, 26, 16]]), nearest=3).positive.any()
    found = assign_atss(ROW, sides, [5], torch.tensor([[10.0, -8, 26, 8], [8, -8, 24, 8]]), nearest=3)
    assert found.matched[found.positive].tolist() == [1]


def test_task_alignment_takes_the_top_cells_before_it_drops_those_outside():
    box = torch.tensor([[4.0, -5, 28, 5]])
    predicted = box.repeat(5, 1)
    predicted[2, 2] = 16  # IoU ½
    predicted[1, 2] = 23.2  # IoU 0.8
    scores = torch.tensor([[0.9, 0.5, 0.64, 0.001, 0]])  # t: 0.9 (outside), 0.131, 0.01, 0.001, 0
    found = assign_aligned(box_iou(box, predicted), scores, top=3, power=6, may_claim=is_inside(ROW, box))
    assert found.positive.tolist() == [False, True, True, False, False]
    assert found.quality.tolist() == pytest.approx([0, 0.8, 0.8 * 0.01 / (0.5 * 0.8**6), 0, 0], rel=1e-4)


def test_the_losses_by_hand_and_against_torchvision():
    log_p = torch.tensor([0.5, 0.2]).log()
    expected = [0.3**2 * math.log(2), -(0.2**2) * math.log(0.8)]
    assert quality_focal_loss(log_p, torch.tensor([0.8, 0])).tolist() == pytest.approx(expected)
    logits, target = torch.linspace(-9, 9, 10), torch.arange(10.0) % 2
    torch.testing.assert_close(
        focal_loss(logits.sigmoid().log(), target), sigmoid_focal_loss(logits, target), atol=1e-3, rtol=1e-3
    )
    bins = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(2, 4)
    expected = [-0.75 * math.log(0.2) - 0.25 * math.log(0.3), -0.1 * math.log(0.3) - 0.9 * math.log(0.4)]
    assert distribution_focal_loss(bins, torch.tensor([1.25, 50])).tolist() == pytest.approx(expected)


def test_certain_scores_keep_a_finite_gradient():
    logits = torch.tensor([-200.0, 200, -200, 200], requires_grad=True)
    quality_focal_loss(torch.nn.functional.logsigmoid(logits), torch.tensor([0.0, 0, 1, 1])).sum().backward()
    assert logits.grad.isfinite().all()


def test_sigmoid_scores_become_a_distribution_with_a_background():
    assert as_distribution(torch.tensor([[0.6, 0.2]]).log())[0].tolist() == pytest.approx([0.45, 0.15, 0.4])


def test_sides_are_resampled_as_by_a_depthwise_deformable_convolution():
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(2, 4, 5, 6, generator=generator) + torch.tensor([0, 0, 3, 3]).view(4, 1, 1)
    offsets = torch.randn(2, 8, 5, 6, generator=generator)
    read = deform_conv2d(corners, offsets, torch.ones(4, 1, 1, 1))
    turned = (read[:, :2] > read[:, 2:]).any(dim=1, keepdim=True)
    assert turned.any() and not turned.all()
    torch.testing.assert_close(align_sides(corners, offsets), torch.where(turned, corners, read))


def with_fixed_cells(kind):
    """Five cells with two classes at 0.2 and 0.1. All but the last predict the left half of the box [10, -8, 26, 8]."""
    detector = build_detector(tiny_config(f"MODEL.DETECTOR {kind}"))
    boxes = torch.tensor([[10.0, -8, 18, 8]] * 4 + [[40, 0, 50, 10]])
    scores, raw = torch.tensor([0.2, 0.1]).log().expand(1, 5, 2), torch.zeros(1, 5, 68)
    detector.predict = lambda maps: Cells(scores, boxes[None], raw, raw, ROW, torch.full((5,), 2.0), [5])
    return lambda labels, **how: {
        k: float(v) for k, v in detector.losses(Features({}, []), Targets([labels], **how)).items()
    }


def negative(p):
    return -(p**2) * math.log(1 - p)


def test_gfl_by_hand_with_a_weight_and_an_unsure_box():
    losses = with_fixed_cells("GFL")
    background = negative(0.2) + negative(0.1)
    positive = 0.3**2 * -(0.5 * math.log(0.2) + 0.5 * math.log(0.8)) + negative(0.1)  # the target is the IoU, ½
    expected = {
        "loss_cls": 4 * background + positive,
        "loss_box_reg": 2 * 0.2 * 0.5,
        "loss_dfl": 0.25 * 0.2 * math.log(17),
    }
    assert losses(instances([[10, -8, 26, 8]], [0])) == pytest.approx(expected, rel=1e-4)
    labels = instances([[10, -8, 26, 8], [40, 0, 50, 10]], [0, 1], gt_weights=[0.5, 1])
    labels.gt_ignore = torch.tensor([False, True])
    assert losses(labels, regress=False) == pytest.approx({"loss_cls": 3 * background + positive / 2}, rel=1e-4)


def test_tood_by_hand_before_and_after_it_turns_to_its_own_assignment():
    losses, labels = with_fixed_cells("TOOD"), instances([[10, -8, 26, 8]], [0])
    early = 0.75 * (4 * negative(0.2) + 5 * negative(0.1)) - 0.25 * 0.8**2 * math.log(0.2)
    expected = {"loss_cls": early, "loss_box_reg": 2 * math.sqrt(0.6) * 0.5}
    assert losses(labels, progress=0) == pytest.approx(expected, rel=1e-3)
    positive = 0.3**2 * -(0.5 * math.log(0.2) + 0.5 * math.log(0.8))  # two cells lie inside, each with t̂ = ½
    expected = {"loss_cls": 3 * negative(0.2) + 5 * negative(0.1) + 2 * positive, "loss_box_reg": 2 * 0.5}
    assert losses(labels, progress=0.5) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", ["GFL", "TOOD"])
def test_the_distribution_for_a_detection_is_that_of_its_own_cell(kind):
    detector = build_detector(tiny_config(f"MODEL.DETECTOR {kind}")).eval()
    features = detector.features(detector.stem([random_image()]))
    (found,) = detector.detect(features, 0)
    distribution = detector.classify(features, [Boxes(found.pred_boxes.tensor[:1])])[0]
    assert 1 - distribution[-1] == pytest.approx(float(found.scores[0]), rel=1e-3)


@pytest.mark.parametrize(("clips", "count"), [(True, 1), (False, 2)])
def test_boxes_that_differ_only_outside_the_image_are_one_if_they_are_clipped_before_nms(clips, count):
    detector = build_detector(tiny_config(f"MODEL.DETECTOR TOOD MODEL.DENSE.CLIP_BEFORE_NMS {clips}")).eval()
    features = detector.features(detector.stem([random_image()]))
    with torch.no_grad():
        cells = features.memo["cells"] = detector.predict(features.maps)
    cells.log_scores.fill_(-10)[0, :2, 0] = torch.tensor([-0.1, -0.2])
    cells.boxes[0, :2] = torch.tensor([[-40, 0, 30, 30], [0, 0, 30, 30]])  # their IoU is 3/7
    (detections,) = detector.detect(features)
    assert detections.pred_boxes.tensor.tolist() == [[0, 0, 30, 30]] * count


def test_final_boxes_are_the_same_when_they_are_made_in_parts(monkeypatch):
    detector = build_detector(tiny_config(f"{TINY_VIT} TEST.DETECTIONS_PER_IMAGE 10")).eval().requires_grad_(False)
    features = detector.features(detector.stem([random_image()]))
    (whole,) = detector.detect(features, min_score=0)
    monkeypatch.setattr("cst_d2.modeling.meta_arch.dense._KEPT_AT_ONCE", 3)
    (in_parts,) = detector.detect(features, min_score=0)
    assert len(whole) == 10
    torch.testing.assert_close(in_parts.pred_boxes.tensor, whole.pred_boxes.tensor)
    assert len(detector.detect(features, min_score=1)[0]) == 0
