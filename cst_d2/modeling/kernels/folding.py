"""Folds frozen batch norms into their convolutions, and casts the weights for autocast.

On a GPU, doing so layer by layer takes seven launches for each convolution. `folding` takes a dozen for them all.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d, cat
from torch import Tensor, nn

_Folded = dict[nn.Module, tuple[Tensor, Tensor]]  # the weight and bias that stand for a convolution and its norm
_FOLDED: ContextVar[_Folded | None] = ContextVar("folded", default=None)
_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


def has_frozen_norm(conv: Conv2d) -> bool:
    return isinstance(conv.norm, FrozenBatchNorm2d) and conv.bias is None


def scale_and_shift(norms: list[Any]) -> tuple[Tensor, Tensor]:
    """What `norms`, which have one `eps`, multiply each of their channels by, and then add to it."""
    weight, bias, mean, variance = (cat([getattr(norm, name) for norm in norms]) for name in _NORM_TENSORS)
    scale = weight * (variance + norms[0].eps).rsqrt()
    return scale, torch.addcmul(bias, mean, scale, value=-1)


def already_folded(conv: Conv2d) -> tuple[Tensor, Tensor] | None:
    """Its weight and bias, if the innermost `folding` has made them."""
    return None if torch.compiler.is_compiling() else (_FOLDED.get() or {}).get(conv)


def folding(layers: Iterable[nn.Module], device: torch.device) -> AbstractContextManager[None]:
    """A block in which to run `layers` once. A CPU folds each layer as it runs, while its weight is in the cache."""
    return nullcontext() if device.type == "cpu" or torch.compiler.is_compiling() else _folding(layers, device.type)


@contextmanager
def _folding(layers: Iterable[nn.Module], device: str) -> Iterator[None]:
    convs = [each for layer in layers for each in layer.modules() if isinstance(each, Conv2d)]
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    folded: _Folded = {}
    if normed := list(filter(has_frozen_norm, convs)):
        folded |= _fold([each for each in normed if each.norm.eps == normed[0].norm.eps], dtype)
    if dtype and (plain := [each for each in convs if each.norm is None and each.bias is not None]):
        folded |= _parted(plain, _joined_weights(plain).to(dtype), cat([each.bias for each in plain]).to(dtype))
    token = _FOLDED.set(folded)
    try:
        yield
    finally:
        _FOLDED.reset(token)


def _joined_weights(convs: list[Conv2d]) -> Tensor:
    """One vector of all the weights, each channels-last as it lies in memory."""
    return cat([conv.weight.permute(0, 2, 3, 1).flatten() for conv in convs])


def _parted(convs: list[Conv2d], weights: Tensor, biases: Tensor) -> _Folded:
    """Each convolution's views of the joined weights and biases."""
    parts = weights.split([conv.weight.numel() for conv in convs]), biases.split([conv.out_channels for conv in convs])
    return {
        conv: (weight.view(conv.out_channels, *conv.kernel_size, -1).permute(0, 3, 1, 2), bias)
        for conv, weight, bias in zip(convs, *parts, strict=True)
    }


def _fold(convs: list[Conv2d], dtype: torch.dtype | None) -> _Folded:
    """Cuts the joined weights into rows so short that each belongs to one output channel, and scales the rows."""
    scale, shift = scale_and_shift([conv.norm for conv in convs])
    channels = _channel_of_each_row(tuple(conv.weight.shape for conv in convs), scale.device)
    rows = _joined_weights(convs).view(len(channels), -1) * scale.index_select(0, channels)[:, None]
    return _parted(convs, rows.flatten().to(dtype), shift.to(dtype))


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # a later training may use the result
def _channel_of_each_row(shapes: tuple[torch.Size, ...], device: torch.device) -> Tensor:
    sizes = [shape[1:].numel() for shape in shapes for _ in range(shape[0])]
    rows = torch.tensor(sizes, dtype=torch.int32) // math.gcd(*sizes)
    return torch.repeat_interleave(rows).to(device, non_blocking=True)
