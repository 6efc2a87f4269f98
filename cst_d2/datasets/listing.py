"""A data set with the names and ids by which prediction files refer to its images and classes."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from operator import mul
from pathlib import Path

from cst_d2.datasets.assemble import assemble
from cst_d2.datasets.check import log_problems
from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.paths import relative_names
from cst_d2.datasets.reading import SCORING, select_split, with_images
from cst_d2.datasets.recognize import identify
from cst_d2.datasets.shapes import enclosing
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.errors import UserError

Id = int | str


@dataclass
class Listing:
    dataset: Dataset
    names: list[str | None]  # one for each sample, as are the ids
    image_ids: list[Id | None]
    is_data: bool = True  # unless it was pieced together from predictions

    @classmethod
    def of(cls, dataset: Dataset) -> Listing:
        """For a format without image ids, a file's stem stands in, as in the results that YOLO and VOC tools write."""
        names = relative_names([sample.file for sample in dataset.samples])
        return cls(dataset, list(names), [as_id(Path(name).stem) for name in names])

    def category_ids(self) -> list[Id]:
        """The file's own id of each class; if its format has none, numbers from 1."""
        own = {name: as_id(key) for key, name in reversed(self.dataset.class_ids.items())}
        numbers = [value for value in own.values() if isinstance(value, int)]
        start = max(numbers, default=0) + 1
        return [own.get(name, start + at) for at, name in enumerate(self.dataset.classes)]


def as_id(text: str) -> Id:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text


def read_listing(path: Path, split: str | None = None, images: Path | None = None) -> Listing:
    """A COCO file's images need not be there: their labels are then taken as written."""
    labels = (source := identify(path)).read(images)
    if source.kind != "coco" or split or source.root.is_dir():  # a named file's ids cover all its images
        labels = select_split(labels, split, SCORING)
    if source.parts and len(files := {record.source for record in labels.records}) == 1:
        return read_listing(files.pop(), None, images)  # each split's file has ids of its own
    listing = _from_coco(labels) if source.kind == "coco" else Listing.of(with_images(labels, decode=True))
    log_problems(listing.dataset)
    return listing


def _from_coco(labels: Labels) -> Listing:
    if not labels.records:
        raise UserError(f"{labels.path} has no images.")
    dataset = assemble(replace(labels, records=[record for record in labels.records if record.file]), decode=False)
    checked = {sample.file: sample for sample in dataset.samples}
    uses = Counter(record.file for record in labels.records)
    dataset.samples = [
        (checked.get(str(record.file)) if uses[record.file] == 1 else None) or _as_written(record)
        for record in labels.records
    ]
    return Listing(dataset, [record.name for record in labels.records], [record.id for record in labels.records])


def _as_written(record: Record) -> Sample:
    scale = record.size * 2 if record.relative else (1,) * 4
    usable = (
        replace(label, box=enclosing(map(mul, label.box, scale, strict=False)))
        for _, label in record.annotations
        if all(map(math.isfinite, label.box)) and label.box[2] > label.box[0] and label.box[3] > label.box[1]
    )
    return Sample(str(record.file or record.name), int(record.size[0]), int(record.size[1]), tuple(usable))
