"""Reading users' own data: labels in any of the `FORMATS`, and bare folders of images.

No library is used: labelformat 0.1.17, globox 2.9.0 and supervision 0.34.3 all fail on a COCO mask without a box, and
the first two on YOLO files with a byte order mark, scores and outlines.
"""

import logging
from pathlib import Path

from cst_d2.datasets.assemble import assemble
from cst_d2.datasets.labels import Labels
from cst_d2.datasets.paths import absolute, find_images
from cst_d2.datasets.recognize import identify, named_split
from cst_d2.datasets.split_names import SCORING, TRAINING, mentioned_split
from cst_d2.datasets.unlabeled import training_images
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.errors import UserError

__all__ = [
    "SCORING",
    "TRAINING",
    "find_images",
    "list_splits",
    "read_labels",
    "read_named_split",
    "read_unlabeled",
    "select_split",
    "with_images",
]

logger = logging.getLogger(__name__)


def list_splits(path: str | Path, images: Path | None = None) -> list[str]:
    """The splits that have images. Whatever their spelling, the usual ones are train, trainval, val and test."""
    source = identify(path)
    return [] if source.is_one_split else source.read(images).splits()


def read_labels(
    path: str | Path, *, split: str | None = None, images: Path | None = None, decode: bool = True
) -> Dataset:
    """Without `split`, the whole file or folder; of a data.yaml, its train split.

    What cannot be used is left out and named in the data set's `problems`. Unless `decode`, only the images' headers
    are read, so a truncated image passes.
    """
    labels = (source := identify(path)).read(images)
    if labels.records and (split := split or ("train" if source.format == "yolo" else None)):
        labels = labels.only(named_split(labels, split))
    return with_images(labels, decode=decode)


def read_named_split(
    path: Path, split: str | None, default: tuple[str, ...], images: Path | None, *, decode: bool = True
) -> Dataset:
    """The split that the user named, or else the first of `default`. See `select_split`."""
    return with_images(select_split(identify(path).read(images), split, default), decode=decode)


def select_split(labels: Labels, split: str | None, default: tuple[str, ...]) -> Labels:
    """`split`, or else the first of `default`; all of a data set that has no val or test split. Otherwise an error."""
    if not labels.records:
        return labels
    if split:
        return labels.only(named_split(labels, split))
    splits = labels.splits()
    stated = {*splits, *labels.missing}
    name = next((name for name in default if name in stated), None)
    if name is None and not any(mentioned_split(each) in SCORING for each in stated):
        if {*splits} & {*TRAINING}:
            logger.warning("%s has no %s split, so its train split is used.", labels.path, " or ".join(default))
        return labels
    chosen = labels.only(named_split(labels, name or default[0]))  # a missing split is an error, and is not replaced
    if len(splits) > 1:
        logger.info("Using the %s split of %s.", name, labels.path)
    return chosen


def read_unlabeled(path: str | Path, *, videos: bool = True) -> Dataset:
    """The images of a folder or a label file, and sampled frames of `videos`, less any val and test splits."""
    return with_images(training_images(absolute(path), videos=videos), decode=True)


def with_images(labels: Labels, *, decode: bool) -> Dataset:
    """The labels as a data set, which must have a usable image."""
    if not labels.records:
        hint = f": {labels.problems[0].message}" if labels.problems else ""
        raise UserError(
            f"{labels.path} has no images{hint}.{' Name their folder with --images.' * bool(labels.missing)}"
        )
    if not any(record.file for record in labels.records):
        first = labels.records[0]
        causes = "".join(f" {each.file} {each.message}." for each in first.problems[-1:] if "imageData" in each.message)
        raise UserError(
            f"None of the {len(labels.records):,} images of {labels.path} was found, such as {first.name}. "
            f"Name their folder with --images.{causes}"
        )
    dataset = assemble(labels, decode=decode)
    if not dataset.samples:
        problem = next(each for each in reversed(dataset.problems) if each.images)
        raise UserError(f"None of the images of {labels.path} can be used. {problem.file}: {problem.message}.")
    return dataset
