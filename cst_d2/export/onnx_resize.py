"""Pillow's bilinear resize to the test size, to the last bit, in steps that can be traced.

ONNX's own antialiased resize is not in every runtime, and not all have float64. So sizes and positions are whole
numbers here, and sums are of whole numbers that float32 holds exactly.
"""

import math
from functools import cache

import torch
from torch import Tensor

from cst_d2.export.onnx_tracing import count_up, shape_of
from cst_d2.media.images import scaled_size

_HALF_WORD = 1 << 11  # Pillow's weights have 22 bits, which are summed as a high and a low half
_GROUP = 8  # new rows that are made from one window of old ones
_EXACT_SIDES = 1 << 14  # images with shorter sides get exactly the size that `predict` gives; others within a pixel


def scaled_size_of(images: Tensor, short_side: int, max_side: int) -> Tensor:
    """Returns the (2,) height and width that `scaled_size` gives for (B, H, W, 3) images."""
    size = shape_of(images)[1:3]
    longer, shorter = size.max(), size.min()
    # The scale is new_side / old_side, of whichever side decides it.
    is_too_long = short_side * longer > max_side * shorter
    old_side = torch.where(is_too_long, longer, shorter)
    new_side = short_side + (max_side - short_side) * is_too_long.long()
    listed_longer, listed_shorter = torch.tensor(_sizes_rounded_down(short_side, max_side)).T
    rounds_down = ((listed_longer == longer) & (listed_shorter == shorter)).sum()
    return _divide(2 * size * new_side + old_side - rounds_down, 2 * old_side).clamp(min=1)


def resize(images: Tensor, size: Tensor) -> Tensor:
    """Resizes (B, H, W, 3) images, whose values are whole numbers in float32, to a (2,) height and width."""
    height, width = size.unbind()
    # The width comes first, as in `DetectorInput`. Runtimes transpose a matrix faster than they permute pixels.
    columns_first = images.reshape(-1, 3 * images.shape[2]).T.reshape(-1, 3, *images.shape[:2])  # (W, 3, B, H)
    rows_first = _resize_first_axis(columns_first, width).permute(3, 2, 0, 1)  # (H, B, width, 3)
    return _resize_first_axis(rows_first, height).transpose(0, 1)


def _resize_first_axis(images: Tensor, new_count: Tensor) -> Tensor:
    """Resizes the first of four axes, whose entries are called rows here."""
    old_count = shape_of(images)[0]
    group_count = _divide(new_count + _GROUP - 1, _GROUP)
    new_rows = torch.minimum(count_up(group_count * _GROUP), new_count - 1).reshape(-1, _GROUP, 1)

    # A new row is a mean of old ones, weighted by a triangle. Lengths are in 1 / (2 · new_count) of an old row.
    centres = (2 * new_rows + 1) * old_count
    half_width = 2 * torch.maximum(old_count, new_count)
    window_starts = _divide((centres[:, 0] - half_width + new_count).clamp(min=0), 2 * new_count)
    window_length = _divide(half_width + (_GROUP - 1) * old_count, new_count) + 2
    old_rows = window_starts + count_up(window_length)  # (groups, window)
    distances = ((2 * old_rows[:, None] + 1) * new_count - centres).abs()
    weights = (half_width - distances).clamp(min=0) * (old_rows[:, None] < old_count).long()
    weights = _fixed_point(weights, weights.sum(dim=2, keepdim=True))  # (groups, _GROUP, window)

    high_weights = (weights / _HALF_WORD).floor()
    low_weights = weights - high_weights * _HALF_WORD
    windows = images.flatten(1)[torch.minimum(old_rows, old_count - 1)]
    sums = high_weights @ windows + (low_weights @ windows / _HALF_WORD).floor()
    rounded = (sums / _HALF_WORD + 0.5).floor()
    return rounded.flatten(0, 1)[:new_count].reshape(-1, *images.shape[1:])


def _divide(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return dividend.div(divisor, rounding_mode="trunc")


def _fixed_point(parts: Tensor, whole: Tensor) -> Tensor:
    """Returns `parts / whole` rounded to 22 bits, as whole numbers in float32.

    An estimate is corrected by its remainder. Where integers overflow, as OpenVINO's do, it is off by one at most.
    """
    estimate = (parts.float() / whole.float() * _HALF_WORD**2 + 0.5).floor()
    remainder = 2 * _HALF_WORD**2 * parts + whole - 2 * whole * estimate.long()
    return estimate + (remainder >= 2 * whole).float() - (remainder < 0).float()


@cache
def _sizes_rounded_down(short_side: int, max_side: int) -> list[tuple[int, int]]:
    """Lists the longer and the shorter side of the images for which `scaled_size` rounds a half down.

    It does so by the last bit of a float64, which a graph without that type can only look up.
    """
    ending_in_a_half = set()
    for target in {short_side, max_side}:
        for halves in range(1, 2 * max_side, 2):
            # When `side` is scaled to `target`, `other_side` becomes `halves` / 2.
            for side in range(0, _EXACT_SIDES, 2 * target // math.gcd(halves, 2 * target)):
                other_side = halves * side // (2 * target)
                if 0 < other_side < _EXACT_SIDES:
                    ending_in_a_half.add((max(side, other_side), min(side, other_side)))
    rounded_down = [(0, 0)]  # so that the list is never empty
    for longer, shorter in sorted(ending_in_a_half):
        is_too_long = short_side * longer > max_side * shorter
        old_side, new_side = (longer, max_side) if is_too_long else (shorter, short_side)
        rounded_up = [(2 * side * new_side + old_side) // (2 * old_side) for side in (longer, shorter)]
        if sum(scaled_size(longer, shorter, short_side, max_side)) < sum(rounded_up):
            rounded_down.append((longer, shorter))
    return rounded_down
