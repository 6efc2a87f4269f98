"""Detectron2's convolution, with a frozen batch norm folded in and the quickest kernel for each input."""

from typing import Any

import torch
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.kernels.folding import already_folded, has_frozen_norm, scale_and_shift
from cst_d2.modeling.kernels.replace import Replacement, replace_modules
from cst_d2.modeling.kernels.winograd import pays_off, winograd_conv2d
from cst_d2.modeling.layers import ChannelNorm

_LEAST_CHANNELS = 64  # with fewer, oneDNN's weight gradient is quicker than a matrix product
_VALUES_AT_ONCE = 2**20  # in the patches of one product


def speed_up_convolutions(model: nn.Module) -> nn.Module:
    """Replaces Detectron2's convolutions in `model` by faster ones, stores its weights channels-last and returns it."""
    model = replace_modules(model, (Conv2d,), _FastConv2d)
    model = replace_modules(model, (ChannelNorm,), _FoldedChannelNorm)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class _FoldedChannelNorm(Replacement, ChannelNorm):
    """Uses the weights that `folding` has cast, if there are any."""

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, *(already_folded(self) or (self.weight, self.bias)))


class _FastConv2d(Replacement, Conv2d):
    """Gives the results of Detectron2's `Conv2d`, with its norm and activation."""

    def forward(self, x: Tensor) -> Tensor:
        folded = already_folded(self)
        if folded is not None:
            y = self._convolve(x, *folded)
        elif has_frozen_norm(self):
            y = self._convolve_with_frozen_norm(x)
        else:
            y = self._convolve(x, self.weight, self.bias)
            if self.norm is not None:
                y = self.norm(y)
        return y if self.activation is None else self.activation(y)

    def _convolve_with_frozen_norm(self, x: Tensor) -> Tensor:
        """Applies the norm's scale to whichever is smaller, the weight or the output."""
        scale, shift = scale_and_shift([self.norm])
        output_cells = x.numel() // (self.in_channels * self.stride[0] * self.stride[1])
        # The compiler always gets the first case, or it would compile both.
        if torch.compiler.is_compiling() or output_cells >= self.weight[0].numel():
            return self._convolve(x, self.weight * scale[:, None, None, None], shift)
        return self._convolve(x, self.weight, None).mul_(scale[:, None, None]).add_(shift[:, None, None])

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolves with the quickest kernel. Off the CPU, and under the compiler, that is PyTorch's own."""
        if x.is_cpu and not torch.compiler.is_compiling():
            is_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
            if is_fp32 and pays_off(self, x):
                return winograd_conv2d(x, weight, bias)
            if weight.requires_grad and self.dilation == (1, 1) and self.groups == 1:
                if is_fp32 and self.in_channels >= _LEAST_CHANNELS:
                    return _ProductBackward.apply(x, weight, bias, self.stride, self.padding)
                if x.dtype == torch.bfloat16 and bias is None:  # a small map under a large weight
                    return _ProductBackward.apply(x, weight.bfloat16(), None, self.stride, self.padding)
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)


class _ProductBackward(torch.autograd.Function):
    """A convolution whose weight gradient is one matrix product, which on a CPU beats oneDNN's by a third."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        return F.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        stride, padding = ctx.stride, ctx.padding
        grad_x = None
        if ctx.needs_input_grad[0]:
            only_the_input = (True, False, False)
            grad_x = torch.ops.aten.convolution_backward(
                grad, x, weight, None, stride, padding, (1, 1), False, (0, 0), 1, only_the_input
            )[0]

        # The sum is taken a few images at a time, whose patches stay in the cache. In bf16 it would be rounded.
        values_per_image = grad.shape[2:].numel() * weight[0].numel()
        images_at_once = max(1, _VALUES_AT_ONCE // values_per_image) if x.dtype == torch.float32 else len(x)
        product = weight.new_zeros(len(weight), weight[0].numel())
        for images, image_grads in zip(x.split(images_at_once), grad.split(images_at_once), strict=True):
            grad_by_cell = image_grads.permute(0, 2, 3, 1).flatten(0, 2)
            product.addmm_(grad_by_cell.T, _patches(images, weight.shape[2:], stride, padding))
        grad_weight = product.view(len(weight), *weight.shape[2:], -1).movedim(3, 1)
        grad_bias = grad.sum(dim=(0, 2, 3)) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, None, None


def _patches(x: Tensor, kernel_size: torch.Size, stride: Any, padding: Any) -> Tensor:
    """Returns a row for each output cell: the (kernel height, kernel width, C) patch of (N, C, H, W) maps under it."""
    pixels = x.permute(0, 2, 3, 1)
    if any(padding):
        pixels = F.pad(pixels, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    patches = pixels.unfold(1, kernel_size[0], stride[0]).unfold(2, kernel_size[1], stride[1]).movedim(3, 5)
    return patches.reshape(-1, kernel_size.numel() * x.shape[1])
