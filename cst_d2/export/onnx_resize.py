"""Pillow's bilinear resize to the test size, to the last bit, in steps that survive tracing.

ONNX's own antialiased resize is not in every runtime. Sums are of whole numbers that float32 holds exactly.
"""

import math
from fractions import Fraction
from functools import cache

import torch
from torch import Tensor

from cst_d2.export.onnx_heads import count_up, shape_of
from cst_d2.media.images import scaled_size

_HALF = 1 << 11  # Pillow's weights have 22 bits, which are summed as two halves
_GROUP = 8  # new rows that are made from one window of old ones
_SIDES = 1 << 14  # images with shorter sides are scaled exactly as by `predict`; others to within a pixel


def resize(images: Tensor, short: int, longest: int) -> Tensor:
    """What `prepare_image` makes of (B, H, W, 3) pixels, which are whole numbers in float32."""
    if short == 0:
        return images
    size = shape_of(images)[1:3]
    most, least = size.max(), size.min()
    too_long = short * most > longest * least
    old, new = torch.where(too_long, most, least), short + (longest - short) * too_long.long()
    mosts, leasts = torch.tensor(_halves_rounded_down(short, longest)).T
    down = ((mosts == most) & (leasts == least)).sum()
    height, width = _over(2 * size * new + old - down, 2 * old).clamp(min=1).unbind()
    # Pillow scales the width first. Runtimes transpose a matrix faster than they permute pixels.
    columns = images.reshape(-1, 3 * images.shape[2]).T.reshape(-1, 3, *images.shape[:2])
    return _resize_rows(_resize_rows(columns, width).permute(3, 2, 0, 1), height).transpose(0, 1)


def _over(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return dividend.div(divisor, rounding_mode="trunc")


def _resize_rows(images: Tensor, rows: Tensor) -> Tensor:
    """Along the first of four axes."""
    old = shape_of(images)[0]
    new = torch.minimum(count_up(_over(rows + _GROUP - 1, _GROUP) * _GROUP), rows - 1).reshape(-1, _GROUP, 1)
    # In units of 1 / (2 · rows) of an old row:
    support, centres = 2 * torch.maximum(old, rows), (2 * new + 1) * old
    first = _over((centres[:, 0] - support + rows).clamp(min=0), 2 * rows)
    taps = first + count_up(_over(support + (_GROUP - 1) * old, rows) + 2)  # (groups, T): the old rows of each window
    weights = (support - ((2 * taps[:, None] + 1) * rows - centres).abs()).clamp(min=0) * (taps[:, None] < old).long()
    weights = _fixed_point(weights, weights.sum(dim=2, keepdim=True))
    high = (weights / _HALF).floor()
    windows = images.flatten(1)[torch.minimum(taps, old - 1)]
    sums = high @ windows + ((weights - high * _HALF) @ windows / _HALF).floor()
    return (sums / _HALF + 0.5).floor().flatten(0, 1)[:rows].reshape(-1, *images.shape[1:])


def _fixed_point(parts: Tensor, whole: Tensor) -> Tensor:
    """`parts / whole` in 22 bits, as float32. Where integers overflow, as OpenVINO's do, it is off by one at most."""
    near = (parts.float() / whole.float() * _HALF**2 + 0.5).floor()
    rest = 2 * _HALF**2 * parts + whole - 2 * whole * near.long()
    return near + (rest >= 2 * whole).float() - (rest < 0).float()


@cache
def _halves_rounded_down(short: int, longest: int) -> list[tuple[int, int]]:
    """The long and short side of the sizes for which `scaled_size` rounds a half down.

    It does so by the last bit of a float64, which a graph without that type can only look up.
    """
    sizes = {
        (max(side, other), min(side, other))
        for target in {short, longest}
        for odd in range(1, 2 * longest, 2)
        for side in range(0, _SIDES, 2 * target // math.gcd(odd, 2 * target))
        if 0 < (other := odd * side // (2 * target)) < _SIDES
    }
    keys = [(0, 0)]
    for most, least in sorted(sizes):
        factor = min(Fraction(short, least), Fraction(longest, most))
        if sum(scaled_size(most, least, short, longest)) < sum((2 * factor * side + 1) // 2 for side in (most, least)):
            keys.append((most, least))
    return keys
