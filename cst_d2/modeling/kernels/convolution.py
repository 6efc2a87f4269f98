"""Detectron2's convolution, with a frozen batch norm folded in and the quickest kernel for the input."""

from typing import Any

import torch
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.kernels.folding import already_folded, has_frozen_norm, scale_and_shift
from cst_d2.modeling.kernels.replace import Replacement, replace_modules
from cst_d2.modeling.kernels.winograd import pays_off, winograd_conv2d


class _ProductBackward(torch.autograd.Function):
    """A convolution whose weight gradient is one matrix product, which on a CPU beats oneDNN's by a third."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        return F.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), stride, padding = ctx.saved_tensors, ctx.stride, ctx.padding
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = torch.ops.aten.convolution_backward(
                grad, x, weight, None, stride, padding, (1, 1), False, (0, 0), 1, (True, False, False)
            )[0]
        pixels, rows = x.permute(0, 2, 3, 1), grad.permute(0, 2, 3, 1).flatten(0, 2)
        if any(padding):
            pixels = F.pad(pixels, (0, 0, padding[1], padding[1], padding[0], padding[0]))
        patches = pixels.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1]).movedim(3, 5)
        grad_weight = (rows.T @ patches.reshape(len(rows), -1)).view(len(weight), *patches.shape[3:]).movedim(3, 1)
        return grad_x, grad_weight, rows.sum(dim=0) if ctx.needs_input_grad[2] else None, None, None


class _FastConv2d(Replacement, Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if folded := already_folded(self):
            y = self._convolve(x, *folded)
        elif not has_frozen_norm(self):
            y = self._convolve(x, self.weight, self.bias)
            y = y if self.norm is None else self.norm(y)
        else:
            scale, shift = scale_and_shift([self.norm])
            pixels = x.numel() // (self.in_channels * self.stride[0] * self.stride[1])
            # Scale whichever is smaller, the weight or the output. The compiler would compile each case.
            if torch.compiler.is_compiling() or pixels >= self.weight[0].numel():
                y = self._convolve(x, self.weight * scale[:, None, None, None], shift)
            else:
                y = self._convolve(x, self.weight, None).mul_(scale[:, None, None]).add_(shift[:, None, None])
        return y if self.activation is None else self.activation(y)

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        plain = (self.dilation, self.groups) == ((1, 1), 1) and weight.requires_grad
        eager_cpu = x.is_cpu and not torch.compiler.is_compiling()
        if eager_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            if pays_off(self, x):
                return winograd_conv2d(x, weight, bias)
            if plain:
                return _ProductBackward.apply(x, weight, bias, self.stride, self.padding)
        elif eager_cpu and x.dtype == torch.bfloat16 and plain and bias is None:  # a small map under a large weight
            return _ProductBackward.apply(x, weight.bfloat16(), None, self.stride, self.padding)
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)


def speed_up_convolutions(model: nn.Module) -> nn.Module:
    """Replaces Detectron2's convolutions in `model`, and stores its weights channels-last."""
    return replace_modules(model, (Conv2d,), _FastConv2d).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
