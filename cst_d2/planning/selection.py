"""From a user's files to labelled, unlabelled and validation images that have nothing in common."""

import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cst_d2.datasets.classes import align_classes
from cst_d2.datasets.given import AGREEMENT, Given, Paths, as_paths, read_given
from cst_d2.runs.history import History, inherited_history
from cst_d2.splitting.holdout import choose_validation, divide
from cst_d2.splitting.identity import find_copies, find_frames, find_siblings, identities, shared_images
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


@dataclass
class Selection:
    labeled: Dataset
    unlabeled: Dataset
    val: Dataset
    left_out: dict[str, str] = field(default_factory=dict)  # from a file to the cause that was reported


def _has_boxes(dataset: Dataset) -> bool:
    return any(sample.objects for sample in dataset.samples)


def _is_enough(rest: Dataset, whole: Dataset) -> bool:
    return _has_boxes(rest) and 4 * len(rest.samples) >= len(whole.samples)


def select_images(
    labeled: Paths,
    unlabeled: Paths = None,
    val: str | Path | None = None,
    *,
    images: str | Path | None = None,
    count: int | None = None,
    seed: int = 0,
    empty_is_background: bool = False,
    held_out: float | None = None,
    group: str | None = None,
    weights: Iterable[str | Path] = (),
    held_before: Callable[[Dataset], Collection[str]] | None = None,
) -> Selection:
    """Read everything, merge it, and keep the validation images and their sources out of training.

    With `count`, only that many images keep their labels. `held_out` is the share to hold out if no validation set is
    given. `weights` are the checkpoints or runs that training starts from; what they trained on is not validated on.
    `held_before` gets the labelled images, and may name the files to hold out in place of a new choice.
    """
    given, history = read_given(labeled, unlabeled, val, images), inherited_history(weights)
    faulty = {file: p.message for each in given.datasets() for p in each.problems for file in p.images}
    sorter = _Sorter(given.unused | faulty)
    train, held, pool = sorter.merge(given, empty_is_background)
    if not _has_boxes(train):
        raise UserError(f"{' + '.join(map(str, as_paths(labeled)))} has no box to train on.")
    for test in given.test:
        train, pool = sorter.spare(test, train, pool)
    if held.samples and not _has_boxes(held):
        raise UserError(f"The validation set in {held.name} has no box to score against.")
    others = identities(pool) + identities(held)
    held, whole = sorter.usable_validation(train, pool, held, history)

    if held.samples:
        files, apart = (set(), True) if val or not history.val else choose_validation(train, 0, history)
        whole &= apart
    elif not (held_before and (files := set(held_before(train)))):
        files, whole = choose_validation(train, held_out or None, history, others)
    train, chosen = divide(train, files)
    held = replace(held, samples=held.samples + chosen.samples) if held.samples else chosen
    if not _has_boxes(_unrelated(train, pool, held, scenes=whole)):
        train, held = replace(train, samples=train.samples + held.samples), replace(held, samples=[])
    if not held.samples:
        logger.warning("The run will have no scores: too few labelled images are left that could be held out.")
    elif chosen.samples:
        logger.info("%d labelled images are held out for validation.", len(chosen.samples))
    if held.samples and not whole:
        logger.warning(
            "Training and validation have to share a video or picture, so the scores only tell how well the detector "
            "does on its other parts. To learn more, give images from elsewhere as --val."
        )

    if kept := find_copies(identities(held), history.val):
        logger.info("%d of the earlier run's %d validation images are validated on again.", len(kept), len(history.val))

    train, pool = sorter.apart(train, pool, held, "validation", scenes=whole)
    pool = sorter.drop(
        pool, shared_images(train, pool), "unlabelled images are also in the labelled set, and are used only there"
    )
    if count is not None:
        train, hidden = _keep_labels(train, count, seed)
        pool = replace(pool, samples=hidden + pool.samples)
    _name_absent_classes(train, "No training image has a box of these classes, so they cannot be learned: %s")
    _name_absent_classes(held, "No validation image has a box of these classes, so they are not scored: %s")
    used = {sample.file for each in (train, pool, held) for sample in each.samples}
    return Selection(train, pool, held, {file: why for file, why in sorter.left_out.items() if file not in used})


def _name_absent_classes(dataset: Dataset, message: str) -> None:
    seen = {label.category for sample in dataset.samples for label in sample.objects}
    if dataset.samples and (absent := [name for at, name in enumerate(dataset.classes) if at not in seen]):
        logger.warning(message, ", ".join(absent))


def _siblings(held: Dataset, train: Dataset, pool: Dataset, *, scenes: bool) -> dict[str, str]:
    """From files of `train` and `pool` to a sibling in `held`. Even without `scenes`, the pool spares close frames."""
    known = identities(held)
    found = find_siblings(known, identities(train) + identities(pool), scenes=scenes)
    return found if scenes else found | find_frames(known, identities(pool))


def _unrelated(train: Dataset, pool: Dataset, held: Dataset, *, scenes: bool) -> Dataset:
    """What `_Sorter.apart` would leave of `train`."""
    return divide(train, {*shared_images(held, train), *_siblings(held, train, pool, scenes=scenes)})[0]


@dataclass
class _Sorter:
    """Every image that is taken out of a data set goes through `drop`, which reports it."""

    left_out: dict[str, str]

    def drop(self, dataset: Dataset, twins: dict[str, str], cause: str) -> Dataset:
        if twins:
            lines = [file if file == twin else f"{file} (see {twin})" for file, twin in list(twins.items())[:5]]
            logger.warning("%s", "\n  ".join([f"{len(twins)} {cause}:", *lines, *["..."] * (len(twins) > 5)]))
        self.left_out |= dict.fromkeys(twins, cause)
        return divide(dataset, set(twins))[0]

    def apart(
        self, train: Dataset, pool: Dataset, held: Dataset, name: str, *, scenes: bool
    ) -> tuple[Dataset, Dataset]:
        """The labelled and the unlabelled images without the copies and siblings of those in `held`."""
        siblings, kept = _siblings(held, train, pool, scenes=scenes), []
        for role, whole in (("labelled", train), ("unlabelled", pool)):
            cause = f"{role} images are also in the {name} set, and are not trained on"
            rest = self.drop(whole, shared_images(held, whole), cause)
            own = {sample.file: siblings[sample.file] for sample in rest.samples if sample.file in siblings}
            cause = f"{role} images come from the same photo, video or picture as a {name} image, and are left out"
            kept.append(self.drop(rest, own, cause))
        return kept[0], kept[1]

    def spare(self, test: Dataset, train: Dataset, pool: Dataset) -> tuple[Dataset, Dataset]:
        """The labelled and unlabelled images without those of a test split, unless little would be left."""
        for scenes in (True, False):
            if _is_enough(_unrelated(train, pool, test, scenes=scenes), train):
                return self.apart(train, pool, test, "test", scenes=scenes)
        logger.warning("The test split of %s overlaps most training images, so it is not held out.", test.name)
        return train, pool

    def union(self, earlier: Dataset, later: Dataset, cause: str) -> Dataset:
        """Both have the same classes. A mirrored or turned copy is another view, and stays."""
        kept = self.drop(earlier, shared_images(later, earlier, turned=False), cause)
        name = f"{earlier.name} + {later.name}"
        return replace(earlier, name=name, samples=kept.samples + later.samples) if earlier.samples else later

    def merge(self, given: Given, empty_is_background: bool) -> tuple[Dataset, Dataset, Dataset]:
        """The labelled, the validation and the unlabelled images. The first two get the classes of all sets."""
        classes = given.labeled[0].classes
        for each in filter(None, (*given.labeled, *given.own_val, given.val)):
            classes = align_classes(each, classes).classes
        train = held = pool = replace(given.labeled[0], classes=classes, samples=[], problems=[])
        for dataset in given.unlabeled:
            pool = self.union(pool, dataset, f"unlabelled images are in {dataset.name} too, and are used once")
        has_reviewed = any(_has_boxes(divide(*pair)[0]) for pair in zip(given.labeled, given.untouched, strict=True))
        for dataset, own, untouched in zip(given.labeled, given.own_val, given.untouched, strict=True):
            if untouched:
                use = "Those labels are not used." if has_reviewed else f"Nothing else is labelled. {AGREEMENT}"
                logger.warning(
                    "%d images of %s are model-labelled and unchanged. %s", len(untouched), dataset.name, use
                )
            if untouched and has_reviewed:
                (dataset, rest), own = divide(dataset, untouched), own and divide(own, untouched)[0]
                rest = replace(rest, classes=classes, samples=[sample.without_labels() for sample in rest.samples])
                pool = self.union(rest, pool, "model-labelled images are among the unlabelled ones, and are used once")
            dataset = align_classes(dataset, classes)
            if not empty_is_background:
                dataset, pool = self._take_unlabeled(dataset, pool, given.reviewed)
            again = f"images are labelled again in {dataset.name}, whose labels count"
            train = self.union(train, dataset, again)
            if relabeled := shared_images(dataset, held, turned=False):
                train, newer = divide(train, set(relabeled.values()))
                held = replace(held, samples=self.drop(held, relabeled, f"validation {again}").samples + newer.samples)
            held = self.union(held, align_classes(own, classes), f"validation {again}") if own else held
        return train, align_classes(given.val, classes) if given.val else held, pool

    def _take_unlabeled(self, train: Dataset, pool: Dataset, reviewed: set[str]) -> tuple[Dataset, Dataset]:
        """Moves to the pool the images without boxes that may just not be labelled yet; tools export those too.

        Training on objects as background would do far more harm than passing over true background.
        """
        empty = replace(
            train, samples=[sample for sample in train.samples if not (sample.annotations or sample.file in reviewed)]
        )
        offered = shared_images(pool, empty)
        mostly = sum(sample.has_label_file for sample in empty.samples) > len(train.samples) - len(empty.samples)
        doubtful = {s.file: s for s in empty.samples if mostly or not s.has_label_file or s.file in offered}
        if doubtful:
            logger.warning(
                "%d images without boxes count as unlabelled. If they show no object, pass --empty-is-background.",
                len(doubtful),
            )
        self.left_out |= dict.fromkeys(offered, "images without boxes are among the unlabelled ones")
        new = [sample for file, sample in doubtful.items() if file not in offered]
        rest = [sample for sample in train.samples if sample.annotations or sample.file not in doubtful]
        return replace(train, samples=rest), replace(pool, samples=new + pool.samples)

    def usable_validation(self, train: Dataset, pool: Dataset, held: Dataset, history: History) -> tuple[Dataset, bool]:
        """What remains of the given validation set, and whether its videos and pictures can stay out of training."""
        images = identities(held)
        earlier = find_copies(history.val, images)
        seen = {file: twin for file, twin in find_siblings(history.trained, images).items() if file not in earlier}
        seen |= find_siblings(history.trained, images, scenes=False)
        copies = find_copies(history.trained, images + identities(train))  # moved originals are compared in detail
        seen |= {image.file: copies[image.file].original.file for image in images if image.file in copies}
        held = self.drop(held, seen, "validation images are not scored, as an earlier run trained on their source")
        if not held.samples:
            return held, True

        distinct = divide(train, set(shared_images(held, train)))[0]
        if _has_boxes(held) and _is_enough(_unrelated(distinct, pool, held, scenes=True), distinct):
            return held, True
        stretches = set(find_frames(identities(distinct), identities(held), near=False).values())
        interleaved = len(stretches) > max(1, len(held.samples) / 4)
        rest = _unrelated(distinct, pool, held, scenes=False)
        if _has_boxes(held) and not interleaved and _is_enough(rest, distinct):
            files, whole = choose_validation(distinct, None, history, identities(pool) + identities(held))
            if not (files and whole):  # a new choice would share a source with training too
                return held, False
        cause = "validation images leave too little to train on or to score, so a new validation set is held out"
        return self.drop(held, {sample.file: sample.file for sample in held.samples}, cause), True


def _keep_labels(dataset: Dataset, count: int, seed: int) -> tuple[Dataset, list[Sample]]:
    """`count` images with boxes, and the others without their labels."""
    candidates = [index for index, sample in enumerate(dataset.samples) if sample.objects]
    if not 1 <= count <= len(candidates):
        raise UserError(f"--labeled-count must be between 1 and {len(candidates)}, the training images with boxes.")
    kept = set(np.random.RandomState(seed).permutation(candidates)[:count].tolist())
    hidden = [sample.without_labels() for index, sample in enumerate(dataset.samples) if index not in kept]
    return replace(dataset, samples=[dataset.samples[index] for index in sorted(kept)]), hidden
