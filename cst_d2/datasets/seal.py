"""The mark by which a model's boxes are known in any label format, wherever the file is copied.

Coordinates are all that every format keeps. So the last decimals of an image's boxes are a checksum of all its boxes
and their class names. Adding, deleting, moving or renaming a box breaks that seal, and reordering the boxes does not.

So does rounding. CVAT's YOLO export keeps enough digits only in images of up to about 6,000 pixels a side.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cst_d2.datasets.parsers import class_name
from cst_d2.structures.detections import Detections
from cst_d2.utils.digests import digest


class Precision(NamedTuple):
    """How many `decimals` of a pixel a format keeps, and how many of the last ones are the checksum."""

    decimals: int
    checksum_digits: int


FINE = Precision(decimals=4, checksum_digits=2)
"""Moves a corner by up to 0.01 pixels. A person's single box matches by chance once in 100 million images."""

CVAT = Precision(decimals=2, checksum_digits=1)
"""All that CVAT keeps. A single box matches once in 10,000 images, so it is tested only in projects that we began."""


def seal(
    detections: Detections, classes: Sequence[str], image_size: tuple[int, int], precision: Precision = FINE
) -> Detections:
    """Writes a checksum into the last decimals of one image's detections.

    Args:
        detections: All the detections that are written for the image.
        classes: The class names.
        image_size: The width and height, within which the boxes stay.
        precision: The decimals that the label file will keep.

    Returns:
        The detections with float64 boxes, to be written with at least `precision.decimals` decimals of a pixel.
    """
    checksum_span = 10.0 ** (precision.checksum_digits - precision.decimals)
    boxes = np.minimum(detections.boxes, np.tile(image_size, 2) - checksum_span)
    names = [class_name(classes[category]) for category in detections.classes]
    sealed = list(_with_checksums(_in_units(boxes.tolist(), precision), names, precision))
    return replace(detections, boxes=np.reshape(sealed, (-1, 4)) / 10**precision.decimals)


def has_seal(boxes: Sequence[Sequence[float]], names: Sequence[str], precision: Precision = FINE) -> bool:
    """Tells whether one image's boxes, as corners in pixels, and their class `names` are as `seal` left them.

    An image without boxes passes.
    """
    try:
        if boxes and precision == FINE and not _has_exactly_four_decimals(boxes[0]):
            return False  # which spares nearly all of a person's labels the checksum
        written = _in_units(boxes, precision)
    except ValueError, OverflowError:  # a coordinate is not a number, or is infinite
        return False
    expected = _with_checksums(written, names, precision)
    return all(box == sealed for box, sealed in zip(written, expected, strict=True))


def _has_exactly_four_decimals(box: Sequence[float]) -> bool:
    """Tests whether no coordinate has more than four decimals, and some coordinate has more than two."""
    units = [coordinate * 10**4 for coordinate in box]
    return all(abs(unit - round(unit)) < 0.1 for unit in units) and any(round(unit) % 100 for unit in units)


def _in_units(boxes: Sequence[Sequence[float]], precision: Precision) -> list[list[int]]:
    """Returns the coordinates as whole numbers of the last decimal."""
    scale = 10**precision.decimals
    return [[round(coordinate * scale) for coordinate in box] for box in boxes]


def _with_checksums(boxes: list[list[int]], names: Sequence[str], precision: Precision) -> Iterator[list[int]]:
    """Yields each box with its last digits replaced by a checksum of the leading digits of all boxes."""
    base = 10**precision.checksum_digits
    leading = [[coordinate // base for coordinate in box] for box in boxes]
    image_digest = digest(sorted(zip(leading, names, strict=True)))
    for box in leading:
        checksum = hashlib.sha256(f"{image_digest}{box}".encode()).digest()
        yield [base * coordinate + byte % base for coordinate, byte in zip(box, checksum, strict=False)]
