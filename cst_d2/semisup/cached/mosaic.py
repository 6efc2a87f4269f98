"""Mosaics of encoded views: windows of their feature maps are joined, so that a new image costs no encoding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.structures.features import Features

type Maps = dict[str, Tensor]
"""What the frozen part made of one square view: feature maps by name, each (H, W, C)."""

type PickBox = Callable[[], tuple[int, Sequence[float]]]
"""Draws the index of a view, and a box in it (x1, y1, x2, y2) that a tile should show."""

_CUT_PROB = 0.55  # that a mosaic is cut along an axis
_LEAST_VISIBLE = 0.5  # of a box's area; an object that its tile cuts further is neither object nor background


@dataclass(frozen=True)
class Tile:
    """A window of one view, and its place in a mosaic.

    Attributes:
        view: The index of the view that it is cut from.
        corner: Its top left corner (x, y) in that view, in pixels.
        place: Its corners (x1, y1, x2, y2) in the mosaic.
    """

    view: int
    corner: tuple[int, int]
    place: tuple[int, int, int, int]


@dataclass(frozen=True)
class Mosaic:
    """One, two or four `tiles` that fill a square of `side` pixels."""

    side: int
    tiles: list[Tile]

    @classmethod
    def draw(cls, side: int, stride: int, pick_box: PickBox, rng: np.random.Generator) -> Mosaic:
        """Draws a random mosaic.

        Args:
            side: The side of the mosaic and of every view, in pixels.
            stride: That of the coarsest feature map. All edges are multiples of it, so they fit every map.
            pick_box: Chooses what each tile shows.
            rng: The source of the cuts and of the windows' positions.
        """
        rows = _draw_spans(side, stride, rng)
        columns = _draw_spans(side, stride, rng)
        tiles = []
        for left, right in columns:
            for top, bottom in rows:
                view, (x1, y1, x2, y2) = pick_box()
                x = _draw_start((x1, x2), right - left, side, stride, rng)
                y = _draw_start((y1, y2), bottom - top, side, stride, rng)
                tiles.append(Tile(view, (x, y), (left, top, right, bottom)))
        return cls(side, tiles)

    def labels(self, labels_by_view: Sequence[Instances]) -> Instances:
        """Moves the labels of the tiles' views into the mosaic. A box that is mostly cut off gets `gt_ignore`."""
        parts = [labels_by_view[tile.view].get_fields() for tile in self.tiles]
        boxes_by_tile = [part["gt_boxes"].tensor.numpy() for part in parts]
        geometry = np.array([(*tile.corner, *tile.place) for tile in self.tiles], np.float32)
        geometry_by_box = geometry.repeat([len(boxes) for boxes in boxes_by_tile], axis=0)
        corners, firsts, lasts = np.split(geometry_by_box.reshape(-1, 3, 2), 3, axis=1)  # each (R, 1, 2)
        whole = np.concatenate(boxes_by_tile).reshape(-1, 2, 2) + (firsts - corners)
        clipped = whole.clip(firsts, lasts)
        whole_areas, areas = ((boxes[:, 1] - boxes[:, 0]).prod(axis=1) for boxes in (whole, clipped))

        names = [name for name in parts[0] if name != "gt_boxes"]
        fields = {name: np.concatenate([part[name].numpy() for part in parts]) for name in names}
        fields["gt_ignore"] = fields.get("gt_ignore", False) | (areas <= _LEAST_VISIBLE * whole_areas)
        is_shown = areas > 0
        return Instances(
            (self.side, self.side),
            gt_boxes=Boxes(torch.from_numpy(clipped[is_shown].reshape(-1, 4))),
            **{name: torch.from_numpy(values[is_shown]) for name, values in fields.items()},
        )


def join_features(mosaics: Sequence[Mosaic], views: Sequence[Maps], dtype: torch.dtype) -> Features:
    """Copies the tiles out of `views`, and returns the N mosaics' maps as channels-last (N, C, H, W) of `dtype`."""
    side = mosaics[0].side
    maps = {}
    for name, example in views[0].items():
        stride = side // len(example)
        batch = example.new_empty(len(mosaics), *example.shape, dtype=dtype)
        for canvas, mosaic in zip(batch, mosaics, strict=True):
            for tile in mosaic.tiles:
                x, y = (pixels // stride for pixels in tile.corner)
                left, top, right, bottom = (pixels // stride for pixels in tile.place)
                canvas[top:bottom, left:right] = views[tile.view][name][y : y + bottom - top, x : x + right - left]
        maps[name] = batch.permute(0, 3, 1, 2)
    return Features(maps, [(side, side)] * len(mosaics))


def _draw_spans(side: int, stride: int, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Returns the start and end of the one or two parts into which an axis is cut."""
    if rng.random() >= _CUT_PROB:
        return [(0, side)]
    cut = stride * round(side // stride * rng.uniform(0.3, 0.7))
    return list(pairwise([0, cut, side]))


def _draw_start(shown: tuple[float, float], length: int, side: int, stride: int, rng: np.random.Generator) -> int:
    """Returns the start of a window of `length` that holds the span `shown`, or lies within it if that is longer."""
    bounds = [math.ceil(shown[1] / stride) - length // stride, math.floor(shown[0] / stride)]
    last_cell = (side - length) // stride
    first, last = (min(max(bound, 0), last_cell) for bound in sorted(bounds))
    return stride * int(rng.integers(first, last + 1))
