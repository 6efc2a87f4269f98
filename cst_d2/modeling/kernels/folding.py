"""Folds frozen batch norms into their convolutions, and casts the weights for autocast, for many layers at once.

On a GPU, doing so layer by layer takes seven kernel launches for each convolution. `folding` joins the weights of all
the layers into one vector, and needs a dozen launches in all.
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

from cst_d2.modeling.layers import ChannelNorm
from cst_d2.utils.devices import to_device

type _Folded = dict[nn.Module, tuple[Tensor, Tensor]]  # the weight and bias that stand for a convolution and its norm
_FOLDED: ContextVar[_Folded | None] = ContextVar("folded", default=None)


def folding(layers: Iterable[nn.Module], device: torch.device) -> AbstractContextManager[None]:
    """Returns a block in which to run `layers` once. Their convolutions then find their weights `already_folded`.

    On a CPU it does nothing, because folding each layer as it runs finds the weight in the processor's cache.
    """
    if device.type == "cpu" or torch.compiler.is_compiling():
        return nullcontext()
    return _folding(layers, device.type)


def already_folded(layer: nn.Module) -> tuple[Tensor, Tensor] | None:
    """Returns the weight and bias that the innermost `folding` has made for a convolution or a norm, or None."""
    if torch.compiler.is_compiling():
        return None
    folded = _FOLDED.get()
    return folded.get(layer) if folded else None


def has_frozen_norm(conv: Conv2d) -> bool:
    """Says whether a convolution is followed by a frozen batch norm that can be folded into it."""
    return isinstance(conv.norm, FrozenBatchNorm2d) and conv.bias is None


def scale_and_shift(norms: list[Any]) -> tuple[Tensor, Tensor]:
    """Returns the factor and the summand, each (C,), for all channels of frozen batch norms with the same `eps`."""
    weight = cat([norm.weight for norm in norms])
    bias = cat([norm.bias for norm in norms])
    mean = cat([norm.running_mean for norm in norms])
    variance = cat([norm.running_var for norm in norms])
    scale = weight * (variance + norms[0].eps).rsqrt()
    return scale, torch.addcmul(bias, mean, scale, value=-1)


@contextmanager
def _folding(layers: Iterable[nn.Module], device_type: str) -> Iterator[None]:
    modules = [module for layer in layers for module in layer.modules()]
    convs = [module for module in modules if isinstance(module, Conv2d)]
    with_norm = [conv for conv in convs if has_frozen_norm(conv)]
    with_bias = [conv for conv in convs if conv.norm is None and conv.bias is not None]
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    folded: _Folded = {}
    if with_norm:  # one with another `eps` folds its norm itself
        folded |= _fold([conv for conv in with_norm if conv.norm.eps == with_norm[0].norm.eps], dtype)
    if with_bias and dtype:
        folded |= _cast(with_bias, [module for module in modules if isinstance(module, ChannelNorm)], dtype)
    token = _FOLDED.set(folded)
    try:
        yield
    finally:
        _FOLDED.reset(token)


def _cast(convs: list[Conv2d], norms: list[ChannelNorm], dtype: torch.dtype) -> _Folded:
    """Casts the layers' weights and biases as one vector."""
    layers: list[Any] = [*norms, *convs]
    # The biases come last, since one of an odd length would leave all that follows it unaligned.
    vectors = [*(norm.weight for norm in norms), *_flat_weights(convs), *(layer.bias for layer in layers)]
    parts = torch.cat(vectors).to(dtype).split([vector.numel() for vector in vectors])
    kernels = [_as_kernel(part, conv) for part, conv in zip(parts[len(norms) : len(layers)], convs, strict=True)]
    weights = [*parts[: len(norms)], *kernels]
    return dict(zip(layers, zip(weights, parts[len(layers) :], strict=True), strict=True))


def _fold(convs: list[Conv2d], dtype: torch.dtype | None) -> _Folded:
    """Cuts the joined weights into rows so short that each belongs to one output channel, and scales the rows."""
    scale, shift = scale_and_shift([conv.norm for conv in convs])
    channels = _channel_of_each_row(tuple(conv.weight.shape for conv in convs), scale.device)
    rows = cat(_flat_weights(convs)).view(len(channels), -1) * scale.index_select(0, channels)[:, None]
    weights = rows.flatten().to(dtype).split([conv.weight.numel() for conv in convs])
    biases = shift.to(dtype).split([conv.out_channels for conv in convs])
    return {conv: (_as_kernel(weight, conv), bias) for conv, weight, bias in zip(convs, weights, biases, strict=True)}


def _flat_weights(convs: list[Conv2d]) -> list[Tensor]:
    """Returns each weight as a vector, channels-last, as it lies in memory."""
    return [conv.weight.permute(0, 2, 3, 1).flatten() for conv in convs]


def _as_kernel(vector: Tensor, conv: Conv2d) -> Tensor:
    """Returns a view of one of the `_flat_weights`, in the shape of its convolution's weight."""
    return vector.view(conv.out_channels, *conv.kernel_size, -1).permute(0, 3, 1, 2)


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # a later training may use the result
def _channel_of_each_row(weight_shapes: tuple[torch.Size, ...], device: torch.device) -> Tensor:
    """Returns, for each row of `_fold`, the position of its output channel among those of all the convolutions."""
    channel_sizes = [shape[1:].numel() for shape in weight_shapes for _ in range(shape[0])]
    rows_per_channel = torch.tensor(channel_sizes, dtype=torch.int32) // math.gcd(*channel_sizes)
    return to_device(torch.repeat_interleave(rows_per_channel), device)
