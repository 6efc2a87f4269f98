import math

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from helpers import instances, liven, tiny_config
from PIL import Image

from cst_d2.evaluation.diagnostics import Audit, audit, coupling
from cst_d2.structures.dataset import Annotation, Sample


@pytest.fixture
def image(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(128, 192, 3), dtype=np.uint8)).save(tmp_path / "a.png")
    return str(tmp_path / "a.png")


def labelling(model, boxes, classes, **fields):
    labels = instances(boxes, classes, **fields)
    labels.gt_ignore = labels.scores < 0.5
    model.label = lambda images: [[labels]] * len(model.teachers)


def test_the_audit_counts_sure_boxes_of_the_right_class_in_the_images_own_pixels(image):
    cfg = tiny_config()
    model = build_model(cfg)
    boxes = [[0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50], [60, 0, 70, 10]]  # the network sees half the size
    labelling(model, boxes, [0, 1, 2, 0], scores=[0.9, 0.9, 0.2, 0.8], gt_weights=[0.9, 0.3, 1, 0.5])
    truth = [Annotation((0, 0, 20, 20), 0), Annotation((40, 40, 60, 60), 2), Annotation((80, 80, 100, 100), 2)]
    crowd = Annotation((110, 0, 150, 30), 0, crowd=True)
    found = audit(cfg, model, [Sample(image, 192, 128, (*truth, crowd)), Sample("gone.png", 9, 9, tuple(truth))])
    assert found.figures() == pytest.approx({"pseudo/precision": 1 / 2, "pseudo/recall": 1 / 3})
    assert found.by_consistency() == [pytest.approx((0.6, 0.5, 2))]


def test_groups_by_consistency_have_equal_sizes_and_rise():
    consistency = np.random.default_rng(0).permutation(20) / 20
    groups = Audit(consistency > 0.37, consistency, 5).by_consistency()
    assert groups == [pytest.approx((0.225, 0.2, 10)), pytest.approx((0.725, 1, 10))]
    nothing = Audit(np.zeros(0, bool), np.zeros(0), 5)
    assert (nothing.by_consistency(), nothing.figures()) == ([], {"pseudo/recall": 0})


def test_coupling_worked_by_hand(image):
    cfg = tiny_config()
    model = build_model(cfg)
    labelling(model, [[0, 0, 30, 30], [20, 20, 60, 50]], [0, 1], scores=[0.9, 0.9])
    teacher, student = liven(model.teachers[0]), model.students[0]
    with torch.no_grad():
        for layer in (teacher.roi_heads.box_head.fc2, teacher.roi_heads.box_predictor.cls_score):
            layer.weight.zero_(), layer.bias.zero_()
        student.load_state_dict(teacher.state_dict())
        student.roi_heads.box_head.fc2.bias[:2] = torch.tensor([3.0, 4.0])
        student.roi_heads.box_predictor.cls_score.bias[0] = math.log(3)  # from ¼ each to ½, ⅙, ⅙, ⅙
    figures = coupling(cfg, model, [Sample(image, 192, 128)])
    assert figures["feature_distance/T1-S1"] == pytest.approx(5)
    assert figures["weight_distance/T1-S1"] == pytest.approx(math.hypot(5, math.log(3)))
    assert figures["kl/T1-S1"] == pytest.approx(math.log(1 / 2) / 4 + 3 * math.log(6 / 4) / 4)
    assert figures["weight_distance/T2-S2"] == figures["kl/T2-S2"] == 0 < figures["weight_distance/T2-S1"]
