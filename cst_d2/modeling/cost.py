"""Counts a detector's parameters and FLOPs as the egg paper's Table I does."""

import math
from typing import Any

import torch
from fvcore.nn import FlopCountAnalysis
from torch import Tensor, nn

from cst_d2.modeling.detector import Detector
from cst_d2.structures.features import Features

# The table is for a 1280×800 image, 1,000 boxes at each stage and 100 masks. A 25th of each is counted, to be quick.
_SCALE = 25
_HEIGHT, _WIDTH = 160, 256
_BOXES, _MASKS = 40, 4


def trainable_parameters(detector: Detector) -> int:
    """Returns the number of weights that training changes."""
    return sum(parameter.numel() for parameter in detector.parameters() if parameter.requires_grad)


@torch.no_grad()
def gflops(detector: Detector) -> float:
    """Returns the billions of multiply-accumulates for one image, for a detector built with `fast=False`.

    Like the paper's counter, it leaves out deformable kernels and the two reductions in TOOD's head.
    """
    analysis = FlopCountAnalysis(_EveryLayer(detector).eval(), torch.zeros(1, 3, _HEIGHT, _WIDTH))
    analysis.set_op_handle("aten::matmul", _matmul_flops)
    analysis.unsupported_ops_warnings(False)
    analysis.uncalled_modules_warnings(False)
    left_out = sum(flops for name, flops in analysis.by_module().items() if name.endswith("_task.reduction"))
    return _SCALE * (analysis.total() - left_out) / 1e9


class _EveryLayer(nn.Module):
    """Runs every layer of a detector once, on shapes that do not depend on what the image shows."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor) -> list[Tensor]:
        features = Features(self.detector.backbone(image), [(_HEIGHT, _WIDTH)])
        return self.detector.run_heads(features, _BOXES, _MASKS)


def _matmul_flops(inputs: list[Any], _outputs: list[Any]) -> int:
    """Counts a matrix product as fvcore does. Its own handler fails if the second factor is a vector."""
    first_shape, second_shape = (value.type().sizes() for value in inputs)
    columns = second_shape[-1] if len(second_shape) > 1 else 1
    return math.prod(first_shape) * columns
