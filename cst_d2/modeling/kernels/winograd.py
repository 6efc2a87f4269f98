"""3×3 convolutions by Winograd's F(4×4, 3×3), for fp32 on a CPU, where PyTorch multiplies them out in full.

For a kernel g and a 6×6 tile of inputs d, the 4×4 tile of outputs is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A (Lavin and Gray, 2016).
That takes 36 products in place of 144. Summed over the channels, they are 36 matrix products. The relative error is
about 3e-6.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The standard matrices, for the interpolation points 0, ±1, ±2 and ∞.
_B_TRANSPOSED = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_G_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_A_TRANSPOSED = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


_INPUT_TRANSFORM = torch.tensor(_B_TRANSPOSED).float()  # (6, 6), for each axis of a tile
_OUTPUT_TRANSFORM = torch.tensor(_A_TRANSPOSED).float()  # (4, 6), likewise
_KERNEL_TRANSFORM = torch.kron(torch.tensor(_G_TIMES_24), torch.tensor(_G_TIMES_24)) / 24**2  # (36, 9), for both axes
_TILES_AT_ONCE = 300  # few enough to stay in the processor's cache
_LEAST_TILES, _LEAST_CHANNELS, _LEAST_VALUES = 48, 64, 100_000  # below these, the transforms cost more than they save


def winograd_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.conv2d(x, weight, bias, padding=1)` for (N, C, H, W) maps and a 3×3 weight, with gradients."""
    return _Winograd.apply(x, weight, bias)


def pays_off(conv: nn.Conv2d, x: Tensor) -> bool:
    """Says whether `winograd_conv2d` can compute this convolution of `x`, and is faster at it than PyTorch."""
    is_plain_3x3 = conv.kernel_size == (3, 3) and conv.stride == conv.padding == conv.dilation == (1, 1)
    is_wide = conv.groups == 1 and min(conv.in_channels, conv.out_channels) >= _LEAST_CHANNELS
    return is_plain_3x3 and is_wide and x.numel() >= max(conv.in_channels * 16 * _LEAST_TILES, _LEAST_VALUES)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight.permute(2, 3, 0, 1), bias)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        # The input's gradient is a convolution of `grad` with the mirrored kernel. Since ⟨that, x⟩ = ⟨grad, output⟩,
        # the weight's gradient follows from the same transformed tiles of `grad`.
        grad_x, grad_mirrored = _convolve(grad, weight.flip(2, 3).permute(2, 3, 1, 0), upstream=x)
        grad_weight = grad_mirrored.permute(3, 2, 0, 1).flip(2, 3).contiguous(memory_format=torch.channels_last)
        grad_bias = grad.sum(dim=(0, 2, 3)) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias


def _convolve(
    x: Tensor, kernel: Tensor, bias: Tensor | None = None, upstream: Tensor | None = None
) -> tuple[Tensor, Any]:
    """Convolves (N, C_in, H, W) maps with a (3, 3, C_out, C_in) kernel.

    Returns:
        The (N, C_out, H, W) result. Then the kernel's gradient, if `upstream` gives that of the result, or else None.
    """
    transformed_kernel = (_KERNEL_TRANSFORM @ kernel.reshape(9, -1)).view(36, *kernel.shape[2:]).mT
    input_tiles = _tiles(x, border=1)
    images, rows, columns = input_tiles.shape[2:5]
    y = x.new_empty(images, rows * 4, columns * 4, kernel.shape[2])
    output_tiles = y.view(images, rows, 4, columns, 4, -1).permute(2, 4, 0, 1, 3, 5)
    if upstream is not None:
        upstream_tiles = _tiles(upstream, border=0)
        transformed_gradient = x.new_zeros(36, *kernel.shape[2:])
    for band in _bands(images, rows, columns):
        transformed_inputs = _transform(_INPUT_TRANSFORM, input_tiles[band])
        products = torch.bmm(transformed_inputs, transformed_kernel)  # (36, tiles, C_out)
        if bias is not None:
            products[7] += bias  # the point (1, 1), which enters all 16 outputs with the factor 1
        output_tiles[band] = _transform(_OUTPUT_TRANSFORM, products).view_as(output_tiles[band])
        if upstream is not None:
            transformed_upstream = _transform(_OUTPUT_TRANSFORM.T, upstream_tiles[band])
            transformed_gradient.baddbmm_(transformed_upstream.mT, transformed_inputs)
    y = y[:, : x.shape[2], : x.shape[3]].contiguous()
    y = y.permute(0, 3, 1, 2).detach()  # autograd would refuse an in-place ReLU on a view
    if upstream is None:
        return y, None
    return y, (_KERNEL_TRANSFORM.T @ transformed_gradient.flatten(1)).view(kernel.shape)


def _tiles(x: Tensor, border: int) -> Tensor:
    """Returns the 4×4 tiles of (N, C, H, W) maps as (S, S, N, rows, columns, C), where S = 4 + 2 · border."""
    height, width = x.shape[2:]
    pixels = x.permute(0, 2, 3, 1)
    padding = (0, 0, border, border + -width % 4, border, border + -height % 4)
    if any(padding):
        pixels = F.pad(pixels, padding)
    side = 4 + 2 * border
    return pixels.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)


def _bands(images: int, rows: int, columns: int) -> Iterator[tuple[slice, ...]]:
    """Yields indices of whole images, or of whole rows of one image, that hold about `_TILES_AT_ONCE` tiles."""
    images_at_once = max(1, _TILES_AT_ONCE // (rows * columns))
    rows_at_once = max(1, _TILES_AT_ONCE // columns)
    for image in range(0, images, images_at_once):
        for row in range(0, rows, rows_at_once):
            yield slice(None), slice(None), slice(image, image + images_at_once), slice(row, row + rows_at_once)


def _transform(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Applies a (P, Q) matrix to both axes of T tiles, whose Q · Q points come first, and returns (P · P, T, C)."""
    new_side, side = matrix.shape
    along_columns = matrix @ tiles.contiguous().view(side, -1)
    along_both = torch.bmm(matrix.expand(new_side, -1, -1), along_columns.view(new_side, side, -1))
    return along_both.view(new_side**2, -1, tiles.shape[-1])
