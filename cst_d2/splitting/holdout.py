"""Chooses validation images among the labelled ones, so that nothing that is trained on gives them away.

Names only propose a split, and content verifies it. The first proposal is taken that is large enough and that leaves
half of the labelled images to train on, once every image that shares pixels with a held one has been left out.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from cst_d2.splitting.candidates import Candidates, examine
from cst_d2.splitting.identity import Identity
from cst_d2.splitting.leaks import Leak, find_leaks
from cst_d2.splitting.proposals import Proposal, propose
from cst_d2.splitting.relations import Bond
from cst_d2.structures.dataset import Dataset

_DEFAULT_SHARE = 0.2
_MOST_BY_DEFAULT = 500  # images


@dataclass
class HoldOut:
    """A choice of validation images.

    Attributes:
        files: The validation images; none if no split is free of leaks.
        leaks: The other images that must not be trained on, by their files.
        whole_sources: False if training and validation have to share a video or picture.
    """

    files: set[str] = field(default_factory=set)
    leaks: dict[str, Leak] = field(default_factory=dict)
    whole_sources: bool = True


def divide(dataset: Dataset, files: set[str]) -> tuple[Dataset, Dataset]:
    """Returns the part of a data set whose images are not among `files`, and the part whose images are."""
    return (
        replace(dataset, samples=[sample for sample in dataset.samples if sample.file not in files]),
        replace(dataset, samples=[sample for sample in dataset.samples if sample.file in files]),
    )


def hold_out(dataset: Dataset, share: float | None = None) -> tuple[Dataset, Dataset]:
    """Splits a data set into a training set, without any leak, and a validation set of about `share` of the images."""
    chosen = choose_validation(dataset, share)
    rest, validation = divide(dataset, chosen.files)
    return divide(rest, set(chosen.leaks))[0], validation


def choose_validation(
    labeled: Dataset,
    share: float | None = None,
    *,
    unlabeled: Sequence[Identity] = (),
    trained: Sequence[Identity] = (),
    validated: Sequence[Identity] = (),
    group: str | None = None,
) -> HoldOut:
    """Chooses the labelled images to validate on. The choice depends on no seed.

    Args:
        labeled: The images to choose from.
        share: The part of them to hold out; by default a fifth, and about 500 images at most.
        unlabeled: The other images of the run, which may leak too, or link two labelled ones.
        trained: What earlier runs trained on. Nothing that these give away is newly chosen.
        validated: What the last run validated on. These are chosen again.
        group: The user's `--group` pattern.
    """
    count = len(labeled.samples)
    default_size = min(_DEFAULT_SHARE * count, _MOST_BY_DEFAULT)
    wanted = max(1, round(share * count if share else default_size))
    candidates = examine(labeled, unlabeled, trained, validated, group)

    too_small = []
    for proposal in propose(candidates, wanted):
        if not proposal.is_large_enough:
            too_small.append(proposal)
            continue
        chosen = _verify(proposal, candidates, group)
        if chosen:
            return chosen
    for proposal in sorted(too_small, key=lambda proposal: -len(proposal.held)):
        chosen = _verify(proposal, candidates, group)
        if chosen:
            return chosen
    return HoldOut()


def _verify(proposal: Proposal, candidates: Candidates, group: str | None) -> HoldOut | None:
    """Compares the held images with all others by content. Returns None if too little would be left to train on."""
    images, held = candidates.images, set(proposal.held)
    leaks = {images[other].file: Leak(images[own].file, "source") for other, own in proposal.left_out.items()}
    # What an ancestor has learned is not unlearned by leaving it out, so those images stay in training.
    if not held or not _positions_to_train_on(candidates, held, leaks.keys() - candidates.trained_before):
        return None  # before the search, which takes longest

    held_images = [images[position] for position in proposal.held]
    other_images = [image for position, image in enumerate(images) if position not in held]
    leaks |= find_leaks(held_images, other_images, whole_sources=False, group=group)
    leaks = {file: leak for file, leak in leaks.items() if file not in candidates.trained_before}
    training = _positions_to_train_on(candidates, held, leaks)
    if not training:
        return None

    shares_source = _count_tied(candidates, Bond.SOURCE, held, training) > 0
    is_one_fixed_camera = _count_tied(candidates, Bond.BACKGROUND, held, training) == len(held)
    whole_sources = not (shares_source or is_one_fixed_camera) and held.isdisjoint(candidates.from_trained_source)
    return HoldOut({image.file for image in held_images}, leaks, whole_sources)


def _count_tied(candidates: Candidates, bond: Bond, held: set[int], training: Sequence[int]) -> int:
    """Counts the held images whose group under `bond` has a training image."""
    leaders = candidates.relations.groups(bond)
    trained_leaders = {leaders[position] for position in training}
    return sum(leaders[position] in trained_leaders for position in held)


def _positions_to_train_on(candidates: Candidates, held: set[int], left_out: Collection[str]) -> list[int]:
    """Returns the labelled images that remain; none if they have no box, or are less than half of all."""
    count = candidates.labeled_count
    not_held = [position for position in range(count) if position not in held]
    training = [position for position in not_held if candidates.images[position].file not in left_out]
    has_boxes = any(candidates.classes[position] for position in training)
    # The user may ask to hold out more than half, and an earlier run's validation set stands whatever it costs.
    is_enough = len(training) >= min(count / 2, len(not_held)) or held == candidates.validated_before
    return training if has_boxes and is_enough else []
