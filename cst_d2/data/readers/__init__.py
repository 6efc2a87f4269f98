"""Reading users' own data: COCO, YOLO, Pascal VOC and LabelMe labels, and bare folders of images.

No library is used: labelformat 0.1.17, globox 2.9.0 and supervision 0.34.3 all fail on a COCO mask without a box, and
the first two on YOLO files with a byte order mark, scores and outlines.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from cst_d2.data.readers.assemble import assemble
from cst_d2.data.readers.formats import identify
from cst_d2.data.readers.labels import Labels, Record
from cst_d2.data.readers.paths import IMAGE_SUFFIXES, absolute, find_images
from cst_d2.data.readers.yolo import SPLIT_NAMES
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.errors import UserError

__all__ = [
    "find_images",
    "list_splits",
    "read_labels",
    "read_named_split",
    "read_split",
    "read_unlabeled",
    "with_images",
]


def read_labels(
    path: str | Path, *, split: str | None = None, images: Path | None = None, decode: bool = True
) -> Dataset:
    """Without `split`, the whole file or folder; of a data.yaml, its train split.

    What cannot be used is left out and named in the data set's `problems`. Unless `decode`, only the images' headers
    are read, so a truncated image passes.
    """
    return with_images(identify(path).read(split, images), decode=decode)


def list_splits(path: str | Path) -> list[str]:
    return identify(path).splits()


def read_split(path: Path, preferred: tuple[str, ...], images: Path | None = None) -> tuple[str | None, Dataset]:
    """The first of the `preferred` splits that the data has, by its own lists or by folder; or else all of it."""
    splits = list_splits(path)
    name = next((name for name in preferred if name in splits), None)
    dataset = read_labels(path, split=name, images=images)
    if splits or not path.is_dir():
        return name, dataset
    depth, groups = len(path.resolve().parts), defaultdict(list)
    for sample in dataset.samples:
        folders = (SPLIT_NAMES.get(part.lower()) for part in Path(sample.file).parent.resolve().parts[depth:])
        groups[next(filter(None, folders), "train")].append(sample)
    name = next((name for name in preferred if name in groups and len(groups) > 1), None)
    return name, replace(dataset, samples=groups[name]) if name else dataset


def read_named_split(path: Path, split: str | None, default: tuple[str, ...], images: Path | None) -> Dataset:
    """The split that the user named, which must exist; otherwise as `read_split`."""
    found, dataset = read_split(path, (split,) if split else default, images)
    if split and found != split:
        raise UserError(f"{path} has no split named {split}.")
    return dataset


def read_unlabeled(path: str | Path) -> Dataset:
    """Every image in a folder, or the images that a label file names.

    A folder with a data.yaml stands for its train split, as it does for labelled data: the others are for scoring.
    """
    place = absolute(path)
    if (place / "data.yaml").is_file() or (place.is_file() and place.suffix.lower() not in IMAGE_SUFFIXES):
        labels = identify(path).read(None, None)
        records = [Record(record.source, record.name, record.file) for record in labels.records]
    else:
        records = [Record(file, str(file), file) for file in find_images([Path(path)])]
    return with_images(Labels(place, records=records), decode=True)


def with_images(labels: Labels, *, decode: bool) -> Dataset:
    if not labels.records:
        hint = f": {labels.problems[0].message}. Name their folder with --images" if labels.problems else ""
        raise UserError(f"{labels.path} has no images{hint}.")
    if not any(record.file for record in labels.records):
        raise UserError(
            f"None of the {len(labels.records):,} images of {labels.path} was found, such as {labels.records[0].name}. "
            "Name their folder with --images."
        )
    dataset = assemble(labels, decode=decode)
    if not dataset.samples:
        problem = dataset.problems[len(labels.problems)]
        raise UserError(f"None of the images of {labels.path} can be used. {problem.file}: {problem.message}.")
    return dataset
