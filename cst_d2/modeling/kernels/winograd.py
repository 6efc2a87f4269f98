"""3×3 convolutions by Winograd's F(4×4, 3×3), for fp32 on a CPU, where PyTorch multiplies them out in full.

A 4×4 tile of outputs is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A for the kernel g and the 6×6 tile of inputs d: 36 products in
place of 144. Summed over channels they are 36 matrix products. The relative error is about 3e-6.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The standard matrices, for the interpolation points 0, ±1, ±2 and ∞.
_BT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_G24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # 24 · G
_AT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def _on_both_axes(matrix: list[list[int]]) -> Tensor:
    return torch.kron(torch.tensor(matrix), torch.tensor(matrix)).float()


_INPUT, _KERNEL, _OUTPUT = _on_both_axes(_BT), _on_both_axes(_G24) / 24**2, _on_both_axes(_AT)
_TILES_AT_ONCE = 160  # few enough to stay in the cache
_LEAST_TILES, _LEAST_CHANNELS = 48, 64  # below these, the transforms cost more than they save


def pays_off(conv: nn.Conv2d, x: Tensor) -> bool:
    plain = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups) == (
        (3, 3),
        (1, 1),
        (1, 1),
        (1, 1),
        1,
    )
    return (
        plain
        and min(conv.in_channels, conv.out_channels) >= _LEAST_CHANNELS
        and x.numel() >= conv.in_channels * 16 * _LEAST_TILES
    )


def _tiles(x: Tensor, border: int) -> Tensor:
    """A view (N, rows, columns, S, S, C) of the 4×4 tiles of (N, C, H, W), each with a border: S = 4 + 2 · border."""
    padding = (0, 0, border, border + -x.shape[3] % 4, border, border + -x.shape[2] % 4)
    padded = F.pad(x.permute(0, 2, 3, 1), padding) if any(padding) else x.permute(0, 2, 3, 1)
    return padded.unfold(1, 4 + 2 * border, 4).unfold(2, 4 + 2 * border, 4).permute(0, 1, 2, 4, 5, 3)


def _bands(tiles: Tensor) -> Iterator[tuple[slice, slice]]:
    """Whole images, or whole rows of one image, of about `_TILES_AT_ONCE` tiles."""
    images, rows, columns = tiles.shape[:3]
    image_step, row_step = max(1, _TILES_AT_ONCE // (rows * columns)), max(1, _TILES_AT_ONCE // columns)
    for image in range(0, images, image_step):
        for row in range(0, rows, row_step):
            yield slice(image, image + image_step), slice(row, row + row_step)


def _transform(matrix: Tensor, tiles: Tensor) -> Tensor:
    """`matrix` (P, Q) on each of T tiles of Q points and C channels: (T, P, C)."""
    flat = tiles.reshape(-1, matrix.shape[1], tiles.shape[-1])
    return torch.bmm(matrix.expand(len(flat), -1, -1), flat)


def _convolve(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """`kernel` is (3, 3, C_out, C_in)."""
    spectrum = (_KERNEL @ kernel.reshape(9, -1)).view(36, *kernel.shape[2:]).mT
    tiles = _tiles(x, 1)
    images, rows, columns = tiles.shape[:3]
    y = x.new_empty(images, rows * 4, columns * 4, kernel.shape[2])
    y_tiles = y.view(images, rows, 4, columns, 4, -1).transpose(2, 3)
    for band in _bands(tiles):
        products = torch.bmm(_transform(_INPUT, tiles[band]).transpose(0, 1), spectrum)
        if bias is not None:
            products[7] += bias  # the point (1, 1), which enters all 16 outputs with the factor 1
        y_tiles[band] = _transform(_OUTPUT, products.transpose(0, 1)).view_as(y_tiles[band])
    return y[:, : x.shape[2], : x.shape[3]].contiguous().permute(0, 3, 1, 2).detach()  # not a view, for in-place ReLU


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight.permute(2, 3, 0, 1), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = _convolve(grad, weight.flip(2, 3).permute(2, 3, 1, 0))
        if ctx.needs_input_grad[1]:
            inputs, outputs, total = _tiles(x, 1), _tiles(grad, 0), x.new_zeros(36, *weight.shape[:2])
            for band in _bands(inputs):
                total.baddbmm_(
                    _transform(_OUTPUT.T, outputs[band]).permute(1, 2, 0),
                    _transform(_INPUT, inputs[band]).transpose(0, 1),
                )
            grad_weight = (_KERNEL.T @ total.flatten(1)).view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(dim=(0, 2, 3))
        return grad_x, grad_weight, grad_bias


def winograd_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` for a 3×3 weight."""
    return _Winograd.apply(x, weight, bias)
