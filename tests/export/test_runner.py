"""An ONNX file's own runner against `predict`, on images that need tiles."""

import importlib.util
import json
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import DETECTORS, random_image, run_python
from PIL import Image
from untrained_runs import CLASSES, PIXELS, write_run

import cst_d2
from cst_d2.export.runner import OnnxDetector
from cst_d2.utils.errors import UserError

needs_runtime = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="ONNX Runtime is absent")
TILED = "INPUT.MAX_SIZE_TEST 96 INPUT.TILES.LEARNED 48 INPUT.TILES.OBJECT_SIZES (0.2,0.4)"
STRIP = random_image(30, 200).permute(1, 2, 0).contiguous().numpy()
WITHOUT_PYTORCH = """
import json, sys
sys.modules["torch"] = sys.modules["detectron2"] = None  # importing them fails
from cst_d2.export.runner import OnnxDetector

print(json.dumps(OnnxDetector(sys.argv[1])(sys.argv[2]).scores.tolist()))
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Two teachers with masks, whose fusion is exported. Confident scores make the probes choose a scale."""
    folder = write_run(tmp_path_factory.mktemp("runner") / "run", f"{DETECTORS['cascade_mask']} {TILED}")
    checkpoint = torch.load(folder / "model_final.pth")
    for name, tensor in checkpoint["model"].items():
        if name.endswith("cls_score.bias"):
            tensor[0] = 3
    torch.save(checkpoint, folder / "model_final.pth")
    (folder / "results.json").write_text('{"fused": {"default": true, "threshold": 0.1, "step": 1}}')
    return folder, *cst_d2.export_model(folder, out=folder.parent / "model.onnx")


@needs_runtime
@pytest.mark.parametrize("tile", [None, 40, 0])
def test_the_runner_gives_what_predict_gives_on_a_wide_strip(exported, tile):
    folder, file = exported
    runner, wanted = OnnxDetector(file, tile=tile), cst_d2.load(folder, tile=tile).detect(STRIP)
    detections = runner(STRIP)
    assert runner.classes == CLASSES
    assert len(wanted) > 5 if tile != 0 else 0 < len(wanted) <= 5  # five is the cap on each tile
    np.testing.assert_array_equal(detections.classes, wanted.classes)
    np.testing.assert_allclose(detections.scores, wanted.scores, atol=1e-4)
    np.testing.assert_allclose(detections.boxes, wanted.boxes, atol=0.01)
    np.testing.assert_allclose(detections.masks.astype(int), wanted.masks, atol=2)


@needs_runtime
def test_the_runner_needs_no_pytorch_and_prints_nothing(exported, tmp_path):
    folder, file = exported
    Image.fromarray(PIXELS).save(tmp_path / "image.png")
    result = run_python("-c", WITHOUT_PYTORCH, file, tmp_path / "image.png")
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout) == pytest.approx(cst_d2.load(folder).detect(PIXELS).scores.tolist(), abs=1e-4)


@needs_runtime
def test_the_runner_keeps_to_the_threshold_of_each_class_unless_it_is_given_one(exported, tmp_path):
    model = onnx.load(exported[1])
    (stored,) = (entry for entry in model.metadata_props if entry.key == "thresholds")
    stored.value = "[1, 0, 0]"
    onnx.save(model, tmp_path / "strict.onnx")
    runner = OnnxDetector(tmp_path / "strict.onnx")
    assert 0 not in runner(PIXELS).classes
    runner.threshold = 0.1
    assert 0 in runner(PIXELS).classes


@needs_runtime
def test_files_that_the_runner_cannot_use_are_refused(exported, tmp_path):
    (tmp_path / "text.onnx").write_text("no model")
    (tmp_path / "empty.onnx").touch()
    for name in ("text.onnx", "empty.onnx", "gone.onnx"):
        with pytest.raises(UserError, match=f"{name} cannot be read"):
            OnnxDetector(tmp_path / name)
    model = onnx.load(exported[1])
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "bare.onnx")
    with pytest.raises(UserError, match="Write it again"):
        OnnxDetector(tmp_path / "bare.onnx")


def test_without_onnx_runtime_the_runner_says_what_it_needs(exported, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match="needs ONNX Runtime"):
        OnnxDetector(exported[1])
