"""Telling labels that a person has reviewed from those that are as a model wrote them."""

import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from cst_d2.datasets.labels import Labels, Record, read_lines
from cst_d2.structures.dataset import Annotation, as_arrays
from cst_d2.utils.digests import digest, file_digest
from cst_d2.utils.output_folders import output_around

UNREVIEWED = "model-labelled"  # the tag that each image has in CVAT until a person deletes it
_LIST = ".model_labelled"  # in an output folder: a line for each label file


class Reviewed(Record):
    """The label file says that a person has finished this image, so without a box it shows no object."""


def reviewed_images(labels: Labels) -> set[str]:
    """The image files of such records, unless a shape in them could not be read."""
    return {str(record.file) for record in labels.records if isinstance(record, Reviewed) and not record.problems}


def sealed(boxes: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """The (N, 4) corners with a checksum of all boxes and their class `names` in place of the hundredths of a pixel.

    Coordinates are all that each of CVAT's export formats keeps. The order of the boxes does not matter.
    """
    tenths = (np.round(100 * boxes.astype(float)).astype(int) // 10).tolist()
    whole = digest(sorted(zip(tenths, names, strict=True)))
    digits = [[*hashlib.sha256(f"{whole}{box}".encode()).digest()[:4]] for box in tenths]
    return (10 * np.reshape(tenths, (-1, 4)) + np.reshape(digits, (-1, 4)) % 10) / 100


def is_sealed(labels: Sequence[Annotation], classes: Sequence[str]) -> bool:
    """Whether no box was added, deleted, moved or given another class since `sealed`. True if there is none."""
    boxes, categories = as_arrays(tuple(labels))
    names = [classes[each] for each in categories]
    return bool((np.abs(boxes) < 1e9).all() and np.allclose(sealed(boxes, names), boxes, rtol=0, atol=0.005))


def _line(out: Path, file: Path) -> str:
    """A JSON file names its images itself, so a copy of it is the same labels."""
    return digest([file.relative_to(out).as_posix() * (file.suffix != ".json"), file_digest(file)])[:32]


def mark_model_labelled(out: Path, file: Path) -> None:
    """Note that a model wrote the label `file`, which lies in the output folder `out`."""
    with (out / _LIST).open("a") as listing:
        listing.write(f"{_line(out, file)}\n")


def untouched_images(labels: Labels) -> set[str]:
    """The image files whose label file is as a model wrote it."""
    if not ((out := output_around(labels.path)) and (out / _LIST).exists()):
        return set()
    lines = set(read_lines(out / _LIST))
    is_untouched = cache(lambda file: file.is_relative_to(out) and _line(out, file) in lines)
    return {str(record.file) for record in labels.records if record.file and is_untouched(record.source)}
