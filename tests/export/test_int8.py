"""Eight-bit ONNX files against the same graphs in float32."""

import logging
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import DETECTORS
from torch import nn
from untrained_runs import PIXELS, onnx_session, write_run

from cst_d2.export.onnx_int8 import to_int8
from cst_d2.export.onnx_tracing import trace
from cst_d2.export.run import export_run
from cst_d2.export.runner import OnnxDetector
from cst_d2.inference.run import TrainedRun
from cst_d2.utils.errors import UserError


class Layers(nn.Module):
    """A convolution, a layer on tokens, and a layer on rows that is used twice, as a head is for crowded images."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(64, 128, 3)
        self.on_tokens = nn.Linear(128, 256)
        self.on_rows = nn.Linear(256, 256)
        with torch.no_grad():
            self.convolution.weight[0] = 0
            self.convolution.weight[1] *= 0.001  # one scale for all channels would round this one away
            self.on_tokens.weight.abs_()  # with inputs of one sign, eight-bit sums would saturate without VNNI

    def forward(self, maps):
        convolved = self.convolution(maps)
        tokens = self.on_tokens(convolved.sigmoid().flatten(2).transpose(1, 2))
        return convolved - self.convolution.bias[:, None, None], tokens, self.on_rows(self.on_rows(tokens[0]))


def test_each_kind_of_layer_takes_a_quarter_of_the_bytes_and_gives_nearly_the_same(monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(logging.root, "handlers", [])
    torch.manual_seed(0)
    layers, maps = Layers(), torch.randn(1, 64, 8, 8)
    model = trace(layers, {"maps": maps}, ["convolved", "tokens", "rows"], {})
    float_bytes = model.ByteSize()
    small = to_int8(model)
    assert small.ByteSize() < 0.28 * float_bytes
    assert [node.op_type for node in small.graph.node].count("MatMulInteger") == 1
    assert not logging.root.handlers

    outputs = onnx_session(small.SerializeToString()).run(None, {"maps": maps.numpy()})
    wanted = [tensor.detach().numpy() for tensor in layers(maps)]
    for output, exact in [*zip(outputs, wanted, strict=True), (outputs[0][:, 1], wanted[0][:, 1])]:
        assert np.linalg.norm(output - exact) < 0.015 * np.linalg.norm(exact)


def test_the_default_detector_fused_and_for_batches_scores_nearly_as_in_float32(tmp_path):
    pytest.importorskip("onnxruntime")
    folder = write_run(tmp_path / "run", f"{DETECTORS['frozen_vit']} MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.001")
    run = TrainedRun(folder, "fused", threshold=0)
    (file,) = export_run(run, "onnx", tmp_path / "model.onnx", batch=True, int8=True)
    model = onnx.load(file)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    assert "MatMulInteger" in {node.op_type for node in model.graph.node}
    np.testing.assert_allclose(OnnxDetector(file)(PIXELS).scores[:5], run.detect(PIXELS).scores[:5], rtol=0.1)


def test_int8_is_refused_for_detectron2_and_without_onnx_runtime(tmp_path, monkeypatch):
    run = TrainedRun(write_run(tmp_path / "run"), threshold=0)
    with pytest.raises(UserError, match="--int8 is for --format onnx"):
        export_run(run, "detectron2", tmp_path / "out", int8=True)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match="--int8 needs ONNX Runtime"):
        export_run(run, "onnx", tmp_path / "out", int8=True)
