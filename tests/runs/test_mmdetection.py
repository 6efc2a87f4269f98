"""The egg paper's five detectors start from mmdetection's checkpoints, and detect what mmdetection does.

mmdetection.json was recorded with mmdetection 3.3.0 on a CPU, with torchvision's NMS, ROIAlign and deformable
convolution. Each detector is mmdetection's COCO config, narrowed as `small_config` narrows ours, and without HTC's
semantic branch. The file has its keys and their shapes, and its detections in `image()` with `seeded` weights, as rows
of x1, y1, x2, y2, score and class. `mask_diagonal` is from the first detection's mask, as the mean of the three stages.
"""

import json
import logging
import math
import os
import sys
import types
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, same_tensors

from cst_d2.config.files import load_config
from cst_d2.modeling.build import build_detector
from cst_d2.runs.weight_files import read_weights
from cst_d2.runs.weights import initialize, load_teachers
from cst_d2.utils.errors import UserError

RECORDED = json.loads(Path(__file__).with_name("mmdetection.json").read_text())
CLASSES = ["person", "bicycle", "car"]
SMALL = """
    MODEL.DEVICE cpu  MODEL.ROI_HEADS.NUM_CLASSES 3  TEST.DETECTIONS_PER_IMAGE 20  MODEL.RPN.POST_NMS_TOPK_TEST 100
    MODEL.RESNETS.DEPTH 50  MODEL.RESNETS.STEM_OUT_CHANNELS 8  MODEL.RESNETS.RES2_OUT_CHANNELS 16
    MODEL.FPN.OUT_CHANNELS 16  MODEL.ROI_BOX_HEAD.FC_DIM 32  MODEL.ROI_MASK_HEAD.CONV_DIM 16
"""
BODIES = {
    "r101": "MODEL.RESNETS.WIDTH_PER_GROUP 4",
    "x101": "MODEL.RESNETS.WIDTH_PER_GROUP 2 MODEL.RESNETS.NUM_GROUPS 2",
    "hrnet": "MODEL.BACKBONE.BODY hrnet_w18_small",
}


def small_config(name, settings=""):
    body = BODIES[name.rpartition("_")[2]]
    return load_config(ROOT / "configs" / "eggs" / f"{name}.yaml", f"{SMALL} {body} {settings}".split())


def seeded(key, shape):
    """A tensor that follows from its key, at a scale that keeps the activations near 1."""
    noise = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        values = noise * math.sqrt(3 / math.prod(shape[1:])) * (0.3 if key.endswith("_reg.weight") else 1)
    elif key.endswith(("bias", "running_mean")):
        values = 0.1 * noise
    else:
        values = (0.3 if key.endswith(("bn3.weight", "bn2.weight")) else 1) + 0.1 * noise
    return torch.tensor(values, dtype=torch.float32)


def image():
    """An RGB image that is padded to 160 by 224, so that its coarse maps have odd sizes."""
    channel, y, x = np.indices((3, 150, 200))
    return torch.tensor((x + (channel + 1) * y + x * y // 32 + 80 * channel) % 256, dtype=torch.uint8)


def mmdetection_state(name):
    shapes = dict(RECORDED[name]["shapes"])
    for layer, channels in RECORDED[name]["batch_norms"].items():
        shapes |= {f"{layer}.{part}": [channels] for part in ("weight", "bias", "running_mean", "running_var")}
        shapes[f"{layer}.num_batches_tracked"] = []
    return {key: seeded(key, shape) for key, shape in shapes.items()}


def saved(tmp_path, state, meta=None, **content):
    meta = meta or {"dataset_meta": {"classes": tuple(CLASSES)}}
    torch.save({"meta": meta, "state_dict": state, **content}, tmp_path / "epoch_20.pth")
    return str(tmp_path / "epoch_20.pth")


@pytest.mark.parametrize("name", RECORDED)
def test_a_checkpoint_loads_whole_and_gives_mmdetections_boxes(name, tmp_path):
    weights = read_weights(saved(tmp_path, mmdetection_state(name)))
    assert (weights.mmdetection_model, weights.classes) == (name, CLASSES)
    (detector,) = load_teachers(small_config(name), weights)
    assert detector.state_dict().keys() == weights.networks[0].keys()

    features = detector.features(detector.stem([image()]))
    (detections,) = detector.detect(features)
    expected = np.array(RECORDED[name]["detections"])
    # mmdetection's TOOD does not clip its boxes, and so it also has one that lies wholly outside the image.
    expected[:, :4] = expected[:, :4].clip(0, [200, 150, 200, 150])
    expected = expected[expected[:, 0] < 200]
    detections = detections[: len(expected)]
    assert len(expected) == (19 if name == "tood_r101" else 20)
    np.testing.assert_allclose(detections.pred_boxes.tensor, expected[:, :4], atol=0.005)
    np.testing.assert_allclose(detections.scores, expected[:, 4], atol=1e-5)
    assert detections.pred_classes.tolist() == expected[:, 5].tolist()
    if detector.has_masks:
        first_mask = detector.segment(features, [detections])[0]
        np.testing.assert_allclose(first_mask.diagonal(), RECORDED[name]["mask_diagonal"], atol=5e-5)


@pytest.mark.parametrize("name", ["gfl_r101", "tood_r101", "htc_x101"])
def test_on_other_classes_only_the_class_layers_start_anew(name, tmp_path):
    weights = read_weights(saved(tmp_path, mmdetection_state(name)))
    cfg = small_config(name, "MODEL.ROI_HEADS.NUM_CLASSES 2")
    student = build_detector(cfg)
    fresh = {key: value.clone() for key, value in student.state_dict().items() if key.startswith(student.class_layers)}
    initialize(cfg, [student], weights, ["Ascaris", "Taenia"])
    assert same_tensors(student.state_dict(), weights.networks[0] | fresh)


def test_a_file_of_mmdetection_2_gives_its_classes_and_a_shared_class_keeps_its_row(tmp_path):
    state = mmdetection_state("gfl_r101")
    content = {"meta": {"CLASSES": tuple(CLASSES)}, "state_dict": state}
    torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    cfg = small_config("gfl_r101", "MODEL.ROI_HEADS.NUM_CLASSES 2")
    student = build_detector(cfg)
    initialize(cfg, [student], read_weights(str(tmp_path / "old.pth")), ["car", "egg"])
    assert torch.equal(student.class_logits.weight[0], state["bbox_head.gfl_cls.weight"][2])


def test_an_htc_with_a_semantic_branch_starts_a_run_but_is_not_scored(tmp_path, caplog):
    semantic = {"roi_head.semantic_head.conv_logits.weight": torch.zeros(183, 16, 1, 1)}
    weights = read_weights(saved(tmp_path, mmdetection_state("htc_x101") | semantic))
    cfg = small_config("htc_x101")
    student = build_detector(cfg)
    with caplog.at_level(logging.INFO):
        initialize(cfg, [student], weights, CLASSES)
    assert "semantic branch is left out" in caplog.text
    assert all(torch.equal(value, weights.networks[0][key]) for key, value in student.state_dict().items())
    with pytest.raises(UserError, match=r"epoch_20\.pth holds an HTC with a semantic branch"):
        load_teachers(cfg, weights)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("INPUT.FORMAT BGR", "needs INPUT.FORMAT RGB"),
        ("MODEL.PIXEL_STD [1.0,1.0,1.0]", r"PIXEL_STD \[58"),
        ("MODEL.RESNETS.STRIDE_IN_1X1 True", "STRIDE_IN_1X1 False"),
        ("MODEL.RESNETS.DEFORM_ON_PER_STAGE [False,False,False,False]", "not in the model: .*conv2_offset"),
    ],
)
def test_a_config_that_would_compute_something_else_is_refused(settings, message, tmp_path):
    weights = read_weights(saved(tmp_path, mmdetection_state("gfl_r101")))
    cfg = small_config("gfl_r101", settings)
    with pytest.raises(UserError, match=message):
        load_teachers(cfg, weights)
    with pytest.raises(UserError, match=message):
        initialize(cfg, [build_detector(cfg)], weights, CLASSES)


def test_a_caffe_style_resnet_is_refused(tmp_path):
    file = saved(tmp_path, mmdetection_state("gfl_r101"), {"cfg": "model = dict(backbone=dict(style='caffe'))"})
    with pytest.raises(UserError, match="Caffe-style"):
        read_weights(file)


def test_another_kind_of_detector_is_refused_by_name(tmp_path):
    faster_rcnn = dict.fromkeys(["neck.fpn_convs.0.conv.weight", "roi_head.bbox_head.fc_cls.weight"], torch.ones(1))
    with pytest.raises(UserError, match="none of mmdetection's detectors that are read: GFL"):
        read_weights(saved(tmp_path, faster_rcnn))


class HistoryBuffer:
    """Is pickled as mmengine's class is: with arrays, and with one of its own methods."""

    __module__ = "mmengine.logging.history_buffer"

    def __init__(self):
        self.log_history = np.array([0.5])
        self.statistics_methods = {"mean": HistoryBuffer.mean}

    def mean(self):
        return self.log_history.mean()

    mean.__module__ = __module__


def test_the_training_log_is_passed_over_without_mmengine_and_runs_no_code(tmp_path, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = mmdetection_state("gfl_r101")
    with monkeypatch.context() as patch:
        for module in ("mmengine", "mmengine.logging", HistoryBuffer.__module__):
            patch.setitem(sys.modules, module, types.ModuleType(module))
        sys.modules[HistoryBuffer.__module__].HistoryBuffer = HistoryBuffer
        file = saved(tmp_path, state, message_hub={"log_scalars": {"train/loss": HistoryBuffer()}})
    assert read_weights(file).classes == CLASSES

    with pytest.raises(UserError, match=r"is refused.*mkdir"):
        read_weights(saved(tmp_path, state, message_hub=MakesAFolder()))
    assert not (tmp_path / "ran").exists()
