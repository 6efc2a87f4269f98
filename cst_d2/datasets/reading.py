"""Reads one split of a user's labels, or a folder of unlabelled images, as a data set.

No library is used: labelformat 0.1.17, globox 2.9.0 and supervision 0.34.3 all fail on a COCO mask without a box, and
the first two on YOLO files with a byte order mark, scores and outlines.
"""

import logging
from pathlib import Path

from cst_d2.datasets.assemble import assemble
from cst_d2.datasets.classes import align_classes
from cst_d2.datasets.labels import Labels
from cst_d2.datasets.paths import absolute
from cst_d2.datasets.recognize import identify, named_split
from cst_d2.datasets.review import UNREVIEWED, without_model_labels
from cst_d2.datasets.split_names import SCORING, TRAINING, mentioned_split
from cst_d2.datasets.unlabeled import training_images
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


def list_splits(path: str | Path, images: Path | None = None) -> list[str]:
    """Returns the names of the splits that have images. The usual ones are spelt train, trainval, val and test."""
    source = identify(path)
    return [] if source.is_one_split else source.read(images).splits()


def read_labels(
    path: str | Path, *, split: str | None = None, images: Path | None = None, decode: bool = True
) -> Dataset:
    """Reads labels of any format, and checks them against their images.

    Args:
        path: A label file, or a folder that holds labels.
        split: The split to read. By default everything is read, but of a data.yaml only its train split.
        images: A folder in which to look for the images first.
        decode: Decode every image to its end. Otherwise only headers are read, and a truncated image passes.

    Returns:
        The data set. What cannot be used is left out, and is named in its `problems`.
    """
    source = identify(path)
    labels = source.read(images)
    if not split and source.format == "yolo":
        split = "train"
    if split and labels.records:
        labels = labels.only(named_split(labels, split))
    return with_images(labels, decode=decode)


def read_named_split(
    path: Path, split: str | None, default: tuple[str, ...], images: Path | None, *, decode: bool = True
) -> Dataset:
    """Reads the split that `select_split` chooses by `split` and `default`. The rest is as in `read_labels`."""
    labels = identify(path).read(images)
    return with_images(select_split(labels, split, default), decode=decode)


def read_truth(path: Path, split: str | None, images: Path | None) -> Dataset:
    """Reads labels to score against: the `split`, or else val or test, less the images that only a model labelled."""
    dataset = read_named_split(path, split, SCORING, images)
    return without_model_labels(without_review_tag(dataset))


def read_unlabeled(path: str | Path, *, videos: bool = True) -> Dataset:
    """Reads the images of a folder or label file that may be trained on without labels. See `training_images`."""
    return with_images(training_images(absolute(path), videos=videos), decode=True)


def select_split(labels: Labels, split: str | None, default: tuple[str, ...]) -> Labels:
    """Chooses the records of one split.

    Args:
        labels: A whole data set.
        split: The split that the user named, if any.
        default: The splits to try otherwise, in order.

    Returns:
        That split, or all of a data set that has neither one of `default` nor a val or test split.

    Raises:
        UserError: If the split is not there. One that is stated but missing is never replaced by another.
    """
    if not labels.records:
        return labels
    if split:
        return labels.only(named_split(labels, split))
    present = labels.splits()
    stated = {*present, *labels.missing}
    name = next((name for name in default if name in stated), None)
    has_scoring_split = any(mentioned_split(name) in SCORING for name in stated)
    if name is None and not has_scoring_split:
        if any(name in TRAINING for name in present):
            logger.warning("%s has no %s split, so its train split is used.", labels.path, " or ".join(default))
        return labels
    chosen = labels.only(named_split(labels, name or default[0]))
    if len(present) > 1:
        logger.info("Using the %s split of %s.", name, labels.path)
    return chosen


def with_images(labels: Labels, *, decode: bool) -> Dataset:
    """Makes a data set of `labels` as `assemble` does, but raises a UserError if it has no usable image."""
    if not labels.records:
        cause = f": {labels.problems[0].message}" if labels.problems else ""
        advice = " Name their folder with --images." if labels.missing else ""
        raise UserError(f"{labels.path} has no images{cause}.{advice}")
    if not any(record.file for record in labels.records):
        first = labels.records[0]
        embedded = [problem for problem in first.problems if "imageData" in problem.message]  # in a LabelMe file
        cause = f" {embedded[0].file} {embedded[0].message}." if embedded else ""
        raise UserError(
            f"None of the {len(labels.records):,} images of {labels.path} was found, such as {first.name}. "
            f"Name their folder with --images.{cause}"
        )
    dataset = assemble(labels, decode=decode)
    if not dataset.samples:
        problem = next(problem for problem in reversed(dataset.problems) if problem.images)
        raise UserError(f"None of the images of {labels.path} can be used. {problem.file}: {problem.message}.")
    return dataset


def without_review_tag(dataset: Dataset) -> Dataset:
    """Returns `dataset` without the class that CVAT's COCO, YOLO and VOC exports make of our tag."""
    if UNREVIEWED not in dataset.classes:
        return dataset
    return align_classes(dataset, [name for name in dataset.classes if name != UNREVIEWED])
