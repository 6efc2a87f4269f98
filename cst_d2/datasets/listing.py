"""A data set with the names and ids by which prediction files refer to its images and classes."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from cst_d2.datasets.assemble import assemble
from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.paths import relative_names
from cst_d2.datasets.reading import select_split, with_images
from cst_d2.datasets.recognize import identify
from cst_d2.datasets.review import with_states
from cst_d2.datasets.split_names import SCORING
from cst_d2.datasets.summary import log_problems
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.errors import UserError

Id = int | str


@dataclass
class Listing:
    """The images and classes that predictions can be joined to.

    Attributes:
        dataset: The images, with their labels if they have any.
        names: What a prediction file would call each sample.
        image_ids: The id by which a prediction file would refer to each sample.
        is_data: False if the listing was pieced together from predictions, and not read from a data set.
    """

    dataset: Dataset
    names: list[str | None]
    image_ids: list[Id | None]
    is_data: bool = True

    @classmethod
    def of(cls, dataset: Dataset) -> Listing:
        """Lists a data set that has no image ids. Each file's stem stands in, as in YOLO's and VOC's results."""
        names = relative_names([sample.file for sample in dataset.samples])
        return cls(dataset, list(names), [as_id(Path(name).stem) for name in names])

    def category_ids(self) -> list[Id]:
        """Returns the label file's own id of each class. Classes without one get higher numbers, from 1 at least."""
        first_id_of_name = {name: as_id(text) for text, name in reversed(self.dataset.class_ids.items())}
        numbers = [value for value in first_id_of_name.values() if isinstance(value, int)]
        first_free = max(numbers, default=0) + 1
        return [first_id_of_name.get(name, first_free + index) for index, name in enumerate(self.dataset.classes)]


def as_id(text: str) -> Id:
    """Returns `text` as a number if it is a whole one that fits in 64 bits, and otherwise as it is."""
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text


def read_listing(path: Path, split: str | None = None, images: Path | None = None) -> Listing:
    """Reads labels to score or fuse predictions on, and logs their problems.

    Args:
        path: Labels in any format. A COCO file's images need not be there, and its labels are then taken as written.
        split: The split to take. By default that is val or test, but a named COCO file is taken whole.
        images: A folder in which to look for the images first.
    """
    source = identify(path)
    labels = source.read(images)
    is_coco_file = source.kind == "coco"
    if split or not is_coco_file or source.root.is_dir():
        labels = select_split(labels, split, SCORING)
    label_files = {record.source for record in labels.records}
    if source.parts and len(label_files) == 1:
        return read_listing(label_files.pop(), None, images)  # each split's file has ids of its own
    listing = _coco_listing(labels) if is_coco_file else Listing.of(with_images(labels, decode=True))
    log_problems(listing.dataset)
    return listing


def _coco_listing(labels: Labels) -> Listing:
    """Has a sample for every entry of the file's images, whether or not the image is usable."""
    if not labels.records:
        raise UserError(f"{labels.path} has no images.")
    dataset = assemble(replace(labels, records=[record for record in labels.records if record.file]), decode=False)
    records_per_file = Counter(str(record.file) for record in labels.records)
    checked = {sample.file: sample for sample in dataset.samples if records_per_file[sample.file] == 1}
    unchecked = [(record, _as_written(record)) for record in labels.records if str(record.file) not in checked]
    as_written = iter(with_states(labels, unchecked))
    dataset.samples = [checked.get(str(record.file)) or next(as_written) for record in labels.records]
    return Listing(dataset, [record.name for record in labels.records], [record.id for record in labels.records])


def _as_written(record: Record) -> Sample:
    """Returns the record's boxes that have an area, in an image of the stated size."""
    width, height = record.size
    scale_x, scale_y = (width, height) if record.relative else (1, 1)
    annotations = []
    for _, annotation in record.annotations:
        x1, y1, x2, y2 = annotation.box
        if all(map(math.isfinite, annotation.box)) and x2 > x1 and y2 > y1:
            annotations.append(replace(annotation, box=(x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y)))
    return Sample(str(record.file or record.name), int(width), int(height), tuple(annotations))
