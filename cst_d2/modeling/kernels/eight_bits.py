"""Runs a frozen transformer's linear layers in eight-bit integers on an x86 CPU, at about twice the speed of fp32."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_INPUT_LEVELS = 127  # on each side of zero
_INPUT_ZERO = 128  # oneDNN's quick kernels take unsigned inputs
# Without VNNI, the processor adds two products in 16 bits, which saturate if the weights use more than seven.
_WEIGHT_LEVELS = 63
_FIRST_BLOCK_LAYERS = 4  # two in a transformer block's attention, and two in its MLP
_LEAST_SCALE = 1e-12  # for a row of zeros


@dataclass(frozen=True)
class _IntegerWeight:
    """A linear layer's (outputs, inputs) weight in oneDNN's layout, with a scale and a zero point for each output."""

    packed: Tensor
    scales: Tensor
    zero_points: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> _IntegerWeight:
        scales = _row_scales(weight, _WEIGHT_LEVELS)
        integers = (weight / scales).round().to(torch.int8).contiguous()
        packed = torch.ops.onednn.qlinear_prepack(integers, None)
        return cls(packed, scales.flatten(), torch.zeros(len(weight), dtype=torch.int64))


class EightBitLinears(TorchFunctionMode):
    """A block in which linear layers multiply integers. They take and give float32, and give no gradients.

    Each token has a scale of its own. So a few outlying tokens, which DINOv2 has, cost the others no precision, and an
    image's result does not depend on its batch. Each weight is converted when it is first met, and must not change
    afterwards.

    The transformer's first block stays in fp32. Rounding its inputs turns DINOv2's last tokens of a black and white
    image by a cosine of 0.86, where all the other blocks together give 0.99.
    """

    def __init__(self) -> None:
        super().__init__()
        self._weights = WeakIdKeyDictionary()  # each weight's `_IntegerWeight`, or None if it stays in fp32
        self._thread = threading.local()  # counts the layers that each thread has run since it entered

    def __enter__(self) -> Self:
        self._thread.layers_run = 0
        return super().__enter__()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs:
            return self._linear(*args)
        return function(*args, **(kwargs or {}))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self._thread.layers_run += 1
        if weight not in self._weights:
            is_in_first_block = self._thread.layers_run <= _FIRST_BLOCK_LAYERS
            self._weights[weight] = None if is_in_first_block else _IntegerWeight.of(weight.detach())
        integer_weight = self._weights[weight]
        if integer_weight is None:
            return F.linear(x, weight, bias)

        token_scales = _row_scales(x, _INPUT_LEVELS)
        integers = (x * token_scales.reciprocal()).add_(_INPUT_ZERO + 0.5).to(torch.uint8)  # the cast rounds down
        product = torch.ops.onednn.qlinear_pointwise(
            *(integers, 1.0, _INPUT_ZERO),
            *(integer_weight.packed, integer_weight.scales, integer_weight.zero_points),
            *(None, 1.0, 0, torch.float32),  # no bias, and an output that is not quantised
            *("none", [], ""),  # no activation
        )
        product.mul_(token_scales)
        return product if bias is None else product.add_(bias)


def _row_scales(values: Tensor, levels: int) -> Tensor:
    """Returns (..., 1), the step for each row of (..., C) `values` at which its largest magnitude is `levels` steps."""
    largest = torch.maximum(values.amax(dim=-1, keepdim=True), -values.amin(dim=-1, keepdim=True))
    return (largest / levels).clamp(min=_LEAST_SCALE)
