"""From a user's files to labelled, unlabelled and validation images that have nothing in common."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cst_d2.data.check import format_summary, log_problems, summarize
from cst_d2.data.classes import align_classes
from cst_d2.data.identity import shared_images
from cst_d2.data.readers import read_split, read_unlabeled
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
_HELD_OUT_SHARE, _HELD_OUT_MOST = 0.2, 500


@dataclass
class Selection:
    labeled: Dataset
    unlabeled: Dataset
    val: Dataset


def _reported(role: str, dataset: Dataset) -> Dataset:
    logger.info("%s: %s\n%s\n", role, dataset.name, format_summary(summarize(dataset)))
    return dataset


def select_images(
    labeled: Path,
    unlabeled: Path | None = None,
    val: Path | None = None,
    *,
    images: Path | None = None,
    count: int | None = None,
    seed: int = 0,
    empty_is_background: bool = False,
    held_out: float | None = None,
) -> Selection:
    """Read and check everything. With `count`, only that many images keep their labels."""
    if unlabeled and not unlabeled.exists():
        raise UserError(f"{unlabeled} does not exist.")
    split, train = read_split(labeled, ("train", "trainval"), images)
    if not any(sample.objects for sample in _reported("Labelled", train).samples):
        raise UserError(f"{labeled} has no box to train on.")
    if unlabeled:
        logger.info("Checking the unlabelled images in %s ...", unlabeled)
    pool = read_unlabeled(unlabeled) if unlabeled else replace(train, samples=[], problems=[])
    log_problems(pool)
    if not empty_is_background:
        train, doubtful = _take_unlabeled(train, pool)
        pool.samples = list({sample.file: sample for sample in doubtful + pool.samples}.values())

    held, given = replace(train, samples=[], problems=[]), None
    if val:
        given = read_split(val, ("val", "test"))[1]
    elif split == "train" and (own := read_split(labeled, ("val",), images))[0]:
        given = own[1]
    if given:
        if not any(sample.objects for sample in _reported("Validation", given).samples):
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
        train, held = hold_out(train, held_out)

    pool = _without(_without(pool, held, "unlabelled", "validation"), train, "unlabelled", "labelled")
    if count is not None:
        train, hidden = _keep_labels(train, count, seed)
        pool = replace(pool, samples=hidden + pool.samples)

    seen = {label.category for sample in train.samples for label in sample.objects}
    if unseen := [name for index, name in enumerate(train.classes) if index not in seen]:
        logger.warning("No training image has a box of these classes, so they cannot be learned: %s", ", ".join(unseen))
    return Selection(train, pool, held)


def _take_unlabeled(train: Dataset, pool: Dataset) -> tuple[Dataset, list[Sample]]:
    """Takes out the images without boxes that may just not be labelled yet; tools export those too.

    Training on objects as background would do far more harm than passing over true background.
    """
    empty = replace(train, samples=[sample for sample in train.samples if not sample.annotations])
    offered = {file for _, file in shared_images(pool, empty)}
    mostly = sum(sample.has_label_file for sample in empty.samples) > len(train.samples) - len(empty.samples)
    doubtful = {s.file: s for s in empty.samples if mostly or not s.has_label_file or s.file in offered}
    if doubtful:
        logger.warning(
            "%d images without boxes count as unlabelled. If they show no object, pass --empty-is-background.",
            len(doubtful),
        )
    rest = [sample for sample in train.samples if sample.file not in doubtful]
    return replace(train, samples=rest), [sample for file, sample in doubtful.items() if file not in offered]


def _without(dataset: Dataset, other: Dataset, role: str, other_role: str) -> Dataset:
    if pairs := shared_images(other, dataset):
        lines = [file if file == twin else f"{file} = {twin}" for twin, file in pairs[:5]]
        heading = f"{len(pairs)} {role} images are also in the {other_role} set, and are used only there:"
        logger.warning("\n  ".join([heading, *lines, *["..."] * (len(pairs) > 5)]))
    shared = {file for _, file in pairs}
    return replace(dataset, samples=[sample for sample in dataset.samples if sample.file not in shared])


def hold_out(dataset: Dataset, share: float | None = None) -> tuple[Dataset, Dataset]:
    """The rest, and a share of the images: never the last that shows a class, and the same for every seed."""
    shown = [{label.category for label in sample.objects} for sample in dataset.samples]
    remaining = Counter(category for categories in shown for category in categories)
    wanted = max(1, round(share * len(shown) if share else min(_HELD_OUT_SHARE * len(shown), _HELD_OUT_MOST)))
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
    taken = set(chosen)
    rest = replace(dataset, samples=[sample for index, sample in enumerate(dataset.samples) if index not in taken])
    return _without(rest, held, "labelled", "validation"), held


def _keep_labels(dataset: Dataset, count: int, seed: int) -> tuple[Dataset, list[Sample]]:
    """`count` images with boxes, and the others without their labels."""
    candidates = [index for index, sample in enumerate(dataset.samples) if sample.objects]
    if not 1 <= count <= len(candidates):
        raise UserError(f"--labeled-count must be between 1 and {len(candidates)}, the training images with boxes.")
    kept = set(np.random.RandomState(seed).permutation(candidates)[:count].tolist())
    hidden = [sample.without_labels() for index, sample in enumerate(dataset.samples) if index not in kept]
    return replace(dataset, samples=[dataset.samples[index] for index in sorted(kept)]), hidden
