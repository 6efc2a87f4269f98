"""Mosaics of encoded views: windows of their feature maps are joined, so a new image costs no encoding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.data.transforms.warp import clipped
from cst_d2.structures.features import Features

Maps = dict[str, Tensor]
"""One square view's frozen features, each (H, W, C)."""

_CUT_PROB = 0.55  # that a mosaic is cut along an axis
_LEAST_VISIBLE = 0.5  # of a box's area; an object that its tile cuts further is neither object nor background


@dataclass(frozen=True)
class Tile:
    source: int  # the view that it is cut from
    corner: tuple[int, int]  # x and y in that view, in pixels
    place: tuple[int, int, int, int]  # x1, y1, x2, y2 in the mosaic


@dataclass(frozen=True)
class Mosaic:
    """One, two or four tiles that fill a square of `side` pixels."""

    side: int
    tiles: list[Tile]

    @classmethod
    def draw(
        cls, side: int, stride: int, pick: Callable[[], tuple[int, Sequence[float]]], rng: np.random.Generator
    ) -> Mosaic:
        """All edges are multiples of `stride`. `pick` gives a view, and a box in it that the tile should show."""
        cells = side // stride

        def spans() -> list[tuple[int, int]]:
            cut = [round(cells * rng.uniform(0.3, 0.7))] if rng.random() < _CUT_PROB else []
            return list(pairwise([0, *cut, cells]))

        def start(low: float, high: float, length: int) -> int:
            bounds = sorted([math.ceil(high / stride) - length, math.floor(low / stride)])
            first, last = (min(max(bound, 0), cells - length) for bound in bounds)
            return stride * int(rng.integers(first, last + 1))

        tiles, rows = [], spans()
        for left, right in spans():
            for top, bottom in rows:
                source, (x1, y1, x2, y2) = pick()
                corner = start(x1, x2, right - left), start(y1, y2, bottom - top)
                tiles.append(Tile(source, corner, (left * stride, top * stride, right * stride, bottom * stride)))
        return cls(side, tiles)

    def labels(self, by_view: Sequence[Instances]) -> Instances:
        """The labels of the tiles' views, moved into the mosaic. Boxes that a tile mostly cuts off get `gt_ignore`."""
        parts = []
        for tile in self.tiles:
            (x, y), (left, top, right, bottom), labels = tile.corner, tile.place, by_view[tile.source]
            boxes = labels.gt_boxes.tensor.clone()
            boxes[:, 0::2] -= x
            boxes[:, 1::2] -= y
            fields = labels.get_fields() | {"gt_boxes": Boxes(boxes)}
            clipped(part := Instances((bottom - top, right - left), **fields), _LEAST_VISIBLE)
            boxes[:, 0::2] += left
            boxes[:, 1::2] += top
            parts.append(Instances((self.side, self.side), **part.get_fields()))
        joined = Instances.cat(parts)
        return joined[joined.gt_boxes.nonempty()]


def join(mosaics: Sequence[Mosaic], views: Sequence[Maps], dtype: torch.dtype) -> Features:
    """The features of the mosaics, as one channels-last batch."""
    side, maps = mosaics[0].side, {}
    for name, example in views[mosaics[0].tiles[0].source].items():
        batch, stride = example.new_empty(len(mosaics), *example.shape, dtype=dtype), side // len(example)
        for canvas, mosaic in zip(batch, mosaics, strict=True):
            for tile in mosaic.tiles:
                x, y, left, top, right, bottom = (each // stride for each in (*tile.corner, *tile.place))
                canvas[top:bottom, left:right] = views[tile.source][name][y : y + bottom - top, x : x + right - left]
        maps[name] = batch.permute(0, 3, 1, 2)
    return Features(maps, [(side, side)] * len(mosaics))
