"""Telling labels that a person has reviewed from those that are as a model wrote them."""

from functools import cache
from pathlib import Path

from cst_d2.data.readers.labels import Labels, Record, read_lines
from cst_d2.data.readers.paths import output_around
from cst_d2.utils.digests import digest, file_digest

_LIST = ".model_labelled"  # in an output folder: a line for each label file


class Reviewed(Record):
    """The label file says that a person has finished this image, so without a box it shows no object."""


def reviewed_images(labels: Labels) -> set[str]:
    """The image files of such records, unless a shape in them could not be read."""
    return {str(record.file) for record in labels.records if isinstance(record, Reviewed) and not record.problems}


def _line(out: Path, file: Path) -> str:
    return digest([file.relative_to(out).as_posix(), file_digest(file)])[:32]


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
