"""A detector's parameters and FLOPs, counted as in the egg paper's Table I."""

import math
from typing import Any

import torch
from fvcore.nn import FlopCountAnalysis
from torch import Tensor, nn

from cst_d2.modeling.detector import Detector, Features

# The work is counted on a 25th of a 1280×800 image, of 1,000 boxes for each stage and of 100 masks.
_PARTS, _HEIGHT, _WIDTH, _BOXES, _MASKS = 25, 160, 256, 40, 4


def trainable_parameters(detector: Detector) -> int:
    return sum(parameter.numel() for parameter in detector.parameters() if parameter.requires_grad)


class _Workload(nn.Module):
    """Every layer once, on shapes that do not depend on the image's content."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.detector.run_heads(Features(self.detector.backbone(image), [(_HEIGHT, _WIDTH)]), _BOXES, _MASKS)


def _matmul_flops(inputs: list[Any], _outputs: list[Any]) -> int:
    """As fvcore's own count, which fails if the second factor is a vector."""
    first, second = (each.type().sizes() for each in inputs)
    return math.prod(first) * (second[-1] if len(second) > 1 else 1)


@torch.no_grad()
def gflops(detector: Detector) -> float:
    """Billions of multiply-accumulates. The paper's counter saw no deformable kernel, nor TOOD's two reductions."""
    count = FlopCountAnalysis(_Workload(detector).eval(), torch.zeros(1, 3, _HEIGHT, _WIDTH))
    count.set_op_handle("aten::matmul", _matmul_flops)
    by_module = count.unsupported_ops_warnings(False).uncalled_modules_warnings(False).by_module()
    unseen = sum(flops for name, flops in by_module.items() if name.endswith("_task.reduction"))
    return _PARTS * (count.total() - unseen) / 1e9
