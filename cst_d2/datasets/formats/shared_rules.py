"""Rules for labels without a usable box, and for boxes in fractions, that COCO files and tables share."""

from collections.abc import Iterable
from pathlib import Path

from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.shapes import Box

_NOTHING = ("", "empty", "blank", "background", "negative", "none", "nothing", "no finding", "na", "nan")
_LARGEST_FRACTION = 1.01  # which allows for rounding


def means_nothing(name: str) -> bool:
    """Tests whether a class without a box, such as `empty`, says that the image shows no object."""
    return name.strip("_ ").replace("_", " ").lower() in _NOTHING


def leave_out_unboxed(labels: Labels, doubtful: Iterable[Record]) -> None:
    """Removes the records that have no box although they have labels, as their objects would pass for background.

    Args:
        labels: The data set that has the records.
        doubtful: The records that had a label without a box, or one that could not be read.
    """
    unboxed = {id(record): record for record in doubtful if not record.annotations}
    labels.records = [record for record in labels.records if id(record) not in unboxed]
    images = (record.file or Path(record.name) for record in unboxed.values())
    labels.leave_out(images, "images that have a label but no box are left out, as they are not background")


def are_fractions(boxes: Iterable[Box]) -> bool:
    """Tests whether every box lies within the first pixel, which means that they are fractions of their images."""
    return not any(value > _LARGEST_FRACTION for box in boxes for value in box)
