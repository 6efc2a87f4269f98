"""The mask of a labelled object, as polygons or as a run-length code.

A mask stays encoded, and training turns only the part under one box into pixels. Both kinds have the methods `bounds`,
`as_coco`, `encoded` and `crop`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

Rle = dict[str, Any]
"""COCO's compressed run-length code, with the keys `size` and `counts`."""


@dataclass(frozen=True, slots=True)
class Polygons:
    """An object's outlines, in the units of its box.

    Attributes:
        parts: Each outline as the bytes of float32 x, y, x, y, ..., which take less memory than lists or arrays.
    """

    parts: tuple[bytes, ...]

    @classmethod
    def of(cls, parts: Iterable[Sequence[float]]) -> Polygons | None:
        """Makes a mask of the outlines x, y, x, y, ... that have three points or more. Returns None if none has."""
        packed = []
        for part in parts:
            coordinates = np.array(part, dtype=float)
            if coordinates.size < 6:
                continue
            points = coordinates.reshape(-1, 2)
            if not np.abs(points).max() < 1e6:  # pycocotools would walk along every edge
                raise ValueError("an outline has a point that is far outside, or not a number")
            packed.append(points.astype(np.float32).tobytes())
        return cls(tuple(packed)) if packed else None

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> Polygons:
        """Returns the mask with `move` applied to the (N, 2) points of each outline."""
        return Polygons(tuple(move(points).astype(np.float32).tobytes() for points in self._points()))

    def bounds(self, height: int, width: int) -> list[float]:
        """Returns the corners of the box around the mask. Polygons need not know the image's size."""
        coordinates = memoryview(b"".join(self.parts)).cast("f")  # NumPy is slower for so few
        xs, ys = sorted(coordinates[::2]), sorted(coordinates[1::2])
        return [xs[0], ys[0], xs[-1], ys[-1]]

    def as_coco(self) -> list[list[float]]:
        """Returns the `segmentation` of a COCO annotation."""
        return [points.ravel().astype(float).round(3).tolist() for points in self._points()]

    def encoded(self, height: int, width: int) -> Rle:
        """Returns the run-length code in an image of this size."""
        return coco_mask.merge(coco_mask.frPyObjects(self.as_coco(), height, width))

    def crop(self, box: Sequence[float], image: tuple[int, int], side: int) -> np.ndarray:
        """Returns (side, side) booleans for what lies under `box`, in an `image` of this height and width."""
        top_left, box_size = np.array(box[:2]), np.subtract(box[2:], box[:2])
        reach = 100 * side  # keeps the edges short where the box is tiny
        in_box = self.moved(lambda points: ((points - top_left) / box_size * side).clip(-reach, reach))
        return coco_mask.decode(in_box.encoded(side, side)).astype(bool)

    def _points(self) -> list[np.ndarray]:
        return [np.frombuffer(part, np.float32).reshape(-1, 2) for part in self.parts]


@dataclass(frozen=True, slots=True)
class Runs:
    """A run-length code that covers the whole image, and is stretched with it if the image is resized.

    Attributes:
        height: The height at which it was encoded.
        width: The width at which it was encoded.
        counts: COCO's compressed lengths of the runs, column by column, starting with background.
    """

    height: int
    width: int
    counts: str

    @classmethod
    def of(cls, code: Rle) -> Runs:
        """Makes a mask of COCO's compressed or plain code, and checks it, which pycocotools does not.

        Raises:
            ValueError: If the counts do not fill the size.
        """
        height, width = map(int, code["size"])
        counts = code["counts"]
        if not (height > 0 and width > 0 and height * width < 2**32):
            raise ValueError(f"the mask has the size {height} × {width}")
        if isinstance(counts, list) and sum(counts) == height * width and min(counts) >= 0:
            counts = coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)["counts"]
        if isinstance(counts, bytes):  # as pycocotools and Detectron2's loader leave it
            counts = counts.decode()
        if isinstance(counts, str) and re.fullmatch(r"([P-o]{0,6}[0-O])+", counts):
            runs = cls(height, width, counts)
            lengths = runs._lengths()
            if lengths.sum() == height * width and lengths.min() >= 0:
                return runs
        raise ValueError("the mask's counts are not a run-length code of its size")

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> Runs:
        """Encodes (H, W) booleans, or zeros and ones."""
        height, width = pixels.shape
        code = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
        return cls(height, width, code["counts"].decode())

    def bounds(self, height: int, width: int) -> list[float]:
        """Returns the corners of the box around the mask, in an image of this size."""
        scale_x, scale_y = width / self.width, height / self.height
        x, y, box_width, box_height = coco_mask.toBbox(self.as_coco()) * [scale_x, scale_y, scale_x, scale_y]
        return [x, y, x + box_width, y + box_height]

    def as_coco(self) -> Rle:
        """Returns the `segmentation` of a COCO annotation."""
        return {"size": [self.height, self.width], "counts": self.counts}

    def encoded(self, height: int, width: int) -> Rle:
        """Returns the run-length code in an image of this size."""
        if (height, width) == (self.height, self.width):
            return self.as_coco()
        return Runs.from_pixels(self.pixels(height, width)).as_coco()

    def pixels(self, height: int, width: int) -> np.ndarray:
        """Returns (height, width) booleans for the whole image at this size."""
        if (height, width) == (self.height, self.width):
            return coco_mask.decode(self.as_coco()).view(bool)
        return self._sampled((0, 0, 1, 1), height, width)

    def crop(self, box: Sequence[float], image: tuple[int, int], side: int) -> np.ndarray:
        """Returns (side, side) booleans for what lies under `box`, in an `image` of this height and width."""
        height, width = image
        return self._sampled(np.divide(box, (width, height, width, height)).tolist(), side, side)

    def _sampled(self, box: Sequence[float], height: int, width: int) -> np.ndarray:
        """Looks up a grid of points under `box`, which is in fractions of the image, without decoding the rest."""
        x1, y1, x2, y2 = box
        columns = _cell_centres(x1, x2, width, self.width)
        rows = _cell_centres(y1, y2, height, self.height)
        positions = columns * self.height + rows[:, None]
        run_numbers = self._lengths().cumsum().searchsorted(positions, side="right")
        return run_numbers % 2 == 1

    def _lengths(self) -> np.ndarray:
        """Decompresses `counts`.

        Each letter holds five bits of a signed number, lowest first, and a sixth bit that says more letters follow.
        From the fourth on, a number is the difference from the length two runs earlier.
        """
        letters = np.frombuffer(self.counts.encode(), np.uint8).astype(np.int64) - ord("0")
        last_letters = np.flatnonzero(letters < 32)
        first_letters = np.concatenate([[0], last_letters[:-1] + 1])
        letters_per_number = last_letters - first_letters + 1
        shifts = 5 * (np.arange(len(letters)) - np.repeat(first_letters, letters_per_number))
        unsigned = np.add.reduceat((letters & 31) << shifts, first_letters)
        is_negative = letters[last_letters] >> 4
        lengths = unsigned - (is_negative << (5 * letters_per_number))
        lengths[1::2] = lengths[1::2].cumsum()
        lengths[2::2] = lengths[2::2].cumsum()
        return lengths


def _cell_centres(start: float, end: float, cells: int, pixels: int) -> np.ndarray:
    """Returns the pixel under the centre of each of `cells` equal parts between two fractions of an axis."""
    fractions = start + (np.arange(cells) + 0.5) / cells * (end - start)
    return (fractions * pixels).astype(int).clip(0, pixels - 1)


Mask = Polygons | Runs


def read_mask(segmentation: Any) -> Mask | None:
    """Returns the mask in a COCO annotation's `segmentation`, or None if it has no area."""
    if isinstance(segmentation, dict):
        return Runs.of(segmentation)
    parts = segmentation or []
    is_list_of_outlines = all(isinstance(part, list) and len(part) != 2 for part in parts)
    return Polygons.of(parts if is_list_of_outlines else [parts])  # or it is one outline, of numbers or of points
