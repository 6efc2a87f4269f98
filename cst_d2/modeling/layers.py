"""Small layers that several backbones and heads use."""

import math
from typing import Any

import torch
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F


def head_conv(
    inputs: int, outputs: int, kernel: int = 3, *, std: float = 0.01, bias: float = 0, **options: Any
) -> Conv2d:
    """Returns a convolution that keeps the size of its input, initialised as is usual in a one-stage head.

    Args:
        inputs: The number of input channels.
        outputs: The number of output channels.
        kernel: The side of the kernel.
        std: The standard deviation of the first weights.
        bias: The first value of the bias. A convolution with a `norm` has none.
        options: `norm` and `activation`, as for Detectron2's `Conv2d`.
    """
    layer = Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias="norm" not in options, **options)
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


def group_norm(channels: int) -> nn.GroupNorm:
    """Returns a group norm with eight channels in a group, which at the usual width of 256 makes 32 groups."""
    return nn.GroupNorm(channels // math.gcd(channels, 8), channels)


def conv_norm_relu(channels: int) -> Conv2d:
    """Returns one layer of GFL's and TOOD's towers: a 3×3 convolution, a group norm and a ReLU."""
    return head_conv(channels, channels, norm=group_norm(channels), activation=F.relu)


class ChannelNorm(nn.LayerNorm):
    """Normalises each cell of an (N, C, H, W) map over its channels.

    With statistics over the whole map, as in a group norm, all scores would sink as an image fills up with objects.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Returns the normalised (N, C, H, W) map, in the type of `x`."""
        return self.normalize(x, self.weight, self.bias)

    def normalize(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Does what `forward` does, with the given (C,) `weight` and `bias`."""
        with torch.autocast(x.device.type, enabled=False):  # on CUDA, autocast would widen the map to fp32
            normalised = F.layer_norm(
                x.permute(0, 2, 3, 1), self.normalized_shape, weight.to(x.dtype), bias.to(x.dtype)
            )
            return normalised.permute(0, 3, 1, 2)


def doubled(x: Tensor, mode: str = "nearest") -> Tensor:
    """Returns an (N, C, H, W) map at twice its height and width, interpolated by `mode`, in the type of `x`."""
    with torch.autocast(x.device.type, enabled=False):  # on CUDA, autocast would widen the map to fp32
        return F.interpolate(x, scale_factor=2.0, mode=mode)


def conv_block(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    """Returns one layer of the default detector: a convolution, a `ChannelNorm` and a SiLU."""
    return nn.Sequential(Conv2d(inputs, outputs, kernel, stride, kernel // 2), ChannelNorm(outputs), nn.SiLU())
