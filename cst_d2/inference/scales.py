"""Tells a wide scene, whose objects are lost if it is shrunk, from a close-up that merely has more pixels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from cst_d2.structures.boxes import areas, box_iou, intersections
from cst_d2.structures.detections import Detections
from cst_d2.tiling.geometry import windows

_NOISE = 0.25  # a score that is no evidence
_FEWEST, _USUAL, _MANY, _MOST = 2, 4, 12, 32  # probes; four cost as much as one tile
_COMPARED = 3  # tiles of each of two sides
_ENOUGH = 0.7  # new evidence: about one sure object
_PROMISING = 0.03  # new evidence for each probe
_BLANK = 0.04  # evidence in the whole image: less than one box with a score of 0.4
_CUT = 0.4  # the weight of a box that a window's edge cuts, since it may be a part of something large
_CELL = 32  # pixels in which a probe's contrast is measured


@dataclass(frozen=True)
class ScaleSearch:
    """Compares the detections in the `whole` image with those in probes: windows half a tile wide, at a tile's scale.

    A detection is evidence for its scale by its score, and by how usual its size there was in training.
    """

    image: np.ndarray  # (H, W, 3)
    whole: Detections
    object_sizes: Sequence[float]  # INPUT.TILES.OBJECT_SIZES
    look: Callable[[np.ndarray, int], list[Detections]]  # in (N, 4) windows, at the scale of tiles of a side

    def choose(self, sides: Sequence[int]) -> int:
        """The best of the tile `sides`, which go from the image's long side down to the one that the model learned."""
        for at in reversed(range(1, len(sides))):
            # Sides in between are tried only if the objects in the whole image look too small.
            is_tried = at == len(sides) - 1 or self._relative_size() < 1 - 0.6 * sides[at] / sides[0]
            if is_tried and (probes := self._showing_more(sides[at])) is not None:
                while at < len(sides) - 1 and not self._is_coarser_better(probes, *sides[at : at + 2]):
                    at += 1
                while at > 1 and self._is_coarser_better(probes, *sides[at - 1 : at + 1]):
                    at -= 1
                return sides[at]
        return sides[-1] if self._known.sum() < _BLANK else sides[0]  # probes can miss the few objects of a scene

    def is_better(self, tiled: Detections, side: int) -> bool:
        """Whether the joined detections of all tiles of this `side` are more evidence than those of the whole."""
        return self._evidence(tiled, side).sum() >= self._known.sum()

    @cached_property
    def _known(self) -> np.ndarray:
        return self._evidence(self.whole, max(self.image.shape[:2]))

    def _log_sizes(self, found: Detections, side: int) -> np.ndarray:
        """(N,) in a tile of this `side`; 0 is the median in training."""
        return np.log(np.sqrt(areas(found.boxes)).clip(min=1e-3) / side / self.object_sizes[1])

    def _evidence(self, found: Detections, side: int) -> np.ndarray:
        """(N,) from 0 to 1. Sizes are taken to be log-normal. None is too large for the whole image."""
        small, usual = self.object_sizes
        apart = self._log_sizes(found, side) / max(0.35, math.log(usual / small) / 1.28)  # in standard deviations
        apart = apart.clip(max=0) if side == max(self.image.shape[:2]) else apart
        return _confidence(found) * np.exp(-(apart**2) / 2)

    def _relative_size(self) -> float:
        """The mean size of the sure objects in the whole image; 1 is usual, and 0 stands for none."""
        weights, sizes = _confidence(self.whole), self._log_sizes(self.whole, max(self.image.shape[:2]))
        return math.exp(np.average(sizes, weights=weights)) if weights.any() else 0.0

    def _showing_more(self, side: int) -> np.ndarray | None:
        """The windows of the best probes, if tiles of this `side` seem to show objects that the whole image does not.

        The whole image is kept after few probes if it has sure objects of the usual size, and after more if they are
        small or unsure. A much larger image always gets many: a wide scene may hold a few large objects too.
        """
        places, known, shrunk = self._places(side // 2), self._known.sum(), max(self.image.shape[:2]) / side
        for_size = _MANY if shrunk > 3 else min(_USUAL, _USUAL / max(self._relative_size(), 0.1) ** 3)
        for_doubt = 0.5 * shrunk / known if known >= _BLANK else _MANY
        fewest = min(len(places), round(max(_FEWEST, for_size, for_doubt)))
        gains: list[float] = []
        while sum(gains) < min(_ENOUGH, 0.2 + known) + 0.05 * math.sqrt(len(gains)):
            if len(gains) >= fewest and (len(gains) >= min(_MOST, len(places)) or np.mean(gains) < _PROMISING):
                return None
            probes = places[len(gains) :][: max(2, len(gains) // 2)]
            gains += [self._gain(*each, side) for each in zip(self.look(probes, side), probes, strict=True)]
        return places[np.argsort(gains)[::-1][:_COMPARED]]

    def _gain(self, found: Detections, probe: np.ndarray, side: int) -> float:
        """The evidence in a probe, less that of the whole image's boxes which its own repeat or lie in."""
        repeats = box_iou(found.boxes, self.whole.boxes.clip(probe[[0, 1, 0, 1]], probe[[2, 3, 2, 3]])) > 0.4
        inside = intersections(found.boxes, self.whole.boxes) > 0.8 * areas(found.boxes)[:, None]
        new = self._evidence(found, side) - ((repeats | inside) * self._known).max(axis=1, initial=0)
        return float(new.clip(min=0) @ _weights(found, probe, probe))

    def _is_coarser_better(self, places: np.ndarray, coarser: int, finer: int) -> bool:
        """Whether the `coarser` side has clearly more evidence, within a tile of the `finer` around each place."""
        size = np.array(self.image.shape[1::-1])

        def tiles(side: int) -> np.ndarray:
            tile = np.minimum(side, size)
            corners = ((places[:, :2] + places[:, 2:] - tile) // 2).clip(0, size - tile)
            return np.hstack([corners, corners + tile])

        def evidence(side: int) -> float:
            each = zip(self.look(tiles(side), side), tiles(side), tiles(finer), strict=True)
            return sum(self._evidence(found, side) @ _weights(found, tile, within) for found, tile, within in each)

        return evidence(coarser) > 1.2 * evidence(finer)

    def _places(self, side: int) -> np.ndarray:
        """(N, 4) windows that cover the image, in a seeded random order in which those with more contrast lead."""
        height, width = self.image.shape[:2]
        places = windows(width, height, side, overlap=0)
        columns, rows = (len(np.unique(places[:, axis])) for axis in (0, 1))
        small = cv2.resize(self.image, (columns * _CELL, rows * _CELL), interpolation=cv2.INTER_AREA)
        contrast = cv2.Laplacian(small, cv2.CV_32F).reshape(rows, _CELL, columns, -1).var(axis=(1, 3)).ravel()
        return places[np.argsort(np.random.default_rng(0).exponential(size=len(places)) / (contrast + 1e-3))]


def _confidence(found: Detections) -> np.ndarray:
    return ((found.scores - _NOISE).clip(min=0) / (1 - _NOISE)) ** 2


def _weights(found: Detections, window: np.ndarray, part: np.ndarray) -> np.ndarray:
    """(N,) for the detections in a `window`: the share of each that lies in a `part` of it, and less if it is cut."""
    is_cut = (np.abs(found.boxes - window) < 0.02 * (window[2:] - window[:2]).max()).any(axis=1)
    return intersections(found.boxes, part[None])[:, 0] / areas(found.boxes).clip(min=1e-6) * np.where(is_cut, _CUT, 1)
