"""Runs a frozen transformer's linear layers and attention through oneDNN on a CPU.

PyTorch gives both to MKL, which on AMD's processors uses neither AVX-512 nor bf16.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_TYPICAL_TOKENS = 512  # the number of rows for which oneDNN lays out a weight


class OneDnnKernels(TorchFunctionMode):
    """A block in which linear layers, attention and convolutions compute in `dtype`. It gives no gradients.

    Each weight is converted to oneDNN's layout when it is first met, and must not change afterwards.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._packed_weights = WeakIdKeyDictionary()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.linear and not kwargs:
            return self._linear(*args)
        if function is F.conv2d and not kwargs and args[1].shape[1] > 3:  # one on pixels gains nothing from bf16
            args = [value.to(self._dtype) if isinstance(value, Tensor) else value for value in args]
        if function is F.scaled_dot_product_attention:
            options = (*args[3:], *kwargs.values())
            has_options = any(isinstance(option, Tensor) or option for option in options)
            if args[0].dim() == 4 and not has_options:
                return _attention(*(tensor.to(self._dtype) for tensor in args[:3]))
        return function(*args, **kwargs)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight not in self._packed_weights:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(self._dtype), _TYPICAL_TOKENS)
            self._packed_weights[weight] = packed
        if bias is not None:
            bias = bias.to(self._dtype)
        return _onednn_linear(x.to(self._dtype), self._packed_weights[weight], bias)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias`."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attends over (N, heads, L, C) tensors one head at a time, so that its (L, L) weights stay in the cache."""
    query = query * query.shape[3] ** -0.5
    # Centring the keys changes no weight, but makes the logits small, so that bf16 rounds them less.
    key = key - key.mean(dim=2, keepdim=True)
    product: Callable[[Tensor, Tensor], Tensor]
    if query.dtype is torch.bfloat16:  # for which PyTorch itself calls oneDNN
        product, key = torch.mm, key.mT
    else:  # this product transposes its second factor
        product, value = _onednn_linear, value.mT
    queries, keys, values = (tensor.contiguous().flatten(0, 1) for tensor in (query, key, value))
    outputs = []
    for head_query, head_key, head_value in zip(queries, keys, values, strict=True):
        weights = product(head_query, head_key).softmax(dim=1)
        outputs.append(product(weights, head_value))
    return torch.stack(outputs, dim=1).unflatten(1, query.shape[:2]).permute(1, 2, 0, 3)
