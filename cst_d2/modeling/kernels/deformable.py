"""Deformable convolutions that train on a CPU as on a GPU. Detectron2's own kernels train on CUDA alone."""

import torch
from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import deform_conv2d

from cst_d2.modeling.kernels.replace import Replacement, replace_modules


def sample_at(maps: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Bilinear reads of (N, C, H, W) at the cell positions (N, h, w), with zero outside: (N, C, h, w)."""
    grid = torch.stack([(2 * x + 1) / maps.shape[3] - 1, (2 * y + 1) / maps.shape[2] - 1], dim=3)
    return F.grid_sample(maps, grid, align_corners=False)


def cell_positions(like: Tensor) -> tuple[Tensor, Tensor]:
    """The row (H, 1) and column (1, W) of each cell of a map."""
    rows, columns = (torch.arange(size, device=like.device).float() for size in like.shape[2:])
    return rows[:, None], columns[None]


class _Deformable(Replacement, nn.Module):
    """Replaces `DeformConv` and `ModulatedDeformConv`."""

    weight: Tensor
    bias: Tensor | None
    norm: nn.Module | None
    activation: nn.Module | None
    stride: int | tuple[int, int]
    padding: int | tuple[int, int]
    dilation: int | tuple[int, int]
    groups: int
    deformable_groups: int

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # 16 bits are too coarse for a position
            arguments = x.float(), offset.float(), None if mask is None else mask.float()
            y = self.by_sampling(*arguments) if torch.onnx.is_in_onnx_export() else self.by_kernel(*arguments)
        y = y.to(x.dtype)
        y = y if self.norm is None else self.norm(y)
        return y if self.activation is None else self.activation(y)

    def by_kernel(self, x: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        return deform_conv2d(x, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def by_sampling(self, x: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        """The same in operators that ONNX has: each tap is sampled, then goes through a 1×1 convolution."""
        stride, padding, dilation = (
            v if isinstance(v, int) else v[0] for v in (self.stride, self.padding, self.dilation)
        )
        rows, columns = (positions * stride - padding for positions in cell_positions(offset))
        side, total = int(self.weight.shape[2]), x.new_zeros(())
        for tap in range(side * side):
            (down, across), parts = divmod(tap, side), []
            for group, channels in enumerate(x.split(self.in_channels // self.deformable_groups, dim=1)):  # type: ignore[operator]
                at = group * side * side + tap
                y, z = rows + down * dilation + offset[:, 2 * at], columns + across * dilation + offset[:, 2 * at + 1]
                parts.append(sample_at(channels, y, z) * (1 if mask is None else mask[:, at : at + 1]))
            kernel = self.weight[:, :, down : down + 1, across : across + 1]
            total = total + F.conv2d(torch.cat(parts, dim=1), kernel, groups=self.groups)
        return total if self.bias is None else total + self.bias[:, None, None]


def use_portable_kernels(model: nn.Module) -> nn.Module:
    return replace_modules(model, (DeformConv, ModulatedDeformConv), _Deformable)
