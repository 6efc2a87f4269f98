"""From a user's files to labelled, unlabelled and validation images that have nothing in common."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cst_d2.data.check import align_classes, format_summary, log_problems, shared_images, summarize
from cst_d2.data.dataset import Dataset, Sample
from cst_d2.data.readers import list_splits, read_labels, read_unlabeled
from cst_d2.errors import UserError

logger = logging.getLogger(__name__)
_HELD_OUT_SHARE, _HELD_OUT_MOST = 0.2, 500


@dataclass
class Selection:
    labeled: Dataset
    unlabeled: Dataset
    val: Dataset


def read_split(path: Path, preferred: tuple[str, ...], images: Path | None = None) -> Dataset:
    """The first of the `preferred` splits that the data has, or else all of it."""
    splits = list_splits(path)
    return read_labels(path, split=next((name for name in preferred if name in splits), None), images=images)


def _reported(role: str, dataset: Dataset) -> Dataset:
    logger.info("%s: %s\n%s\n", role, dataset.name, format_summary(summarize(dataset)))
    return dataset


def select_images(
    labeled: Path, unlabeled: Path | None, val: Path | None, images: Path | None, count: int | None, seed: int
) -> Selection:
    """Read and check everything. With `count`, only that many images keep their labels."""
    if unlabeled and not unlabeled.exists():
        raise UserError(f"{unlabeled} does not exist.")
    train = _reported("Labelled", read_split(labeled, ("train", "trainval"), images))
    if not any(sample.objects for sample in train.samples):
        raise UserError(f"{labeled} has no box to train on.")

    bare = [sample for sample in train.samples if not sample.has_label_file]
    if bare:  # training on objects as background would do far more harm than passing over true background
        logger.info("%d images without a label file count as unlabelled; an empty file marks background.", len(bare))
        train = replace(train, samples=[sample for sample in train.samples if sample.has_label_file])

    held = replace(train, samples=[], problems=[])
    if val or {"train", "val"} <= set(list_splits(labeled)):
        given = _reported("Validation", read_split(val or labeled, ("val", "test"), None if val else images))
        if not any(sample.objects for sample in given.samples):
            raise UserError(f"The validation set in {val or labeled} has no box to score against.")
        held = align_classes(given, train.classes)
        train = replace(train, classes=held.classes)
        rest = _without(train, held, "labelled", "validation")
        if any(sample.objects for sample in rest.samples):
            train = rest
        else:
            logger.warning("That leaves nothing to train on, so a new validation set is held out instead.")
            held = replace(held, samples=[])
    if not held.samples:
        train, held = _hold_out(train)

    pool = replace(train, samples=bare, problems=[])
    if unlabeled:
        log_problems(folder := read_unlabeled(unlabeled))
        pool.samples = list({sample.file: sample for sample in bare + folder.samples}.values())
    pool = _without(_without(pool, held, "unlabelled", "validation"), train, "unlabelled", "labelled")
    if count is not None:
        train, hidden = _keep_labels(train, count, seed)
        pool = replace(pool, samples=hidden + pool.samples)

    seen = {label.category for sample in train.samples for label in sample.objects}
    if unseen := [name for index, name in enumerate(train.classes) if index not in seen]:
        logger.warning("No training image has a box of these classes, so they cannot be learned: %s", ", ".join(unseen))
    return Selection(train, pool, held)


def _without(dataset: Dataset, other: Dataset, role: str, other_role: str) -> Dataset:
    if pairs := shared_images(dataset, other):
        lines = [first if first == second else f"{first} = {second}" for first, second in pairs[:5]]
        heading = f"{len(pairs)} {role} images are also in the {other_role} set, and are used only there:"
        logger.warning("\n  ".join([heading, *lines, *["..."] * (len(pairs) > 5)]))
    shared = {first for first, _ in pairs}
    return replace(dataset, samples=[sample for sample in dataset.samples if sample.file not in shared])


def _hold_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """A fifth of the images, never the last that shows a class. The same for every seed, so that runs compare."""
    shown = [{label.category for label in sample.objects} for sample in dataset.samples]
    remaining = Counter(category for categories in shown for category in categories)
    wanted = min(max(1, round(_HELD_OUT_SHARE * len(shown))), _HELD_OUT_MOST)
    chosen: list[int] = []
    for index in np.random.RandomState(0).permutation(len(shown)).tolist():
        scorable = bool(chosen or shown[index])  # the first one must have a box
        if len(chosen) < wanted and scorable and all(remaining[category] > 1 for category in shown[index]):
            chosen.append(index)
            remaining.subtract(shown[index])
    held = replace(dataset, samples=[dataset.samples[index] for index in sorted(chosen)])
    if held.samples:
        logger.info("No validation set was given, so %d labelled images are held out as one.", len(chosen))
    else:
        logger.warning("There are too few labelled images to hold any out. The run will have no scores.")
    rest = replace(dataset, samples=[sample for index, sample in enumerate(dataset.samples) if index not in chosen])
    return _without(rest, held, "labelled", "validation"), held


def _keep_labels(dataset: Dataset, count: int, seed: int) -> tuple[Dataset, list[Sample]]:
    """`count` images with boxes, and the others without their labels."""
    candidates = [index for index, sample in enumerate(dataset.samples) if sample.objects]
    if not 1 <= count <= len(candidates):
        raise UserError(f"--labeled-count must be between 1 and {len(candidates)}, the training images with boxes.")
    kept = set(np.random.RandomState(seed).permutation(candidates)[:count].tolist())
    hidden = [sample.without_labels() for index, sample in enumerate(dataset.samples) if index not in kept]
    return replace(dataset, samples=[dataset.samples[index] for index in sorted(kept)]), hidden
