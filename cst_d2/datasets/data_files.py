"""Lists the files that a data set consists of, so that a command can refuse to overwrite one."""

from collections.abc import Iterator
from pathlib import Path

from cst_d2.datasets.recognize import identify


def files_of_data(data: Path, images: Path | None) -> Iterator[Path]:
    """Yields the label files and the images of all splits of a data set. Nothing is read until the first is asked for.

    Args:
        data: The labels, as the user names them.
        images: The folder with the images, if they are not in a usual place.
    """
    source = identify(data)
    yield source.path
    labels = source.read(images)
    yield from labels.used
    yield from {record.source for record in labels.records}
    yield from (record.file for record in labels.records if record.file)
