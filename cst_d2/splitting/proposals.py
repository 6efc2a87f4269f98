"""Proposes validation sets, from the safest to the least safe. `holdout` verifies them by content.

1. Whole groups by name or folder.
2. Whole groups by content, first of one background and then of one source, in a few stretches of the name order.
3. One end of the only source, with a gap before it.

Where the names count along a video or a grid of tiles, 2 and 3 also leave a gap to the neighbours by name.

A group is given by its leader, as `Relations.groups` returns it: the lowest position among its images.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import NamedTuple

from cst_d2.splitting.candidates import Candidates
from cst_d2.splitting.overlaps import MOST_INDEXED
from cst_d2.splitting.relations import Bond, equal_keys
from cst_d2.splitting.sampling import pick_groups
from cst_d2.splitting.series import likely_groupings
from cst_d2.utils.output_folders import as_originals

_MOST_STRETCHES = 3  # in one series of names
_SHORTEST_STRETCH = 30  # images
_GAP_SHARE = 0.02  # of the labelled images, on each side of a stretch
_WIDEST_GAP = 100  # images
_LEAST_IN_SEQUENCE = 0.1  # the share of the labelled images that must overlap their neighbour by name


class Proposal(NamedTuple):
    """A validation set that is still to be verified."""

    held: list[int]  # the positions of the images to hold out
    left_out: dict[int, int]  # from each image that is not to be trained on to the held one that is the cause
    is_large_enough: bool  # if not, it serves only where no other proposal does


def propose(candidates: Candidates, wanted: int) -> Iterator[Proposal]:
    """Yields validation sets that aim at `wanted` images, the safest first."""
    count = candidates.labeled_count
    most = max(wanted, count // 2)
    files = as_originals([image.file for image in (*candidates.images, *candidates.ancestors_images)])
    groupings = list(likely_groupings(files, count))
    series = groupings[0] if groupings else [""] * count
    order = _stretch_order(series[:count], candidates.relations.ranks, wanted)

    for group_names in groupings:
        yield _named_groups(candidates, group_names, order, wanted, min(most, 4 * wanted))
    for bond in (Bond.BACKGROUND, Bond.SOURCE):
        yield from _with_sequence_gaps(candidates, _stretches(candidates, bond, order, wanted, most))
    for end in _ends(candidates, wanted, most):
        yield from _with_sequence_gaps(candidates, end)


def _named_groups(candidates: Candidates, group_names: list[str], order: list[int], wanted: int, most: int) -> Proposal:
    """Holds out whole groups. `group_names` has one for each image of the run, and then of its ancestors."""
    relations, count = candidates.relations, candidates.labeled_count
    own_names = group_names[: len(candidates.images)]
    trained_names = set(group_names[len(candidates.images) :])
    leaders = relations.groups(Bond.SOURCE, equal_keys((name,) for name in own_names))  # the empty name is one too

    seen_by_source = candidates.given_away | candidates.from_trained_source
    seen = seen_by_source | {position for position in range(count) if own_names[position] in trained_names}
    held = pick_groups(candidates, leaders, order, seen, wanted, most)

    left_out = _group_mates(held, leaders, seen)
    unlabeled_left_out = sum(position >= count for position in left_out)
    if unlabeled_left_out > (len(candidates.images) - count) / 2:
        # What most unlabelled images have in common is rather the name of a camera or folder than that of a picture.
        left_out = _group_mates(held, relations.groups(Bond.SOURCE), seen_by_source)
    return Proposal(held, left_out, is_large_enough=len(held) >= wanted / 2)


def _stretches(candidates: Candidates, bond: Bond, order: list[int], wanted: int, most: int) -> Proposal:
    """Holds out whole groups under `bond`. If others may have their background, a gap is left around them."""
    relations = candidates.relations
    seen = candidates.given_away | candidates.from_trained_source
    held = pick_groups(candidates, relations.groups(bond), order, seen, wanted, most)
    left_out = _gap(candidates, held, relations.ranks) if bond < Bond.BACKGROUND else {}
    left_out |= _group_mates(held, relations.groups(Bond.SOURCE), seen)
    return Proposal(held, left_out, is_large_enough=len(held) >= wanted / 2)


def _ends(candidates: Candidates, wanted: int, most: int) -> Iterator[Proposal]:
    """Holds out ever less of the end of a source that nearly all images have, first with a gap and then without."""
    relations = candidates.relations
    ranks = relations.spatial_ranks()
    from_the_end = sorted(range(candidates.labeled_count), key=lambda position: -ranks[position])
    photos = relations.groups(Bond.PHOTO)
    sizes = [wanted // 2**halvings for halvings in range(wanted.bit_length())]
    ends = [
        pick_groups(candidates, photos, from_the_end, candidates.given_away, size, min(most, 2 * size))
        for size in sizes
    ]
    for held in ends[:2]:
        left_out = _gap(candidates, held, ranks) | _within_two_overlaps(candidates, held)
        yield Proposal(held, left_out, is_large_enough=True)
    for held in ends:
        yield Proposal(held, {}, is_large_enough=True)


def _with_sequence_gaps(candidates: Candidates, proposal: Proposal) -> Iterator[Proposal]:
    """Yields the proposal with ever narrower gaps to its neighbours by name, and last as it is.

    A chain of overlaps breaks where the camera passes over something plain, so that one video passes for several.
    In a sequence, the images near a held one are therefore left out even if they seem to have another source. The
    first gap is as wide as the overlaps reach elsewhere.
    """
    ranks, sources = candidates.relations.ranks, candidates.relations.groups(Bond.SOURCE)
    position_at = {rank: position for position, rank in enumerate(ranks)}
    held = set(proposal.held)
    width = min(_reach_in_name_order(candidates), _WIDEST_GAP)
    while width:
        gap = {}
        for position in proposal.held:
            for rank in range(max(0, ranks[position] - width), min(len(ranks), ranks[position] + width + 1)):
                other = position_at[rank]
                if other not in held and sources[other] != sources[position]:
                    gap[other] = position
        yield proposal._replace(left_out=gap | proposal.left_out)
        width //= 2
    yield proposal


def _reach_in_name_order(candidates: Candidates) -> int:
    """Returns over how many names an image's overlaps usually reach, or 0 if the names do not follow a sequence."""
    relations = candidates.relations
    searched_count = min(candidates.labeled_count, MOST_INDEXED)
    photos = relations.groups(Bond.PHOTO)
    distances = []  # for each image that overlaps others than its own copies, how far they lie from it by name
    for position in range(searched_count):
        others = [other for other in relations.overlapping(position) if photos[other] != photos[position]]
        if others:
            distances.append([abs(relations.ranks[other] - relations.ranks[position]) for other in others])
    in_sequence = [own for own in distances if 1 in own]
    if len(in_sequence) <= max(len(distances) / 2, _LEAST_IN_SEQUENCE * searched_count):
        return 0
    return median_low(max(own) for own in in_sequence)


def _stretch_order(series: Sequence[str], ranks: Sequence[int], wanted: int) -> list[int]:
    """Orders the labelled images so that the first ones, however many, form a few contiguous stretches in each series.

    Each series is cut into equal parts. An image's place in the order is its distance from the end of its part.

    Args:
        series: For each labelled image, the name of its series.
        ranks: Each image's rank in name order.
        wanted: The number of images that will be held out.
    """
    members = defaultdict(list)
    for position in sorted(range(len(series)), key=lambda position: -ranks[position]):
        members[series[position]].append(position)

    distances = {}  # as a share of the part's length
    for positions in members.values():
        held_count = wanted * len(positions) // len(series)
        parts = min(max(held_count // _SHORTEST_STRETCH, 1), _MOST_STRETCHES)
        for from_the_end, position in enumerate(positions):
            distances[position] = ((from_the_end + 0.5) * parts / len(positions)) % 1
    return sorted(distances, key=distances.__getitem__)


def _group_mates(held: Sequence[int], leaders: Sequence[int], seen: set[int]) -> dict[int, int]:
    """Maps the other members of the held images' groups to a held one, except in groups with an image of `seen`."""
    seen_leaders = {leaders[position] for position in seen}
    held_member = {leaders[position]: position for position in held if leaders[position] not in seen_leaders}
    others = sorted(set(range(len(leaders))).difference(held))
    return {position: held_member[leaders[position]] for position in others if leaders[position] in held_member}


def _gap(candidates: Candidates, held: Sequence[int], ranks: Sequence[int]) -> dict[int, int]:
    """Maps the images that are ranked near a held one, and have its background, to that one."""
    backgrounds = candidates.relations.groups(Bond.BACKGROUND)
    labeled_ranks = sorted(ranks[: candidates.labeled_count])
    places = [bisect_left(labeled_ranks, rank) for rank in ranks]  # unlabelled images take no room
    width = min(round(_GAP_SHARE * candidates.labeled_count), _WIDEST_GAP)

    held_near = {}  # by background and place
    for position in held:
        for place in range(places[position] - width, places[position] + width + 1):
            held_near[backgrounds[position], place] = position

    left_out = {}
    for position in sorted(set(range(len(ranks))).difference(held)):
        if (backgrounds[position], places[position]) in held_near:
            left_out[position] = held_near[backgrounds[position], places[position]]
    return left_out


def _within_two_overlaps(candidates: Candidates, held: Sequence[int]) -> dict[int, int]:
    """Maps the neighbours of the held images, and theirs, to a held one. Tiles may share a corner too small to find."""
    overlapping = candidates.relations.overlapping
    nearby: dict[int, int] = {}
    for position in held:
        for neighbour in overlapping(position):
            nearby |= dict.fromkeys([neighbour, *overlapping(neighbour)], position)
    return {position: nearby[position] for position in sorted(nearby.keys() - set(held))}
