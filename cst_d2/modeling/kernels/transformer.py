"""A frozen transformer's linear layers and attention on a CPU, through oneDNN.

PyTorch gives both to MKL, which on AMD's processors uses neither AVX-512 nor bf16.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Of (N, heads, L, C) tensors, one head at a time, so that its (L, L) weights stay in the processor's cache."""
    # Centring the keys changes no weight, but makes the logits small, so that bf16 rounds them less.
    query, key = query * query.shape[3] ** -0.5, key - key.mean(dim=2, keepdim=True)
    product: Callable[[Tensor, Tensor], Tensor]
    if query.dtype is torch.bfloat16:  # for which PyTorch itself calls oneDNN
        product, parts = torch.mm, (query, key.mT, value)
    else:
        product, parts = _product, (query, key, value.mT)
    heads = zip(*(each.contiguous().flatten(0, 1) for each in parts), strict=True)
    outputs = [product(product(q, k).softmax(dim=1), v) for q, k, v in heads]
    return torch.stack(outputs, dim=1).unflatten(1, query.shape[:2]).permute(1, 2, 0, 3)


class OneDnnKernels(TorchFunctionMode):
    """Within this block, without gradients, linear layers, attention and convolutions compute in `dtype`.

    Each weight is converted to oneDNN's layout when it is first met, and must not change afterwards.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype, self._packed = dtype, WeakIdKeyDictionary()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs:
            return self._linear(*args)
        if function is F.conv2d and not kwargs and args[1].shape[1] > 3:  # one on pixels gains nothing from bf16
            args = [each.to(self._dtype) if isinstance(each, Tensor) else each for each in args]
        if function is F.scaled_dot_product_attention:
            options = (*args[3:], *(kwargs or {}).values())
            if args[0].dim() == 4 and not any(isinstance(option, Tensor) or option for option in options):
                return _attention(*(each.to(self._dtype) for each in args[:3]))
        return function(*args, **kwargs or {})

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight not in self._packed:
            self._packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.to(self._dtype), 512)
        return _product(x.to(self._dtype), self._packed[weight], bias if bias is None else bias.to(self._dtype))
