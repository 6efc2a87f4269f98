"""Run folders with two untrained teachers, for the tests of predicting and exporting."""

import json

import pytest
import torch
from helpers import DETECTORS, liven, random_image, tiny_config

from cst_d2.config.files import dump_config
from cst_d2.modeling.build import build_detector

CLASSES = ["cat", "猫", "<a, b>"]
PIXELS = random_image(64, 64).permute(1, 2, 0).contiguous().numpy()
# With these, a teacher is confident of more boxes in PIXELS than its caps on detections and on candidates let through.
_CAPS = "TEST.DETECTIONS_PER_IMAGE 100 MODEL.RPN.PRE_NMS_TOPK_TEST 200 MODEL.RPN.POST_NMS_TOPK_TEST 100"
_CAPS += " MODEL.ROI_HEADS.NMS_THRESH_TEST 0.9 TEST.FUSION_IOU 0.95 TEST.CROWDED_SCORE 0.3"
CROWDED = {
    "faster_rcnn": f"{_CAPS} MODEL.ANCHOR_GENERATOR.SIZES [[8],[12],[16],[24],[32]] "
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.3",
    "gfl": f"{_CAPS} {DETECTORS['gfl']} MODEL.DENSE.IN_FEATURES ['p2'] MODEL.DENSE.TOPK_PER_LEVEL 90 "
    "MODEL.DENSE.NMS_THRESH 0.9 MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.001",
}


def write_run(folder, settings=""):
    cfg = tiny_config(f"MODEL.PIXEL_STD [57.,57.,57.] {settings}", "OUTPUT_DIR", folder)
    teachers = torch.nn.ModuleList(liven(build_detector(cfg, seed), seed) for seed in range(2))
    folder.mkdir()
    (folder / "config.yaml").write_text(dump_config(cfg))
    checkpoint = {"cst_d2_format": 1, "classes": CLASSES, "step": 1, "model": teachers.state_dict(prefix="teachers.")}
    torch.save(checkpoint, folder / "model_final.pth")
    return folder


def write_results(folder, default=None):
    figures = {"teacher1": (10, 0.6), "teacher2": (20, 0.5), "fused": (30, 0.4)}
    results = {name: {"AP": ap, "threshold": threshold, "step": 1} for name, (ap, threshold) in figures.items()}
    if default:
        results[default]["default"] = True
    (folder / "results.json").write_text(json.dumps(results))


def onnx_session(model):
    """Opens an ONNX file or its bytes on one thread. The test is skipped where ONNX Runtime has no build."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)
