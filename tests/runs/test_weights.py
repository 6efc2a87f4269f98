import logging
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import ROOT, same_tensors, stock_model, tiny_config

from cst_d2.config.files import load_config
from cst_d2.modeling.build import build_detector
from cst_d2.runs.weight_files import read_weights
from cst_d2.runs.weights import initialize, load_teachers
from cst_d2.utils.errors import UserError

CLASSES = ["a", "b", "c"]
BIAS = "roi_heads.box_predictor.cls_score.bias"


def saved(tmp_path, content, name="weights.pth"):
    path = tmp_path / name
    if name.endswith(".pkl"):
        path.write_bytes(pickle.dumps(content, protocol=2))
    else:
        torch.save(content, path, _use_new_zipfile_serialization=name != "old.pth")
    return str(path)


def trained(settings=""):
    state = stock_model(tiny_config(settings)).state_dict()
    state[BIAS].normal_()
    return state


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize("kind", ["stock", "bare", "model_zoo", "parallel", "unbiased_teacher"])
def test_the_teacher_is_read_from_any_checkpoint(kind, tmp_path):
    state = trained()
    content = {
        "stock": {"model": state, "iteration": 5, "trainer": {"hooks": {"best": np.float64(1)}}},
        "bare": state,
        "model_zoo": {"model": {key: value.numpy() for key, value in state.items()}, "__author__": "Model Zoo"},
        "parallel": {"model": prefixed("module.", state)},
        "unbiased_teacher": {"model": prefixed("modelStudent.module.", trained()) | prefixed("modelTeacher.", state)},
    }[kind]
    file = saved(tmp_path, content, "weights.pkl" if kind == "model_zoo" else "weights.pth")
    (teacher,) = load_teachers(tiny_config(), read_weights(file))
    assert same_tensors(teacher.state_dict(), state)


def test_unbiased_teachers_untrained_burn_in_teacher_is_not_scored(tmp_path):
    student = trained()
    content = prefixed("modelStudent.", student) | prefixed("modelTeacher.", stock_model(tiny_config()).state_dict())
    assert same_tensors(read_weights(saved(tmp_path, {"model": content})).networks[0], student)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: prefixed("ema.", state), r"not in the model: ema\.backbone"),
        (lambda state: {k: v for k, v in state.items() if k != BIAS}, f"missing from the file: {BIAS}"),
        (lambda state: state | {BIAS: torch.zeros(81)}, rf"{BIAS} \(81,\) instead of \(4,\)"),
        (lambda state: {k: v for k, v in state.items() if "bottom_up" in k}, "a backbone alone"),
    ],
)
def test_a_mismatch_is_an_error_that_names_the_keys(change, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_teachers(tiny_config(), read_weights(saved(tmp_path, {"model": change(trained())})))


@pytest.mark.parametrize("name", ["weights.pth", "weights.pkl", "old.pth"])
def test_a_file_never_runs_code(name, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match=rf"{name} is refused.*mkdir"):
        read_weights(saved(tmp_path, {"model": MakesAFolder()}, name))
    assert not (tmp_path / "ran").exists()


def test_pytorchs_old_format_is_read_whole_or_not_at_all(tmp_path):
    table = torch.arange(24.0).view(4, 6)
    state = {"table": table, "view": table.T[1:, 2:], "half": table.half(), "count": torch.tensor(7)}
    state |= {"empty": torch.zeros(0, 4), "parameter": torch.nn.Parameter(table + 1)}
    file = Path(saved(tmp_path, {"model": state, "iteration": 5}, "old.pth"))
    assert same_tensors(read_weights(str(file)).networks[0], state)
    whole = file.read_bytes()
    for length in range(0, len(whole), 7):
        file.write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"old\.pth is (damaged|refused)"):
            read_weights(str(file))


def test_a_damaged_or_missing_file_is_named(tmp_path):
    file = tmp_path / "weights.pth"
    with pytest.raises(UserError, match=r"weights\.pth does not exist"):
        read_weights(str(file))
    saved(tmp_path, {"model": trained()})
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"weights\.pth is damaged"):
        read_weights(str(file))


def test_a_detector_for_other_classes_is_a_start_and_its_new_layers_are_listed(tmp_path, caplog):
    state, student = trained("MODEL.ROI_HEADS.NUM_CLASSES 7"), build_detector(tiny_config())
    with caplog.at_level(logging.INFO):
        initialize(tiny_config(), [student], read_weights(saved(tmp_path, {"model": state})), CLASSES)
    assert all(torch.equal(v, state[k]) for k, v in student.state_dict().items() if "box_predictor" not in k)
    assert BIAS in caplog.text


def test_msras_caffe2_backbone_fills_every_stage_of_both_students(tmp_path):
    backbone = stock_model(tiny_config()).backbone.bottom_up.state_dict()
    blobs = {"fc1000_w": np.zeros((2, 2), np.float32), "conv1_b": np.zeros(8, np.float32)}
    for key, value in backbone.items():
        if "running" not in key:
            value.normal_()
            name = re.sub(r"(res\d)\.(\d+)\.", r"\1_\2_", key.replace("stem.conv1.norm", "res_conv1.norm"))
            for ours, theirs in {"_conv1": "_branch2a", "_conv2": "_branch2b", "_conv3": "_branch2c"}.items():
                name = name if name.startswith("res_conv1") else name.replace(ours, theirs)
            for ours, theirs in {"shortcut": "branch1", ".norm.weight": "_bn_s", ".norm.bias": "_bn_b"}.items():
                name = name.replace(ours, theirs)
            blobs[name.replace(".weight", "_w").removeprefix("stem.")] = value.numpy()
    assert {"conv1_w", "res_conv1_bn_s", "res3_0_branch1_w", "res5_2_branch2c_bn_b"} < blobs.keys()
    students = [build_detector(tiny_config(), seed) for seed in range(2)]
    initialize(tiny_config(), students, read_weights(saved(tmp_path, blobs, "R-50.pkl")), CLASSES)
    assert all(same_tensors(student.backbone.bottom_up.state_dict(), backbone) for student in students)


@pytest.mark.parametrize("depth", [18, 50])
def test_timms_weights_give_timms_features(depth, monkeypatch):
    reference = timm.create_model(f"resnet{depth}", zero_init_last=False).eval()
    monkeypatch.setattr(timm, "create_model", lambda *args, **options: reference)
    sizes = ["MODEL.RESNETS.DEPTH", depth, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64 if depth == 18 else 256]
    cfg = load_config(ROOT / "configs/quick/base.yaml", [*sizes, "MODEL.RESNETS.STRIDE_IN_1X1", False])
    student, image = build_detector(cfg), torch.randn(1, 3, 64, 64)
    initialize(cfg, [student], read_weights(f"timm://resnet{depth}"), CLASSES)
    with torch.no_grad():
        ours, expected = student.backbone.bottom_up(image)["res5"], reference.forward_features(image)
    assert (ours - expected).norm() < 1e-4 * expected.norm()
    with pytest.raises(UserError, match=r"INPUT\.FORMAT RGB"):
        initialize(tiny_config(), [student], read_weights(f"timm://resnet{depth}"), CLASSES)
    cfg.MODEL.PIXEL_STD = [1.0, 1.0, 1.0]
    with pytest.raises(UserError, match=r"PIXEL_STD \[58"):
        initialize(cfg, [student], read_weights(f"timm://resnet{depth}"), CLASSES)
