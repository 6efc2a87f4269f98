"""Tells a wide scene, whose objects are lost if it is shrunk, from a close-up that merely has more pixels.

Neither plain rule serves both: whole images lose wide scenes, and tiles lose close-ups. docs/large-images.md has the
measurements, on which the constants here were tuned.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from cst_d2.structures.boxes import areas, box_iou
from cst_d2.structures.detections import Detections
from cst_d2.tiling.geometry import clip_to_window, longer_sides, windows
from cst_d2.tiling.seams import CUT_MARGIN, lie_inside, shares_inside

# Evidence is counted in objects: a sure detection of the usual size counts 1.
_NOISE_SCORE = 0.25  # a detection up to this score counts nothing
_NO_EVIDENCE = 0.04  # less than one box with a score of 0.4
_ENOUGH_NEW_EVIDENCE = 0.7  # from all probes together, to choose tiles
_LEAST_NEW_EVIDENCE = 0.2  # is enough if the whole image shows nothing
_PROBE_NOISE = 0.05  # the evidence that one probe shows by chance, which adds up with the root of their number
_PROMISING_GAIN = 0.03  # new evidence for each probe, to go on probing
_CUT_WEIGHT = 0.4  # of a box that a window's edge cuts, since it may be a part of something large
_REPEAT_IOU = 0.4  # of a box in a probe with one that the whole image showed
_CLEARLY_MORE = 1.2  # times the evidence, to prefer larger tiles

_FEWEST_PROBES, _USUAL_PROBES, _MANY_PROBES, _MOST_PROBES = 2, 4, 12, 32  # four cost as much as one tile
_MUCH_LARGER = 3  # an image that is more tiles long than this gets many probes
_COMPARED_PLACES = 3  # at which two tile sides are compared
_CONTRAST_PIXELS = 32  # a probe is shrunk to this side to measure its contrast

_LEAST_SIZE_SPREAD = 0.35  # the standard deviation of the objects' log size
_TENTH_PERCENTILE = 1.28  # standard deviations below the median


@dataclass(frozen=True)
class ScaleSearch:
    """Chooses the side of an image's tiles, by comparing the detections in the whole image with those in probes.

    A probe is a window half a tile wide, seen at the tile's scale. A detection is evidence for its scale by its score,
    and by how usual its size at that scale was in training.
    """

    image: np.ndarray  # (H, W, 3)
    whole: Detections  # in the whole image
    object_sizes: Sequence[float]  # as in `Tiling`
    look: Callable[[np.ndarray, int], list[Detections]]  # detects in (N, 4) windows, at the scale of tiles of a side

    def choose(self, sides: Sequence[int]) -> int:
        """Returns the best of the tile `sides`, which go from the image's long side down to the learned side."""
        finest = len(sides) - 1
        for index in range(finest, 0, -1):
            # Sides in between are tried only if the objects in the whole image look too small.
            least_usual_size = 1 - 0.6 * sides[index] / sides[0]
            if index < finest and self._relative_object_size >= least_usual_size:
                continue
            places = self._places_with_new_objects(sides[index])
            if places is not None:
                return self._best_side_near(index, sides, places)
        # Probes can miss the few objects of a sparse scene, so an image that shows nothing at all is searched.
        return sides[finest] if self._whole_evidence.sum() < _NO_EVIDENCE else sides[0]

    def beats_whole(self, tiled: Detections, side: int) -> bool:
        """Says whether the joined detections of all tiles of a `side` are as much evidence as the whole image's."""
        return self._evidence(tiled, side).sum() >= self._whole_evidence.sum()

    @property
    def _long_side(self) -> int:
        return max(self.image.shape[:2])

    @cached_property
    def _whole_evidence(self) -> np.ndarray:
        return self._evidence(self.whole, self._long_side)

    @cached_property
    def _relative_object_size(self) -> float:
        """The mean size of the sure objects in the whole image: 1 is as in training, and 0 stands for none."""
        weights = _confidence(self.whole)
        if not weights.any():
            return 0.0
        return math.exp(np.average(self._log_sizes(self.whole, self._long_side), weights=weights))

    def _log_sizes(self, detections: Detections, side: int) -> np.ndarray:
        """Returns (N,) log sizes in a tile of this `side`, where 0 is the median in training."""
        _, median_size = self.object_sizes
        sizes = np.sqrt(areas(detections.boxes)).clip(min=1e-3)
        return np.log(sizes / side / median_size)

    def _evidence(self, detections: Detections, side: int) -> np.ndarray:
        """Returns (N,) values from 0 to 1, for detections in tiles of a `side`. Sizes are taken to be log-normal."""
        small_size, median_size = self.object_sizes
        spread = max(_LEAST_SIZE_SPREAD, math.log(median_size / small_size) / _TENTH_PERCENTILE)
        deviations = self._log_sizes(detections, side) / spread
        if side == self._long_side:  # no object is too large for the whole image
            deviations = deviations.clip(max=0)
        return _confidence(detections) * np.exp(-(deviations**2) / 2)

    def _places_with_new_objects(self, side: int) -> np.ndarray | None:
        """Probes until it is clear whether tiles of a `side` show objects that the whole image does not.

        Returns:
            The (N, 4) windows of the probes that showed most, or None if tiles seem to add nothing.
        """
        probes = self._probe_windows(side // 2)
        fewest = min(len(probes), self._fewest_probes(side))
        most = min(len(probes), _MOST_PROBES)
        needed_gain = min(_ENOUGH_NEW_EVIDENCE, _LEAST_NEW_EVIDENCE + self._whole_evidence.sum())
        gains: list[float] = []
        while sum(gains) < needed_gain + _PROBE_NOISE * math.sqrt(len(gains)):
            if len(gains) >= fewest and (len(gains) >= most or np.mean(gains) < _PROMISING_GAIN):
                return None
            count = max(2, len(gains) // 2)
            next_probes = probes[len(gains) : len(gains) + count]
            for probe, detections in zip(next_probes, self.look(next_probes, side), strict=True):
                gains.append(self._gain(detections, probe, side))
        return probes[np.argsort(gains)[::-1][:_COMPARED_PLACES]]

    def _fewest_probes(self, side: int) -> int:
        """Returns how many probes must show nothing new before tiles of a `side` are given up.

        Few do if the whole image has sure objects of the usual size, and more if those are small or unsure. A much
        larger image always gets many, because a wide scene may hold a few large objects too.
        """
        tiles_across = self._long_side / side
        if tiles_across > _MUCH_LARGER:
            for_size: float = _MANY_PROBES
        else:
            for_size = min(_USUAL_PROBES, _USUAL_PROBES / max(self._relative_object_size, 0.1) ** 3)
        evidence = self._whole_evidence.sum()
        for_doubt = 0.5 * tiles_across / evidence if evidence >= _NO_EVIDENCE else _MANY_PROBES
        return round(max(_FEWEST_PROBES, for_size, for_doubt))

    def _probe_windows(self, probe_side: int) -> np.ndarray:
        """Returns (N, 4) windows that cover the image, in a seeded random order that favours those with contrast."""
        height, width = self.image.shape[:2]
        probes = windows(width, height, probe_side, overlap=0)
        columns = len(np.unique(probes[:, 0]))
        rows = len(np.unique(probes[:, 1]))
        small_size = columns * _CONTRAST_PIXELS, rows * _CONTRAST_PIXELS
        small = cv2.resize(self.image, small_size, interpolation=cv2.INTER_AREA)
        edges = cv2.Laplacian(small, cv2.CV_32F).reshape(rows, _CONTRAST_PIXELS, columns, -1)
        contrasts = edges.var(axis=(1, 3)).ravel()
        waiting_times = np.random.default_rng(0).exponential(size=len(probes)) / (contrasts + 1e-3)
        return probes[np.argsort(waiting_times)]

    def _gain(self, detections: Detections, probe: np.ndarray, side: int) -> float:
        """Returns the evidence in a probe, less that of the whole image's boxes which its own repeat or lie in."""
        repeats = box_iou(detections.boxes, clip_to_window(self.whole.boxes, probe)) > _REPEAT_IOU
        is_explained = repeats | lie_inside(detections.boxes, self.whole.boxes)
        old_evidence = (is_explained * self._whole_evidence).max(axis=1, initial=0)
        new_evidence = (self._evidence(detections, side) - old_evidence).clip(min=0)
        return float(new_evidence @ _weights(detections, probe, probe))

    def _best_side_near(self, index: int, sides: Sequence[int], places: np.ndarray) -> int:
        """Steps from `sides[index]` to smaller and then to larger tiles, while they do better at the `places`."""
        while index < len(sides) - 1 and not self._is_larger_better(places, sides[index], sides[index + 1]):
            index += 1
        while index > 1 and self._is_larger_better(places, sides[index - 1], sides[index]):
            index -= 1
        return sides[index]

    def _is_larger_better(self, places: np.ndarray, larger_side: int, smaller_side: int) -> bool:
        """Says whether larger tiles give clearly more evidence, counted within the smaller tile around each place."""
        counted_areas = self._tiles_around(places, smaller_side)

        def total_evidence(side: int) -> float:
            tiles = self._tiles_around(places, side)
            total = 0.0
            for detections, tile, counted_area in zip(self.look(tiles, side), tiles, counted_areas, strict=True):
                total += self._evidence(detections, side) @ _weights(detections, tile, counted_area)
            return total

        return total_evidence(larger_side) > _CLEARLY_MORE * total_evidence(smaller_side)

    def _tiles_around(self, places: np.ndarray, side: int) -> np.ndarray:
        """Returns (N, 4) tiles that are centred on (N, 4) `places`, as far as the image allows."""
        image_size = np.array([self.image.shape[1], self.image.shape[0]])
        tile_size = np.minimum(side, image_size)
        origins = (places[:, :2] + places[:, 2:] - tile_size) // 2
        origins = origins.clip(0, image_size - tile_size)
        return np.hstack([origins, origins + tile_size])


def _confidence(detections: Detections) -> np.ndarray:
    return ((detections.scores - _NOISE_SCORE).clip(min=0) / (1 - _NOISE_SCORE)) ** 2


def _weights(detections: Detections, window: np.ndarray, counted_area: np.ndarray) -> np.ndarray:
    """Returns (N,) for the detections in a `window`: the share of each within `counted_area`, and less if it is cut."""
    is_cut = (np.abs(detections.boxes - window) < CUT_MARGIN * longer_sides(window)).any(axis=1)
    shares = shares_inside(detections.boxes, counted_area[None])[:, 0]
    return shares * np.where(is_cut, _CUT_WEIGHT, 1)
