"""Deformable convolutions that train on any device. Detectron2's own need its compiled extension, and CUDA to train."""

from typing import Any

import torch
from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import deform_conv2d

from cst_d2.modeling.kernels.replace import Replacement, replace_modules

_DEVICES_WITH_KERNEL = ("cpu", "cuda")  # on which torchvision has both the forward and the backward pass


def use_portable_kernels(model: nn.Module) -> nn.Module:
    """Replaces Detectron2's deformable convolutions in `model`, and returns it."""
    return replace_modules(model, (DeformConv, ModulatedDeformConv), _PortableDeformConv)


def sample_at(maps: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Reads (N, C, H, W) maps bilinearly at (N, h, w) positions, in cells, and returns (N, C, h, w). Outside is 0."""
    height, width = maps.shape[2:]
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=3)
    return F.grid_sample(maps, grid, align_corners=False)


def cell_positions(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows, (H, 1), and the columns, (1, W), of the cells of (N, C, H, W) maps, as floats."""
    rows = torch.arange(maps.shape[2], device=maps.device).float()
    columns = torch.arange(maps.shape[3], device=maps.device).float()
    return rows[:, None], columns[None]


class _PortableDeformConv(Replacement, nn.Module):
    """Takes the place of a `DeformConv` or a `ModulatedDeformConv`, whose attributes it takes over."""

    weight: Tensor
    bias: Tensor | None
    norm: nn.Module | None
    activation: nn.Module | None
    stride: Any  # this and the next two are a number in one class, and a pair in the other
    padding: Any
    dilation: Any
    in_channels: int
    groups: int
    deformable_groups: int

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """Convolves (N, C, H, W) maps with a kernel that has T taps, over all groups of offsets.

        Args:
            offset: (N, 2T, h, w), the dy and dx by which each tap is moved.
            mask: (N, T, h, w), the factor on each tap, for a modulated convolution.
        """
        has_kernel = x.device.type in _DEVICES_WITH_KERNEL and not torch.onnx.is_in_onnx_export()
        convolve = self.by_kernel if has_kernel else self.by_sampling
        with torch.autocast(x.device.type, enabled=False):  # 16 bits are too coarse for a position
            y = convolve(x.float(), offset.float(), None if mask is None else mask.float())
        y = y.to(x.dtype)
        if self.norm is not None:
            y = self.norm(y)
        return y if self.activation is None else self.activation(y)

    def by_kernel(self, x: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        """Convolves with torchvision's kernel."""
        return deform_conv2d(x, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def by_sampling(self, x: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        """Convolves with operators that ONNX and every device have: each tap is sampled, and convolved 1×1."""
        stride, padding, dilation = (
            value if isinstance(value, int) else value[0] for value in (self.stride, self.padding, self.dilation)
        )
        rows, columns = (positions * stride - padding for positions in cell_positions(offset))
        side = int(self.weight.shape[2])
        channel_groups = x.split(self.in_channels // self.deformable_groups, dim=1)
        total = x.new_zeros(())
        for tap in range(side * side):
            tap_row, tap_column = divmod(tap, side)
            samples = []
            for group, channels in enumerate(channel_groups):
                index = group * side * side + tap
                sample_y = rows + tap_row * dilation + offset[:, 2 * index]
                sample_x = columns + tap_column * dilation + offset[:, 2 * index + 1]
                sampled = sample_at(channels, sample_y, sample_x)
                samples.append(sampled if mask is None else sampled * mask[:, index : index + 1])
            tap_weight = self.weight[:, :, tap_row : tap_row + 1, tap_column : tap_column + 1]
            total = total + F.conv2d(torch.cat(samples, dim=1), tap_weight, groups=self.groups)
        return total if self.bias is None else total + self.bias[:, None, None]
