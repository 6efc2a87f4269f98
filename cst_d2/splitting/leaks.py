"""Finds the images that would give away a held-out set if they were trained on."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from cst_d2.splitting.identity import Identity, find_copies, identities, shared_images, unit_thumbnails
from cst_d2.splitting.overlaps import find_overlaps
from cst_d2.splitting.registration import Likeness
from cst_d2.splitting.relations import Bond, Pair, Relations, equal_keys
from cst_d2.splitting.series import likely_groupings, name_ranks, require_matching_pattern
from cst_d2.structures.dataset import Dataset, Problem
from cst_d2.utils.output_folders import as_originals

_FEWEST_INTERLEAVED = 5  # held-out images; fewer may lie beside their likest image by chance
_MOST_SAMPLED = 500  # held-out images that are tested for that
_LEAST_CONFIRMING = 0.2  # the share of the known images whose overlaps confirm a grouping by name


class Leak(NamedTuple):
    """What an image has in common with a known one."""

    known_file: str
    kind: Literal["copy", "overlap", "source"]  # the whole picture, a region of it, or a photo, video or group


def find_leaks(
    known: Sequence[Identity], images: Sequence[Identity], *, whole_sources: bool = True, group: str | None = None
) -> dict[str, Leak]:
    """Finds the images that must not be on the other side from the known ones.

    Args:
        known: The images of one side, such as the validation set.
        images: The images of the other side.
        whole_sources: Whether all frames of a known image's video count, and all tiles of its picture. Copies,
            overlaps, augmented copies of one photo and the matches of `group` always do.
        group: The user's `--group` pattern.

    Returns:
        From the file of each such image to the closest tie that it has, in the order of `images`.
    """
    if not (known and images):
        return {}
    copies = find_copies(known, images)
    leaks = {file: Leak(copy.original.file, "copy") for file, copy in copies.items()}
    # Frames in which objects have moved belong to a whole source. Without that, they must be found one by one.
    least = Likeness.SHARED_PIXELS if whole_sources else Likeness.PANNED_VIEW
    overlaps = find_overlaps(known, [image for image in images if image.file not in leaks], least)
    leaks |= {file: Leak(known_file, "overlap") for file, known_file in overlaps.items()}

    relations = Relations([*known, *images], search_from=len(known) if whole_sources else 0, group=group)
    if whole_sources:
        known_positions = {image.file: position for position, image in enumerate(known)}
        for position, image in enumerate(images, start=len(known)):
            if image.file in leaks:
                relations.join(Bond.SOURCE, [(known_positions[leaks[image.file].known_file], position)])
        relations.join(Bond.SOURCE, _confirmed_name_groups([*known, *images], len(known), copies, relations))
    leaders = relations.groups(Bond.SOURCE if whole_sources else Bond.PHOTO)
    for image, leader in zip(images, leaders[len(known) :], strict=True):
        if leader < len(known):
            leaks.setdefault(image.file, Leak(known[leader].file, "source"))
    return {image.file: leaks[image.file] for image in images if image.file in leaks}


def _confirmed_name_groups(
    images: Sequence[Identity], known_count: int, copies: Collection[str], relations: Relations
) -> list[Pair]:
    """Returns the pairs that join groups of names such as `slide3`, if the content shows that those are sources.

    It does if enough known images overlap an image of their own group. The group then also ties the tiles whose
    overlap is too narrow or too plain to be found.

    Args:
        images: The known images, and then the others.
        known_count: How many are known.
        copies: The files that are copies of a known image, which confirm nothing.
        relations: The bonds among `images`.
    """
    overlaps = [
        (position, other)
        for position in range(known_count)
        for other in relations.overlapping(position)
        if images[other].file not in copies
    ]
    needed = max(2, _LEAST_CONFIRMING * known_count)
    if len(overlaps) < needed:
        return []
    files = as_originals([image.file for image in images])
    finest_first = sorted(likely_groupings(files, len(files)), key=lambda names: -len(set(names)))
    for group_names in finest_first:
        confirming = {position for position, other in overlaps if group_names[position] == group_names[other]}
        if len(confirming) >= needed:
            return equal_keys(group_names)
    return []


def is_interleaved(held: Sequence[Identity], train: Sequence[Identity]) -> bool:
    """Says whether held-out images were drawn from all along a sequence, as in a random split of a video's frames.

    That is so if most of them look more like a training image next to them by name than like any other. It catches
    a fixed camera too, whose frames share no region in which nothing has changed.
    """
    if len(held) < _FEWEST_INTERLEAVED or len(train) < len(held):
        return False
    ranks = name_ranks([image.file for image in (*held, *train)])
    held_ranks, train_ranks = ranks[: len(held)], ranks[len(held) :]
    train_thumbnails = unit_thumbnails(train)
    sampled = range(0, len(held), 1 + len(held) // _MOST_SAMPLED)
    beside_count = 0
    for position in sampled:
        correlations = train_thumbnails @ unit_thumbnails([held[position]])[0]
        beside_count += abs(held_ranks[position] - train_ranks[correlations.argmax()]) == 1
    return beside_count > 0.75 * len(sampled)


def leak_problems(
    train: Dataset, held: Dataset, train_name: str, held_name: str, group: str | None = None
) -> list[Problem]:
    """Describes what two splits have in common, as training would find it.

    Args:
        train: The split to train on.
        held: A split to score on.
        train_name: What the messages call the first split.
        held_name: What they call the second.
        group: The user's `--group` pattern.

    Returns:
        A problem for each held-out image that is in both splits, and one for each other kind of leak.
    """
    require_matching_pattern([sample.file for sample in train.samples + held.samples], group)
    problems = []
    for file, twin in shared_images(train, held).items():
        other_name = "" if twin == file else f", as {twin}"
        problems.append(Problem(file, f"is in the {held_name} split and also in the {train_name} split{other_name}"))

    leaks = find_leaks(identities(held), identities(train), group=group)
    for kind, relation in {"overlap": "shares pixels with", "source": "has the same source as"}.items():
        files = [file for file, leak in leaks.items() if leak.kind == kind]
        if files:
            message = f"is in the {held_name} split, and {relation} {files[0]} in the {train_name} split"
            if len(files) > 1:
                message += f"; {len(files):,} images of that split have such a tie"
            problems.append(Problem(leaks[files[0]].known_file, message))
    if is_interleaved(identities(held), identities(train)):
        message = f"the {held_name} and {train_name} splits take turns along one sequence, such as a video's frames"
        problems.append(Problem(held.name, message))
    return problems
