import copy

import pytest
import torch
from detectron2.modeling import build_model
from helpers import liven, random_batch, same_tensors, tiny_config
from torch import nn
from training_steps import accumulate_gradients

from cst_d2.data.extras import ExtendedBatch
from cst_d2.data.transforms.geometry import Warp
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.semisup.dcr import js_consistency, l1_consistency
from cst_d2.semisup.ema import update_ema


def make(settings=""):
    """Four networks that all differ, but for their frozen stages."""
    model = build_model(tiny_config(settings)).train()
    assert isinstance(model, CycleSelfTraining)
    networks = [*model.students, *model.teachers]
    torch.manual_seed(0)
    with torch.no_grad():
        for network in networks:
            liven(network).roi_heads.box_predictor.cls_score.bias.normal_(0, 0.5)
            network.backbone.bottom_up.load_state_dict(networks[0].backbone.bottom_up.state_dict())
    model.stem.share()
    return model


def unlabeled_gradients(model, batch=None):
    """The gradients of each student from the unlabelled images alone."""
    model.zero_grad()
    terms = []

    def backward(loss):
        terms.append(loss)
        if len(terms) > len(model.students):
            loss.backward()

    torch.manual_seed(1)
    accumulate_gradients(model, batch or random_batch(), backward)
    return [
        {name: parameter.grad.clone() for name, parameter in student.named_parameters() if parameter.grad is not None}
        for student in model.students
    ]


@pytest.mark.parametrize(("cycle", "teacher", "student"), [(True, 0, 1), (True, 1, 0), (False, 0, 0), (False, 1, 1)])
def test_a_teachers_labels_reach_one_student_alone(cycle, teacher, student, first_candidates):
    model = make(f"SEMISUPNET.CYCLE {cycle} SEMISUPNET.DCR.ENABLED False")
    before = unlabeled_gradients(model)
    model.teachers[teacher].roi_heads.box_predictor.cls_score.bias[1] += 20  # it now calls everything class 1
    after = unlabeled_gradients(model)
    assert [not same_tensors(*pair) for pair in zip(before, after, strict=True)] == [student == 0, student == 1]


def test_unlabelled_images_train_classification_but_not_regression():
    for gradients in unlabeled_gradients(make()):
        moved = {name for name, gradient in gradients.items() if gradient.any()}
        assert not any("bbox_pred" in name or "anchor_deltas" in name for name in moved)
        assert "roi_heads.box_predictor.cls_score.weight" in moved
        assert "proposal_generator.rpn_head.objectness_logits.weight" in moved


def test_the_total_is_the_labelled_loss_plus_alpha_times_the_unlabelled():
    terms = []
    outcome = accumulate_gradients(make("SEMISUPNET.UNSUP_LOSS_WEIGHT 3"), random_batch(), terms.append)
    expected = sum(loss * (3 if "/unlabeled/" in name else 1) for name, loss in outcome.losses.items())
    assert len(terms) == 4
    torch.testing.assert_close(sum(terms), expected)


@pytest.mark.parametrize(
    ("partner", "measure"),
    [("other_teacher", "l1"), ("other_teacher", "js"), ("own_student", "l1"), ("other_student", "l1")],
)
def test_a_box_is_weighted_by_its_teacher_and_the_partner(partner, measure):
    model, batch = make(f"SEMISUPNET.DCR.PARTNER {partner} SEMISUPNET.DCR.MEASURE {measure}"), random_batch()
    (s1, s2), (t1, t2) = model.students, model.teachers
    partners = {"other_teacher": (t2, t1), "own_student": (s1, s2), "other_student": (s2, s1)}[partner]
    labels = accumulate_gradients(model, batch, lambda loss: None).pseudo_labels
    for (image,), pair in zip(labels, zip((t1, t2), partners, strict=True), strict=True):
        first, second = (net.classify(net.features(net.stem(batch.weak)), [image.gt_boxes]) for net in pair)
        expected = l1_consistency(first, second) if measure == "l1" else js_consistency(first, second, 2)
        assert len(image) > 0
        assert (expected < 0.999).all()
        torch.testing.assert_close(image.gt_weights, expected)


def test_identical_teachers_agree_exactly():
    model = make()
    model.teachers[1].load_state_dict(model.teachers[0].state_dict())
    (first,), _ = accumulate_gradients(model, random_batch(), lambda loss: None).pseudo_labels
    assert first.gt_weights.tolist() == [1.0] * 5


def test_pseudo_labels_are_the_detections_above_the_threshold():
    model, batch = make("TEST.DETECTIONS_PER_IMAGE 100"), random_batch()
    found = model([{"image": batch.weak[0]}])[0]["instances"]
    model.labeler = type(model.labeler)(threshold=float(found.scores[2:4].mean()), consistency=None)
    labels = accumulate_gradients(model, batch, lambda loss: None).pseudo_labels[0][0]
    torch.testing.assert_close(labels.gt_boxes.tensor, found.pred_boxes.tensor[:3])


def test_each_backbone_runs_once_a_view_and_the_frozen_stages_once_for_all():
    model, calls = make(), []
    for network in (*model.students, *model.teachers):
        resnet = network.backbone.bottom_up
        resnet.res2.register_forward_hook(lambda *_: calls.append("frozen"))
        resnet.res3.register_forward_hook(lambda *_: calls.append("rest"))
    accumulate_gradients(model, random_batch(), lambda loss: None)
    assert (calls.count("frozen"), calls.count("rest")) == (3, 6)


def test_sharing_changes_nothing_and_ends_when_a_frozen_stage_differs(monkeypatch):
    model = make()
    assert model.stem.is_shared()
    shared = unlabeled_gradients(model)
    with monkeypatch.context() as patch:
        patch.setattr(model.stem, "view", lambda images: lambda net: net.features(net.stem(images)))
        assert all(map(same_tensors, shared, unlabeled_gradients(model), strict=False))
    state, key = model.students[1].state_dict(), "backbone.bottom_up.res2.0.conv1.norm.bias"
    model.students[1].load_state_dict(state | {key: state[key] + 1})
    assert not model.stem.is_shared()
    first, second = unlabeled_gradients(model)
    assert same_tensors(first, shared[0])
    assert not same_tensors(second, shared[1])


@pytest.mark.parametrize("normalizer", ["pooled", "separate"])
def test_no_label_and_no_pseudo_label_give_finite_gradients(normalizer):
    model = make(f"SEMISUPNET.BBOX_THRESHOLD 1 SEMISUPNET.NORMALIZER {normalizer}")
    outcome = accumulate_gradients(model, random_batch(boxes=[]), torch.Tensor.backward)
    assert [len(image) for labels in outcome.pseudo_labels for image in labels] == [0, 0]
    assert all(loss.isfinite() for loss in outcome.losses.values())
    assert all(p.grad.isfinite().all() for p in model.students.parameters() if p.requires_grad)


def test_each_teacher_averages_its_own_student():
    model = make("SEMISUPNET.EMA_KEEP_RATE 0.9")
    before = copy.deepcopy(model.teachers)
    model.update_teachers(steps_done=3)
    for teacher, old, student in zip(model.teachers, before, model.students, strict=True):
        expected = {key: 0.9 * value + 0.1 * student.state_dict()[key] for key, value in old.state_dict().items()}
        torch.testing.assert_close(dict(teacher.state_dict()), expected)


def test_teachers_are_copies_up_to_the_end_of_burn_in_and_then_follow_their_period():
    model = make("SEMISUPNET.TEACHER_UPDATE_ITER 2")
    changed, copied = [], []
    for step in range(1, 7):
        with torch.no_grad():
            model.students[0].roi_heads.box_predictor.cls_score.bias += 1
        before = copy.deepcopy(model.teachers.state_dict())
        model.update_teachers(step)
        changed.append(not same_tensors(before, model.teachers.state_dict()))
        copied.append(same_tensors(model.students.state_dict(), model.teachers.state_dict()))
    assert changed == [True, True, False, True, False, True]
    assert copied == [True, True, False, False, False, False]


def test_teachers_stay_in_eval_mode_and_in_fp32():
    model = make()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        outcome = accumulate_gradients(model, random_batch(), torch.Tensor.backward)
        model.update_teachers(3)
    assert all(loss.isfinite() for loss in outcome.losses.values())
    assert not any(module.training for module in model.teachers.modules())
    assert {(p.dtype, p.grad) for p in model.teachers.parameters()} == {(torch.float32, None)}
    assert all(p.grad is not None for p in model.students.parameters() if p.requires_grad)


def test_the_average_takes_buffers_along_and_keeps_integers():
    teacher, student = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    student.running_mean.fill_(10)
    student.num_batches_tracked.fill_(7)
    update_ema(teacher, student, 0.75)
    assert (teacher.running_mean.item(), teacher.num_batches_tracked.item()) == (2.5, 7)
    assert teacher.num_batches_tracked.dtype == torch.int64


def test_the_students_start_differently():
    first, second = (student.state_dict() for student in build_model(tiny_config()).students)
    assert all(
        not torch.equal(first[key], second[key]) for key in first if key.endswith("weight") and "norm" not in key
    )


def test_pseudo_labels_follow_the_students_warp_and_can_be_regressed(monkeypatch):
    model, batch, seen = make("SEMISUPNET.REGRESS_PSEUDO_BOXES True"), random_batch(), []
    batch = ExtendedBatch(**vars(batch))
    batch.warps = [Warp((64, 96), (64, 96), (0, 0), (64, 96), flips=(0,))]
    losses = model.students[1].losses
    monkeypatch.setattr(model.students[1], "losses", lambda *given: seen.append(given[1]) or losses(*given))
    outcome = accumulate_gradients(model, batch, lambda loss: None)
    x1, y1, x2, y2 = outcome.pseudo_labels[0][0].gt_boxes.tensor.T
    torch.testing.assert_close(seen[1].instances[0].gt_boxes.tensor, torch.stack([96 - x2, y1, 96 - x1, y2], dim=1))
    assert outcome.losses["student2/unlabeled/loss_rpn_loc"] > 0


@pytest.mark.parametrize(("step", "decay"), [(5, 0), (40, 0.75), (900, 0.9)])
def test_an_average_in_burn_in_starts_short(step, decay):
    model = make(
        "SEMISUPNET.AVERAGE_IN_BURN_IN True SEMISUPNET.EMA_KEEP_RATE 0.9 SEMISUPNET.BURN_UP_STEP 99 SOLVER.MAX_ITER 999"
    )
    teacher, student = (pair[0].roi_heads.box_predictor.cls_score.bias for pair in (model.teachers, model.students))
    expected = decay * teacher + (1 - decay) * student
    model.update_teachers(step)
    torch.testing.assert_close(teacher, expected)
