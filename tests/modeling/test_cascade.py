import math

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.modeling.matcher import Matcher
from helpers import DETECTORS, instances, liven, random_image, tiny_config, with_masks

from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Targets
from cst_d2.modeling.matching import match
from cst_d2.modeling.roi_heads.mask_head import mask_targets
from cst_d2.runs.weight_files import Weights
from cst_d2.runs.weights import initialize, load_teachers
from cst_d2.utils.errors import UserError

CASCADE = "MODEL.DETECTOR CascadeRCNN MODEL.ROI_HEADS.FOCAL_GAMMA 0 MODEL.ROI_MASK_HEAD.CONV_DIM 8"
BOXES = [[8, 8, 40, 36], [50, 20, 90, 60]]


def losses(detector, labels):
    return detector.losses(detector.features(detector.stem([random_image()])), Targets([labels]))


def test_boxes_pass_through_the_stages_as_in_detectron2s_cascade():
    cfg = tiny_config(f"{CASCADE} MODEL.ROI_HEADS.SCORE_THRESH_TEST 0 MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG True")
    ours, state = liven(build_detector(cfg)).eval(), {}
    with torch.no_grad():
        for stage in ours.stages:  # with equal scores at every stage, means of logits and of probabilities agree
            stage.box_predictor.bbox_pred.weight.mul_(300), stage.box_predictor.cls_score.weight.zero_()
            stage.box_predictor.cls_score.bias.copy_(torch.tensor([3.0, 0, 0, 0]))
    for key, value in ours.state_dict().items():
        _, index, part, rest = key.split(".", 3) if key.startswith("stages.") else (None,) * 4
        state[f"roi_heads.{part}.{index}.{rest}" if part else key] = value
    cfg.merge_from_list(["MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "MODEL.ROI_HEADS.NAME", "CascadeROIHeads"])
    cfg.MODEL.PROPOSAL_GENERATOR.NAME = "RPN"
    (stock := build_model(cfg).eval()).load_state_dict(state)
    with torch.no_grad():
        (expected,) = stock.inference([{"image": random_image()}], do_postprocess=False)
        (found,) = ours.detect(ours.features(ours.stem([random_image()])))
    torch.testing.assert_close(found.pred_boxes.tensor, expected.pred_boxes.tensor, atol=0.01, rtol=0)


def test_logits_are_averaged_and_each_stage_counts_half_of_the_one_before():
    detector = build_detector(tiny_config(CASCADE))
    with torch.no_grad():
        for stage in detector.stages:
            stage.box_predictor.cls_score.weight.zero_()
        found = losses(detector, instances(BOXES, [0, 1]))
        assert [found[f"loss_cls_stage{n}"] / math.log(4) for n in (1, 2, 3)] == pytest.approx([1, 0.5, 0.25])
        detector.stages[0].box_predictor.cls_score.bias[0] = 3 * math.log(3)
        (found,) = detector.eval().detect(detector.features(detector.stem([random_image()])))
    assert float(found.scores[0]) == pytest.approx(0.5)


@pytest.mark.parametrize("hybrid", [False, True])
def test_only_htcs_last_mask_loss_reaches_the_earlier_mask_heads(hybrid):
    detector = liven(
        build_detector(tiny_config(f"{CASCADE} MODEL.MASK_ON True MODEL.ROI_BOX_CASCADE_HEAD.HYBRID {hybrid}"))
    )
    loss = losses(detector, with_masks(instances(BOXES, [0, 1])))["loss_mask_stage3"]
    assert loss.item() == pytest.approx(math.log(2) / 4, rel=0.02)  # a new head's logits are about 0
    loss.backward()
    assert [head.convs[0].weight.grad is not None for head in detector.mask_heads] == [hybrid, hybrid, True]


def test_an_object_without_a_mask_teaches_no_mask():
    labels = with_masks(instances(BOXES, [0, 1]))
    labels.gt_masks[0] = False
    detector = liven(build_detector(tiny_config(f"{CASCADE} MODEL.MASK_ON True")))
    losses(detector, labels)["loss_mask_stage1"].backward()
    assert (detector.mask_heads[0].predictor.bias.grad != 0).tolist() == [False, True, False]


def test_a_mask_target_is_the_bitmap_under_the_box_also_when_mirrored():
    labels = with_masks(instances([[10, 10, 50, 50]], [0]))
    labels.gt_masks[0] = torch.arange(labels.gt_masks.shape[1]) < labels.gt_masks.shape[1] // 2  # the left half
    asked = torch.zeros(1, dtype=torch.int64), torch.tensor([[0.0, 30, 40, 70]]), 4
    assert mask_targets(labels, *asked)[0].tolist() == [[0, 1, 1, 0]] * 2 + [[0] * 4] * 2
    labels.gt_frames[..., 0] = 60 - labels.gt_frames[..., 0]
    assert mask_targets(labels, *asked)[0].tolist() == [[0, 0, 0, 1]] * 2 + [[0] * 4] * 2


def test_an_objects_best_anchor_must_reach_the_floor():
    matcher, anchor = Matcher([0.3, 0.7], [0, -1, 1], allow_low_quality_matches=True), torch.tensor([[0.0, 0, 10, 10]])
    targets = Targets([instances([[0, 0, 10, side]], [0]) for side in (2, 4)]).padded
    assert match(matcher, targets, anchor, 0.3)[1].tolist() == [[0], [1]]


def test_htcs_weights_start_another_cascade_but_do_not_pass_for_one():
    plain, htc = (tiny_config(DETECTORS[name]) for name in ("cascade_mask", "htc"))
    weights = {
        name: Weights(name, [build_detector(cfg).state_dict()]) for name, cfg in (("plain", plain), ("htc", htc))
    }
    with pytest.raises(UserError, match=r"not in the model: mask_heads\.1\.link"):
        load_teachers(plain, weights["htc"])
    for cfg, source in ((plain, "htc"), (htc, "plain")):
        initialize(cfg, [detector := build_detector(cfg, seed=5)], weights[source], list("abc"))
        assert torch.equal(
            detector.mask_heads[2].enlarge.weight, weights[source].networks[0]["mask_heads.2.enlarge.weight"]
        )
