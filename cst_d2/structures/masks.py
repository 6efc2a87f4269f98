"""An object's outline, which stays encoded: only the part under one box is ever made into pixels."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pycocotools import mask as coco

Rle = dict[str, Any]
"""COCO's compressed run-length code: `size` and `counts`."""


@dataclass(frozen=True, slots=True)
class Polygons:
    parts: tuple[bytes, ...]  # each the 32-bit x, y, x, y, ... of one outline, in the box's units

    @classmethod
    def of(cls, parts: Iterable[Sequence[float]]) -> Polygons | None:
        """None if no part has an area."""
        packed = []
        for part in parts:
            if (values := np.array(part, dtype=float)).size >= 6:
                if not np.abs(values.reshape(-1, 2)).max() < 1e6:  # pycocotools would walk along every edge
                    raise ValueError("an outline has a point that is far outside, or not a number")
                packed.append(values.astype(np.float32).tobytes())
        return cls(tuple(packed)) if packed else None

    def _points(self) -> list[np.ndarray]:
        return [np.frombuffer(part, np.float32).reshape(-1, 2) for part in self.parts]

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> Polygons:
        return replace(self, parts=tuple(move(points).astype(np.float32).tobytes() for points in self._points()))

    def bounds(self, height: int, width: int) -> list[float]:
        """The corners of the box around it, in an image of this size."""
        values = memoryview(b"".join(self.parts)).cast("f")  # NumPy is slower for so few
        xs, ys = sorted(values[::2]), sorted(values[1::2])
        return [xs[0], ys[0], xs[-1], ys[-1]]

    def as_coco(self) -> list[list[float]]:
        return [points.ravel().astype(float).round(3).tolist() for points in self._points()]

    def encoded(self, height: int, width: int) -> Rle:
        return coco.merge(coco.frPyObjects(self.as_coco(), height, width))

    def crop(self, box: Sequence[float], image: tuple[int, int], side: int) -> np.ndarray:
        """(side, side) booleans for what lies under `box`, in an image of this height and width."""
        corner, size = np.array(box[:2]), np.subtract(box[2:], box[:2])
        inside = self.moved(lambda points: ((points - corner) / size * side).clip(-100 * side, 100 * side))
        return coco.decode(inside.encoded(side, side)).astype(bool)


@dataclass(frozen=True, slots=True)
class Runs:
    """Covers the whole image, whatever size that has by now."""

    height: int
    width: int
    counts: str

    @classmethod
    def of(cls, code: Rle) -> Runs:
        """From the compressed or the plain form. pycocotools checks neither."""
        (height, width), counts = map(int, code["size"]), code["counts"]
        if not (height > 0 and width > 0 and height * width < 2**32):
            raise ValueError(f"the mask has the size {height} × {width}")
        if isinstance(counts, bytes):  # as Detectron2's loader leaves it
            counts = counts.decode()
        if isinstance(counts, list) and sum(counts) == height * width and min(counts) >= 0:
            counts = coco.frPyObjects({"size": [height, width], "counts": counts}, height, width)["counts"].decode()
        if isinstance(counts, str) and re.fullmatch(r"([P-o]{0,6}[0-O])+", counts):
            lengths = (runs := cls(height, width, counts))._lengths()
            if lengths.sum() == height * width and lengths.min() >= 0:
                return runs
        raise ValueError("the mask's counts are not a run-length code of its size")

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> Runs:
        return cls(len(pixels), pixels.shape[1], coco.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode())

    def _lengths(self) -> np.ndarray:
        """Each letter holds five bits and a flag that more follow. From the fourth on, numbers are differences."""
        letters = np.frombuffer(self.counts.encode(), np.uint8).astype(np.int64) - 48
        last = np.flatnonzero(letters < 32)
        first = np.concatenate([[0], last[:-1] + 1])
        shifts = 5 * (np.arange(len(letters)) - np.repeat(first, last - first + 1))
        lengths = np.add.reduceat((letters & 31) << shifts, first) - (letters[last] >> 4 << shifts[last] + 5)
        lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
        return lengths

    def bounds(self, height: int, width: int) -> list[float]:
        x, y, wide, high = coco.toBbox(self.as_coco()) * ([width / self.width, height / self.height] * 2)
        return [x, y, x + wide, y + high]

    def as_coco(self) -> Rle:
        return {"size": [self.height, self.width], "counts": self.counts}

    def encoded(self, height: int, width: int) -> Rle:
        if (height, width) == (self.height, self.width):
            return self.as_coco()
        return Runs.from_pixels(self.pixels(height, width)).as_coco()

    def pixels(self, height: int, width: int) -> np.ndarray:
        same = (height, width) == (self.height, self.width)
        return coco.decode(self.as_coco()).view(bool) if same else self._sampled((0, 0, 1, 1), height, width)

    def crop(self, box: Sequence[float], image: tuple[int, int], side: int) -> np.ndarray:
        return self._sampled(np.divide(box, image[::-1] * 2).tolist(), side, side)

    def _sampled(self, box: Sequence[float], height: int, width: int) -> np.ndarray:
        """`box` is in fractions of the image."""
        x, y = (
            ((box[axis] + (np.arange(count) + 0.5) / count * (box[axis + 2] - box[axis])) * size)
            .astype(int)
            .clip(0, size - 1)
            for axis, count, size in ((0, width, self.width), (1, height, self.height))
        )
        return self._lengths().cumsum().searchsorted(x * self.height + y[:, None], side="right") % 2 == 1


Mask = Polygons | Runs


def read_mask(segmentation: Any) -> Mask | None:
    """From a COCO annotation's `segmentation`."""
    if isinstance(segmentation, dict):
        return Runs.of(segmentation)
    parts = segmentation or []
    if not all(isinstance(part, list) and len(part) != 2 for part in parts):  # one outline, of numbers or of points
        parts = [parts]
    return Polygons.of(parts)
