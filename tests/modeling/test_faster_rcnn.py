"""Our Faster R-CNN, with all its fast paths, against Detectron2's."""

import pytest
import torch
from detectron2.utils.events import EventStorage
from helpers import instances, liven, random_image, stock_model, tiny_config

from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Targets
from cst_d2.modeling.matching import box_iou, match
from cst_d2.modeling.sampling import sample_balanced

WIDE = "MODEL.FPN.OUT_CHANNELS 64"  # wide enough for Winograd's convolution
IMAGES = [random_image(96, 120, seed=1), random_image(70, 128, seed=2)]


def pair(settings):
    cfg = tiny_config(f"MODEL.PIXEL_STD [57.,57.,57.] {settings}")
    ours = liven(build_detector(cfg))
    return ours, stock_model(cfg, ours.state_dict())


@pytest.mark.parametrize("settings", ["", WIDE, "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG True"])
def test_a_stock_model_takes_the_weights_and_gives_the_same_detections(settings):
    ours, stock = pair(f"TEST.DETECTIONS_PER_IMAGE 20 {settings}")
    with torch.no_grad():
        found = ours.eval().detect(ours.features(ours.stem(IMAGES)))
        expected = stock.eval().inference([{"image": image} for image in IMAGES], do_postprocess=False)
    for image, wanted in zip(found, expected, strict=True):
        assert len(wanted) > 5
        assert torch.equal(image.pred_classes, wanted.pred_classes)
        torch.testing.assert_close(image.scores, wanted.scores, atol=1e-4, rtol=0)
        torch.testing.assert_close(image.pred_boxes.tensor, wanted.pred_boxes.tensor, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        "",
        WIDE,
        f"{WIDE} MODEL.RESNETS.DEPTH 18 MODEL.RESNETS.STEM_OUT_CHANNELS 64 MODEL.RESNETS.RES2_OUT_CHANNELS 64",
        "MODEL.BACKBONE.FREEZE_AT 0 MODEL.RESNETS.STRIDE_IN_1X1 False",
        "MODEL.BACKBONE.FREEZE_AT 3 MODEL.RPN.BOUNDARY_THRESH 0 MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 512",
        "MODEL.RPN.BBOX_REG_LOSS_TYPE giou MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE giou",
        "MODEL.RPN.SMOOTH_L1_BETA 0.1 MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA 1 MODEL.RPN.BBOX_REG_LOSS_WEIGHT 2",
        # Here the premises of the fast paths fail.
        "MODEL.RPN.CONV_DIMS [8,8] MODEL.ROI_BOX_HEAD.POOLER_TYPE ROIAlign MODEL.FPN.OUT_CHANNELS 64 MODEL.FPN.NORM GN",
        "MODEL.RESNETS.NUM_GROUPS 2",
    ],
)
def test_losses_and_gradients_equal_stock_detectron2s(settings, first_candidates, monkeypatch):
    # Among the backbone's activations, rounding can put one on the other side of ReLU's kink. Smooth the kink.
    monkeypatch.setattr(torch.nn.functional, "relu_", lambda x: x.copy_(torch.nn.functional.silu(x.clone())))
    ours, stock = pair(f"MODEL.ROI_HEADS.FOCAL_GAMMA 0 {settings}")
    truth = [instances([[5, 9, 40, 50], [60, 30, 118, 90], [30, 60, 50, 75]], [0, 2, 1], (96, 120))]
    truth.append(instances([], [], (70, 128)))
    losses = ours.train().losses(ours.features(ours.stem(IMAGES)), Targets(truth))
    with EventStorage():
        expected = stock.train()([{"image": i, "instances": t} for i, t in zip(IMAGES, truth, strict=True)])
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-6)

    sum(losses.values()).backward()
    sum(expected.values()).backward()
    for (name, parameter), wanted in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert (parameter.grad is None) == (wanted.grad is None), name
        if wanted.grad is not None:
            assert (parameter.grad - wanted.grad).norm() <= 1e-4 * wanted.grad.norm() + 1e-9, name


@pytest.mark.parametrize("seed", range(5))
def test_each_sampled_box_carries_the_weight_of_the_pseudo_box_it_matched(seed):
    torch.manual_seed(seed)
    heads = build_detector(tiny_config("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 64")).roi_heads
    boxes = [[0, 0, 30, 30], [10, 0, 40, 30], [50, 20, 90, 60]]
    targets = [instances(boxes, [0, 0, 2], gt_weights=w) for w in ([0.3, 0.6, 0.9], [0.5, 0.25, 1.0])]
    proposals = [torch.tensor(boxes).repeat(count, 1) + torch.randn(3 * count, 4) * 6 for count in (30, 10)]
    sampled = heads.sample(proposals, Targets(targets))
    for image, target in enumerate(targets):
        foreground, background = sampled.foreground[image], sampled.background[image]
        iou, matched = box_iou(target.gt_boxes.tensor, sampled.boxes[image]).max(dim=0)
        assert len(matched[foreground].unique()) > 1
        assert torch.equal(sampled.weights[image][foreground], target.gt_weights[matched[foreground]])
        assert torch.equal(sampled.classes[image][foreground], target.gt_classes[matched[foreground]])
        assert (iou[foreground] >= 0.5).all()
        assert (iou[background] < 0.5).all()


def test_the_weight_scales_the_foreground_of_the_box_loss_and_nothing_else(first_candidates):
    detector = pair("")[0].train()
    features = detector.features(detector.stem([random_image()]))
    none, half, full = (
        detector.losses(features, Targets([instances([[8, 8, 40, 36]], [1], gt_weights=[weight])], regress=False))
        for weight in (0.0, 0.5, 1.0)
    )
    assert 0 < none["loss_cls"] < full["loss_cls"]
    torch.testing.assert_close(half["loss_cls"], (none["loss_cls"] + full["loss_cls"]) / 2)
    assert none["loss_rpn_cls"] == full["loss_rpn_cls"]


@pytest.mark.parametrize(("positives", "negatives"), [(0, 0), (0, 50), (2, 50), (30, 50), (30, 3)])
def test_sampling_fills_the_quota_evenly(positives, negatives):
    torch.manual_seed(0)
    position = torch.arange(100).expand(400, -1)
    drawn, real = sample_balanced(position < positives, position >= 100 - negatives, 16, 0.25)
    taken = min(positives, 4)
    assert ((drawn < positives) & real).sum(1).tolist() == [taken] * 400
    assert real.sum(1).tolist() == [taken + min(negatives, 16 - taken)] * 400
    assert drawn[real].unique().tolist() == [*range(positives), *range(100 - negatives, 100)]


def test_a_diverged_network_gives_a_non_finite_loss_and_does_not_raise():
    detector = pair("")[0]
    detector.backbone.fpn_lateral5.bias.data.fill_(float("nan"))
    features = detector.features(detector.stem([random_image()]))
    assert not sum(detector.train().losses(features, Targets([instances([], [])])).values()).isfinite()
    assert len(detector.eval().detect(features)[0]) == 0


def test_an_unsure_box_is_neither_object_nor_background():
    matcher = build_detector(tiny_config()).proposal_generator.anchor_matcher
    targets = instances([[0, 0, 20, 20], [0, 0, 20, 21], [50, 0, 70, 20]], [0, 1, 1])
    targets.gt_ignore = torch.tensor([False, True, True])
    boxes = torch.tensor([[0, 0, 20, 21], [50, 0, 70, 20], [50, 0, 60, 20], [50, 40, 70, 60.0]])
    (matched,), (labels,) = match(matcher, Targets([targets]).padded, boxes)
    assert (labels.tolist(), matched[0]) == ([1, -1, -1, 0], 0)


def test_a_loose_box_trains_its_class_but_is_not_regressed(first_candidates):
    detector = liven(build_detector(tiny_config()))
    features, found = detector.features(detector.stem([random_image()])), []
    for loose in ([False, False], [True, False], [False, True], [True, True]):
        labels = instances([[8, 8, 40, 36], [50, 20, 90, 60]], [0, 1])
        labels.gt_loose = torch.tensor(loose)
        found.append({name: loss.item() for name, loss in detector.losses(features, Targets([labels])).items()})
    both, second, first, neither = found
    assert both["loss_cls"] == neither["loss_cls"] and both["loss_rpn_cls"] == neither["loss_rpn_cls"]
    for name in ("loss_box_reg", "loss_rpn_loc"):
        assert neither[name] == 0 < both[name] == pytest.approx(first[name] + second[name])
