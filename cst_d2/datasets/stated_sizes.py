"""Labels that were drawn on another size or rotation of an image than the upright file has."""

from dataclasses import replace
from enum import Enum

import numpy as np

from cst_d2.datasets.labels import Record
from cst_d2.media.images import Header, read_header
from cst_d2.media.orientation import EXIF_TURNS
from cst_d2.structures.dataset import Annotation
from cst_d2.structures.masks import Polygons, Runs


class Mismatch(Enum):
    """How the size in a label file differs from the image's. Each value says what is done about it."""

    EXIF_IGNORED = "its EXIF rotation is applied to the boxes"
    RESIZED = "the boxes are scaled to it"
    UNEXPLAINED = "the boxes are taken as written and may miss their objects"


def find_mismatch(record: Record, header: Header) -> Mismatch | None:
    """Compares the size that `record` states with the image's. Returns None if they agree or no size is stated."""
    if record.size in ((0, 0), (header.width, header.height)):
        return None
    if EXIF_TURNS[header.orientation].swap_axes and record.size == (header.height, header.width):
        return Mismatch.EXIF_IGNORED
    stated_width, stated_height = record.size
    skew = abs(stated_width * header.height - stated_height * header.width)
    has_same_shape = skew <= max(*record.size, header.width, header.height)  # but for rounding to whole pixels
    return Mismatch.RESIZED if has_same_shape and min(record.size) >= 1 else Mismatch.UNEXPLAINED


def upright_annotations(record: Record, header: Header) -> list[Annotation]:
    """Returns the annotations of `record` in pixels of the upright image that `header` describes."""
    annotations = [annotation for _, annotation in record.annotations]
    if record.relative:
        return [_scaled(annotation, header.width, header.height) for annotation in annotations]
    match find_mismatch(record, header):
        case Mismatch.EXIF_IGNORED:
            return [_turned(annotation, header) for annotation in annotations]
        case Mismatch.RESIZED:
            scale_x, scale_y = header.width / record.size[0], header.height / record.size[1]
            return [_scaled(annotation, scale_x, scale_y) for annotation in annotations]
    return annotations


def as_stated(mask: Runs, record: Record) -> Runs:
    """Brings a mask of the upright image to the size and rotation in which the boxes of `record` are written."""
    if record.size == (mask.width, mask.height):
        return mask
    header = read_header(str(record.file))
    match find_mismatch(record, header):
        case Mismatch.EXIF_IGNORED:
            upright = mask.pixels(mask.height, mask.width).view(np.uint8)
            return Runs.from_pixels(EXIF_TURNS[header.orientation].inverse().apply(upright))
        case Mismatch.RESIZED:
            stated_width, stated_height = record.size
            return Runs.from_pixels(mask.pixels(round(stated_height), round(stated_width)))
    return mask


def _scaled(annotation: Annotation, scale_x: float, scale_y: float) -> Annotation:
    x1, y1, x2, y2 = annotation.box
    # A hundredth of a pixel hides the rounding of YOLO's fractions.
    box = round(x1 * scale_x, 2), round(y1 * scale_y, 2), round(x2 * scale_x, 2), round(y2 * scale_y, 2)
    area = annotation.area and annotation.area * scale_x * scale_y
    mask = annotation.mask
    if isinstance(mask, Polygons):  # a run-length code covers the image at any size
        mask = mask.moved(lambda points: points * (scale_x, scale_y))
    return replace(annotation, box=box, area=area, mask=mask)


def _turned(annotation: Annotation, header: Header) -> Annotation:
    """Turns an annotation upright, for an EXIF orientation that swaps the axes. No other shows in a stated size."""
    turn = EXIF_TURNS[header.orientation]
    is_mirrored = np.array([turn.mirror_x, turn.mirror_y])

    def turn_points(points: np.ndarray) -> np.ndarray:
        swapped = points[:, ::-1]
        return np.where(is_mirrored, (header.width, header.height) - swapped, swapped)

    corners = turn_points(np.reshape(annotation.box, (2, 2)))
    (x1, y1), (x2, y2) = np.where(is_mirrored, corners[::-1], corners).tolist()
    mask = annotation.mask
    if isinstance(mask, Polygons):
        mask = mask.moved(turn_points)
    elif mask:
        stored = mask.pixels(height=header.width, width=header.height).view(np.uint8)
        mask = Runs.from_pixels(turn.apply(stored))
    return replace(annotation, box=(x1, y1, x2, y2), mask=mask)
