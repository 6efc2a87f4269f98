"""From a user's files to labelled, unlabelled and validation images that have nothing in common."""

import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cst_d2.datasets.classes import align_classes
from cst_d2.datasets.inputs import Paths, TrainingInputs, as_paths, read_inputs
from cst_d2.datasets.unfinished import set_aside_unfinished
from cst_d2.runs.history import History, inherited_history
from cst_d2.splitting.holdout import HoldOut, choose_validation, divide
from cst_d2.splitting.identity import Identity, find_copies, identities, shared_images
from cst_d2.splitting.leaks import Leak, find_leaks, is_interleaved
from cst_d2.splitting.overlaps import forget_features
from cst_d2.splitting.series import require_matching_pattern
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)

_MOST_LISTED = 5  # files in one warning
_CAUSES = {
    "copy": "{role} images are also in the {held} set, and are not trained on",
    "overlap": "{role} images share pixels with a {held} image, and are left out",
    "source": "{role} images come from the same photo, video or picture as a {held} image, and are left out",
}


@dataclass
class Selection:
    """The images of a run, by their role.

    Attributes:
        labeled: The images to train on with their labels.
        unlabeled: Those to train on without.
        val: Those to validate on.
        left_out: From the file of each other image to the cause that was reported.
    """

    labeled: Dataset
    unlabeled: Dataset
    val: Dataset
    left_out: dict[str, str] = field(default_factory=dict)


def select_images(
    labeled: Paths,
    unlabeled: Paths = None,
    val: str | Path | None = None,
    *,
    images: str | Path | None = None,
    count: int | None = None,
    seed: int = 0,
    empty_is_background: bool = False,
    empty_is_unlabeled: bool = False,
    held_out: float | None = None,
    group: str | None = None,
    weights: Iterable[str | Path] = (),
    held_before: Callable[[Dataset], Collection[str]] | None = None,
) -> Selection:
    """Reads a user's data, merges it, and keeps all that would give away the validation images out of training.

    Args:
        labeled: Label files or folders.
        unlabeled: Folders, images or videos.
        val: Labels to validate on. Without them, the `val` splits of `labeled` serve, or else images are held out.
        images: A folder in which to look for the images that the labels name.
        count: If given, only so many images keep their labels, and the others count as unlabelled.
        seed: Decides which images those are, and nothing else.
        empty_is_background: Trust that every image without boxes shows no object.
        empty_is_unlabeled: Take every image without boxes for one that is not labelled yet.
        held_out: The share of the labelled images to hold out, if there is no validation set.
        group: A regular expression. Images whose paths give the same match are never parted.
        weights: The checkpoints or runs that training starts from. What they trained on is not validated on.
        held_before: Gets the labelled images, and may name the files to hold out in place of a new choice.
    """
    inputs = set_aside_unfinished(
        read_inputs(labeled, unlabeled, val, images),
        empty_is_background=empty_is_background,
        empty_is_unlabeled=empty_is_unlabeled,
    )
    require_matching_pattern([sample.file for dataset in inputs.datasets() for sample in dataset.samples], group)
    sorter = _Sorter(inputs, inherited_history(weights), group)
    if not _has_boxes(sorter.train):
        raise UserError(f"{' + '.join(map(str, as_paths(labeled)))} has no box to train on.")
    if sorter.val.samples and not _has_boxes(sorter.val):
        raise UserError(f"The validation set in {sorter.val.name} has no box to score against.")

    try:
        for test in inputs.test:
            sorter.spare_test_split(test)
        if sorter.val.samples:
            sorter.settle_given_validation(keep_earlier=not val)
        if not sorter.val.samples and not inputs.only_model_labels:
            sorter.hold_out(held_out or None, set(held_before(sorter.train)) if held_before else set())
    finally:
        forget_features()
    sorter.drop_labeled_from_pool()
    sorter.log_validation()

    train, pool = sorter.train, sorter.pool
    if count is not None:
        train, hidden = _keep_labels(train, count, seed)
        pool = replace(pool, samples=hidden + pool.samples)
    _warn_of_absent_classes(train, "No training image has a box of these classes, so they cannot be learned: %s")
    _warn_of_absent_classes(sorter.val, "No validation image has a box of these classes, so they are not scored: %s")
    used = {sample.file for dataset in (train, pool, sorter.val) for sample in dataset.samples}
    left_out = {file: cause for file, cause in sorter.left_out.items() if file not in used}
    return Selection(train, pool, sorter.val, left_out)


class _Sorter:
    """Merges the user's data sets into `train`, `pool` and `val`, and then takes the leaks out of them step by step.

    Every image that is taken out goes through `_drop`, which reports it and notes the cause in `left_out`.
    """

    def __init__(self, inputs: TrainingInputs, history: History, group: str | None) -> None:
        self._history, self._group = history, group
        self._whole_sources = True
        problems = [problem for dataset in inputs.datasets() for problem in dataset.problems]
        self.left_out = inputs.unused | {file: problem.message for problem in problems for file in problem.images}

        classes = inputs.labeled[0].classes
        for dataset in filter(None, (*inputs.labeled, *inputs.own_val, inputs.val)):
            classes = align_classes(dataset, classes).classes
        self.train = self.pool = self.val = replace(inputs.labeled[0], classes=classes, samples=[], problems=[])
        for dataset in inputs.unlabeled:
            self.pool = self._union(
                self.pool, dataset, f"unlabelled images are in {dataset.name} too, and are used once"
            )
        for dataset, own_val in zip(inputs.labeled, inputs.own_val, strict=True):
            self._add_labeled(align_classes(dataset, classes), align_classes(own_val, classes) if own_val else None)
        if inputs.val:
            self.val = align_classes(inputs.val, classes)

    def spare_test_split(self, test: Dataset) -> None:
        """Keeps a test split's sources out of training, or at least its pixels, unless little would be left."""
        for whole_sources in (True, False):
            leaks = self._find_leaks(identities(test), whole_sources=whole_sources)
            if _keeps_share(self.train, leaks, 0.5 if whole_sources else 0.25):
                self._drop_leaks(leaks, "test")
                return
        logger.warning("The test split of %s overlaps most training images, so it is not held out.", test.name)

    def settle_given_validation(self, *, keep_earlier: bool) -> None:
        """Keeps the given validation images apart from training. If that costs too much, puts them aside.

        Args:
            keep_earlier: Whether the last run's validation images join them, if they are among the labelled ones.
        """
        self._drop_validation_given_away()
        if not self.val.samples:
            return
        if keep_earlier:
            own = identities(self.train)
            files = find_copies(self._history.val, own).keys() - find_copies(self._history.trained, own).keys()
            self.train, earlier = divide(self.train, files)
            self.val = replace(self.val, samples=self.val.samples + earlier.samples)

        leaks = self._leaks_of_given_validation()
        if leaks is None:
            cause = "validation images leave too little to train on or to score, so a new validation set is held out"
            self.val = self._drop(self.val, {sample.file: sample.file for sample in self.val.samples}, cause)
        else:
            self._drop_leaks(leaks, "validation")

    def hold_out(self, share: float | None, earlier_files: set[str]) -> None:
        """Moves the `earlier_files`, or else a new choice of labelled images, into the validation set."""
        chosen = self._choose(self.train, share)
        self.train, self.val = divide(self.train, earlier_files or chosen.files)
        if earlier_files and earlier_files != chosen.files:
            chosen = HoldOut(earlier_files, self._find_leaks(identities(self.val), whole_sources=True))
        if self.val.samples:
            logger.info("%d labelled images are held out for validation.", len(self.val.samples))
        self._whole_sources = chosen.whole_sources
        self._drop_leaks(chosen.leaks, "validation")

    def drop_labeled_from_pool(self) -> None:
        """Uses a picture that is both labelled and unlabelled only with its labels."""
        cause = "unlabelled images are also in the labelled set, and are used only there"
        self.pool = self._drop(self.pool, shared_images(self.train, self.pool), cause)

    def log_validation(self) -> None:
        """Says what the scores will be worth."""
        if not self.val.samples:
            logger.warning("The run will have no scores: too few labelled images are left that could be held out.")
        elif not self._whole_sources:
            logger.warning(
                "Training and validation have to share a video or picture, so the scores only tell how well the "
                "detector does on its other parts. To learn more, give images from elsewhere as --val."
            )
        earlier = self._history.val
        kept = find_copies(identities(self.val), earlier)
        if kept:
            logger.info("%d of the earlier run's %d validation images are validated on again.", len(kept), len(earlier))

    def _add_labeled(self, dataset: Dataset, own_val: Dataset | None) -> None:
        """Adds a data set. Where two label one picture, the later labels count, and a validation image stays one."""
        cause = f"images are labelled again in {dataset.name}, whose labels count"
        self.train = self._union(self.train, dataset, cause)
        relabeled = shared_images(dataset, self.val, turned=False)
        if relabeled:
            self.train, newer = divide(self.train, set(relabeled.values()))
            unchanged = self._drop(self.val, relabeled, f"validation {cause}")
            self.val = replace(self.val, samples=unchanged.samples + newer.samples)
        if own_val:
            self.val = self._union(self.val, own_val, f"validation {cause}")

    def _union(self, earlier: Dataset, later: Dataset, cause: str) -> Dataset:
        """Joins two sets with the same classes, less the pictures of `earlier` that `later` has the same way up."""
        if not earlier.samples:
            return later
        kept = self._drop(earlier, shared_images(later, earlier, turned=False), cause)
        return replace(earlier, name=f"{earlier.name} + {later.name}", samples=kept.samples + later.samples)

    def _drop_validation_given_away(self) -> None:
        """Drops the validation images that an ancestor has seen. The last run's own stay, unless it trained on them."""
        trained, images = self._history.trained, identities(self.val)
        earlier = find_copies(self._history.val, images)
        leaks = find_leaks(trained, [image for image in images if image.file not in earlier], group=self._group)
        # With the labelled images in the search, originals that have moved are compared in detail at their new place.
        copies = find_copies(trained, images + identities(self.train))
        seen = {file: leak.known_file for file, leak in leaks.items() if leak.kind != "copy"}
        seen |= {image.file: copies[image.file].original.file for image in images if image.file in copies}
        cause = "validation images are not scored, as an earlier run trained on their source"
        self.val = self._drop(self.val, seen, cause)

    def _leaks_of_given_validation(self) -> dict[str, Leak] | None:
        """Returns what to leave out so that the given validation set can stand; None if a new one would be better."""
        if not _has_boxes(self.val):
            return None
        held = identities(self.val)
        distinct = divide(self.train, set(shared_images(self.val, self.train)))[0]
        if self._history.val and len(find_copies(self._history.val, held)) == len(held):
            return self._leaks_of_earlier_validation(held)
        if is_interleaved(held, identities(distinct)):
            return None
        leaks = self._find_leaks(held, whole_sources=True)
        if _keeps_share(distinct, leaks, 0.5):
            return leaks

        leaks = self._find_leaks(held, whole_sources=False)
        if not _keeps_share(distinct, leaks, 0.5):
            return None
        alternative = self._choose(distinct, None)
        if alternative.files and alternative.whole_sources:
            return None
        self._whole_sources = False
        return leaks

    def _leaks_of_earlier_validation(self, held: list[Identity]) -> dict[str, Leak] | None:
        """Returns the new images that leak the last run's validation set, which stands so that scores compare."""
        trained_before = find_copies(self._history.trained, identities(self.train) + identities(self.pool))
        leaks = self._find_leaks(held, whole_sources=True)
        self._whole_sources = leaks.keys().isdisjoint(trained_before) and _keeps_share(self.train, leaks, 0.5)
        if not self._whole_sources:
            leaks = self._find_leaks(held, whole_sources=False)
        leaks = {file: leak for file, leak in leaks.items() if file not in trained_before}
        return leaks if _keeps_share(self.train, leaks, 0) else None

    def _choose(self, labeled: Dataset, share: float | None) -> HoldOut:
        return choose_validation(
            labeled,
            share,
            unlabeled=identities(self.pool),
            trained=self._history.trained,
            validated=self._history.val,
            group=self._group,
        )

    def _find_leaks(self, held: list[Identity], *, whole_sources: bool) -> dict[str, Leak]:
        others = identities(self.train) + identities(self.pool)
        return find_leaks(held, others, whole_sources=whole_sources, group=self._group)

    def _drop_leaks(self, leaks: dict[str, Leak], held_name: str) -> None:
        """Takes the leaks out of `train` and `pool`, with one warning for each role and cause."""

        def without_leaks(dataset: Dataset, role: str) -> Dataset:
            for kind, cause in _CAUSES.items():
                files = [sample.file for sample in dataset.samples if sample.file in leaks]
                twins = {file: leaks[file].known_file for file in files if leaks[file].kind == kind}
                dataset = self._drop(dataset, twins, cause.format(role=role, held=held_name))
            return dataset

        self.train = without_leaks(self.train, "labelled")
        self.pool = without_leaks(self.pool, "unlabelled")

    def _drop(self, dataset: Dataset, twins: dict[str, str], cause: str) -> Dataset:
        """Returns the data set without the files in `twins`, which maps each to the file that a warning points to."""
        if twins:
            lines = [file if file == twin else f"{file} (see {twin})" for file, twin in twins.items()]
            if len(lines) > _MOST_LISTED:
                lines[_MOST_LISTED:] = ["..."]
            logger.warning("%d %s:\n  %s", len(twins), cause, "\n  ".join(lines))
        self.left_out |= dict.fromkeys(twins, cause)
        return divide(dataset, set(twins))[0]


def _has_boxes(dataset: Dataset) -> bool:
    return any(sample.objects for sample in dataset.samples)


def _keeps_share(dataset: Dataset, leaks: Collection[str], share: float) -> bool:
    """Tests whether some boxes, and at least this share of the images, remain without the leaks."""
    rest = divide(dataset, set(leaks))[0]
    return _has_boxes(rest) and len(rest.samples) >= share * len(dataset.samples)


def _warn_of_absent_classes(dataset: Dataset, message: str) -> None:
    shown = {label.category for sample in dataset.samples for label in sample.objects}
    absent = [name for category, name in enumerate(dataset.classes) if category not in shown]
    if dataset.samples and absent:
        logger.warning(message, ", ".join(absent))


def _keep_labels(dataset: Dataset, count: int, seed: int) -> tuple[Dataset, list[Sample]]:
    """Returns `count` images with boxes, drawn by the seed, and the others without their labels."""
    candidates = [index for index, sample in enumerate(dataset.samples) if sample.objects]
    if not 1 <= count <= len(candidates):
        raise UserError(f"--labeled-count must be between 1 and {len(candidates)}, the training images with boxes.")
    kept = set(np.random.RandomState(seed).permutation(candidates)[:count].tolist())
    hidden = [sample.without_labels() for index, sample in enumerate(dataset.samples) if index not in kept]
    return replace(dataset, samples=[dataset.samples[index] for index in sorted(kept)]), hidden
