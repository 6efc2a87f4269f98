"""Chooses validation images among the labelled ones, so that nothing that is trained on gives them away.

Splits are proposed from the safest to the least safe: whole groups by name or folder, then stretches of whole sources,
then one end of a source. The first is taken that is large enough and, once it is verified by content, leaves half of
the labelled images to train on.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cst_d2.splitting.identity import Identity, copies_among, find_copies, identities
from cst_d2.splitting.leaks import Leak, find_leaks
from cst_d2.splitting.relations import Bond, Relations, equal_keys
from cst_d2.splitting.sampling import Group, pick_groups
from cst_d2.splitting.series import likely_groupings
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.output_folders import as_originals

_DEFAULT_SHARE, _MOST_BY_DEFAULT = 0.2, 500
_MOST_STRETCHES, _SHORTEST_STRETCH = 3, 30  # in one series of names; images
_GAP, _WIDEST_GAP = 0.02, 100  # on each side of a stretch that cuts through a scene: a share of the labels; images


@dataclass
class HoldOut:
    """A choice of validation images."""

    files: set[str] = field(default_factory=set)  # empty if no split is free of leaks
    leaks: dict[str, Leak] = field(default_factory=dict)  # the other images that must not be trained on
    whole_sources: bool = True  # False if training and validation share a video or picture


def divide(dataset: Dataset, files: set[str]) -> tuple[Dataset, Dataset]:
    """Return the part of a data set whose images are not among `files`, and the part whose images are."""
    return (
        replace(dataset, samples=[sample for sample in dataset.samples if sample.file not in files]),
        replace(dataset, samples=[sample for sample in dataset.samples if sample.file in files]),
    )


def hold_out(dataset: Dataset, share: float | None = None) -> tuple[Dataset, Dataset]:
    """Split a data set into a training set, without any leak, and a validation set of about `share` of the images."""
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
    """Choose the labelled images to validate on. The choice depends on no seed.

    Args:
        labeled: the images to choose from.
        share: the part of them to hold out; by default a fifth, and about 500 images at most.
        unlabeled: the other images of the run, which may leak too, or link two labelled ones.
        trained: what earlier runs trained on. Nothing that these give away is newly chosen.
        validated: what the last run validated on. These are chosen again.
        group: the user's `--group` pattern.
    """
    count = len(labeled.samples)
    wanted = max(1, round(share * count if share else min(_DEFAULT_SHARE * count, _MOST_BY_DEFAULT)))
    chooser = _Chooser(labeled, unlabeled, trained, validated, group)
    too_small = []
    for proposal in chooser.proposals(wanted):
        if len(proposal.held) < proposal.fewest:
            too_small.append(proposal)
        elif chosen := chooser.verified(proposal):
            return chosen
    too_small.sort(key=lambda proposal: -len(proposal.held))
    return next(filter(None, map(chooser.verified, too_small)), HoldOut())


class _Proposal(NamedTuple):
    held: list[int]  # positions of the images to hold out
    spared: dict[int, int]  # from the position of each image that is not to be trained on to that of a held one
    fewest: float  # the number of held images at which no other proposal is looked at


class _Chooser:
    """Proposes and verifies splits. Images are known by their positions, and the labelled ones come first."""

    def __init__(
        self,
        labeled: Dataset,
        unlabeled: Sequence[Identity],
        trained: Sequence[Identity],
        validated: Sequence[Identity],
        group: str | None,
    ) -> None:
        own = identities(labeled)
        self._images, self._count, self._pattern = [*own, *unlabeled], len(own), group
        self._classes = [{label.category for label in sample.objects} for sample in labeled.samples]
        self._relations = Relations(self._images, self._count, group)
        position_of = {image.file: position for position, image in enumerate(own)}
        copies = [(position_of[first.file], position_of[second.file]) for first, second in copies_among(own)]
        self._relations.join(Bond.PHOTO, copies)

        self._trained = trained
        self._trained_before = set(find_copies(trained, self._images))
        self._kept = {position_of[file] for file in find_copies(validated, own).keys() - self._trained_before}
        new = [image for position, image in enumerate(own) if position not in self._kept]
        self._given_away = {position_of[file] for file in find_leaks(trained, new, whole_sources=False, group=group)}
        named = Relations([*trained, *own], 0).groups(Bond.SOURCE)[len(trained) :] if trained else []
        self._from_trained_source = {position for position, leader in enumerate(named) if leader < len(trained)}

    def proposals(self, wanted: int) -> Iterator[_Proposal]:
        """Yield splits that aim at `wanted` images, the safest first."""
        relations, half = self._relations, self._count // 2
        most = max(wanted, half)
        files = as_originals([image.file for image in (*self._images, *self._trained)])
        groupings = list(likely_groupings(files, self._count))
        order = self._stretch_order(groupings[0] if groupings else [""] * self._count, wanted)
        excluded = self._given_away | self._from_trained_source

        for names in groupings:
            leaders = relations.groups(Bond.SOURCE, equal_keys(f"/{name}" for name in names[: len(self._images)]))
            trained_names = set(names[len(self._images) :])
            seen = excluded | {position for position in range(self._count) if names[position] in trained_names}
            held = self._pick(leaders, order, seen, wanted, min(most, 4 * wanted))
            spared = self._group_mates(held, leaders, seen)
            if 2 * sum(position >= self._count for position in spared) > len(self._images) - self._count:
                # The unlabelled images are rather of one camera or folder than of one picture.
                spared = self._group_mates(held, relations.groups(Bond.SOURCE), excluded)
            yield _Proposal(held, spared, wanted / 2)

        sources = relations.groups(Bond.SOURCE)
        for bond in (Bond.LOOK, Bond.SOURCE):
            held = self._pick(relations.groups(bond), order, excluded, wanted, most)
            spared = self._gap(held, relations.ranks) if bond == Bond.SOURCE else {}
            yield _Proposal(held, spared | self._group_mates(held, sources, excluded), wanted / 2)

        yield from self._ends_of_sources(wanted, most)

    def _ends_of_sources(self, wanted: int, most: int) -> Iterator[_Proposal]:
        """Splits for images that nearly all have one source: ever less of its end, first with a gap, then without."""
        ranks, photos = self._relations.spatial_ranks(), self._relations.groups(Bond.PHOTO)
        order = sorted(range(self._count), key=lambda position: -ranks[position])
        sizes = [wanted >> halvings for halvings in range(wanted.bit_length())]
        ends = [self._pick(photos, order, self._given_away, size, min(most, 2 * size)) for size in sizes]
        for held in ends[:2]:
            yield _Proposal(held, self._gap(held, ranks) | self._within_two_overlaps(held), 1)
        for held in ends:
            yield _Proposal(held, {}, 1)

    def verified(self, proposal: _Proposal) -> HoldOut | None:
        """Compare the held images with all others by content. None if less than half of the labels would train."""
        images, held = self._images, set(proposal.held)
        if not held:
            return None
        leaks = {images[other].file: Leak(images[own].file, "source") for other, own in proposal.spared.items()}
        others = [image for position, image in enumerate(images) if position not in held]
        leaks |= find_leaks(
            [images[position] for position in proposal.held], others, whole_sources=False, group=self._pattern
        )
        # What an ancestor has learned is not unlearned by leaving it out, so only the validation images count then.
        leaks = {file: leak for file, leak in leaks.items() if file not in self._trained_before}

        training = [
            position for position in range(self._count) if position not in held and images[position].file not in leaks
        ]
        fewest = min(self._count / 2, self._count - len(held))  # the user may ask for more than half
        if not any(self._classes[position] for position in training):
            return None
        if len(training) < fewest and held != self._kept:
            return None
        sources = self._relations.groups(Bond.SOURCE)
        is_apart = {sources[position] for position in held}.isdisjoint(sources[position] for position in training)
        files = {images[position].file for position in held}
        return HoldOut(files, leaks, is_apart and held.isdisjoint(self._from_trained_source))

    def _stretch_order(self, series: Sequence[str], wanted: int) -> list[int]:
        """The labelled images, ordered so that the first ones form a few contiguous stretches in each series."""
        members = defaultdict(list)
        for position in sorted(range(self._count), key=self._relations.ranks.__getitem__, reverse=True):
            members[series[position]].append(position)
        phases = {}
        for positions in members.values():
            held_count = wanted * len(positions) // self._count
            stretches = min(max(held_count // _SHORTEST_STRETCH, 1), _MOST_STRETCHES)
            for from_end, position in enumerate(positions):
                phases[position] = ((from_end + 0.5) * stretches / len(positions)) % 1
        return sorted(phases, key=phases.__getitem__)

    def _pick(
        self, leaders: Sequence[int], order: Sequence[int], excluded: set[int], wanted: int, most: int
    ) -> list[int]:
        """The earlier validation images, and whole groups in the given order that have no `excluded` image."""
        closed = {leaders[position] for position in excluded}
        kept_leaders = {leaders[position] for position in self._kept} - closed
        kept, groups = Group(), defaultdict[int, Group](Group)
        totals: Counter[int] = Counter()
        for position in order:
            totals.update(self._classes[position])
            is_kept = position in self._kept or leaders[position] in kept_leaders
            if is_kept or leaders[position] not in closed:
                group = kept if is_kept else groups[leaders[position]]
                group.positions.append(position)
                group.classes.update(self._classes[position])
        if len(kept.positions) > max(most, len(self._kept)):
            return []
        return pick_groups(list(groups.values()), kept, totals, wanted, most)

    def _group_mates(self, held: Sequence[int], leaders: Sequence[int], excluded: set[int]) -> dict[int, int]:
        """From the other members of the held images' groups to a held one, unless an ancestor trained on the group."""
        closed = {leaders[position] for position in excluded}
        held_member = {leaders[position]: position for position in held if leaders[position] not in closed}
        others = set(range(len(leaders))).difference(held)
        return {
            position: held_member[leaders[position]] for position in sorted(others) if leaders[position] in held_member
        }

    def _gap(self, held: Sequence[int], ranks: Sequence[int]) -> dict[int, int]:
        """From the images of a held one's scene that are ranked near it to that one. Distinct images need no gap."""
        scenes = self._relations.groups(Bond.LOOK)
        labeled_ranks = sorted(ranks[: self._count])
        places = [bisect_left(labeled_ranks, rank) for rank in ranks]  # unlabelled images take no room
        width = min(round(_GAP * self._count), _WIDEST_GAP)
        held_near = {
            (scenes[own], place): own for own in held for place in range(places[own] - width, places[own] + width + 1)
        }
        others = sorted(set(range(len(ranks))).difference(held))
        spots = {position: (scenes[position], places[position]) for position in others}
        return {position: held_near[spot] for position, spot in spots.items() if spot in held_near}

    def _within_two_overlaps(self, held: Sequence[int]) -> dict[int, int]:
        """From the neighbours of the held images, and theirs, to a held one. Tiles may share too small a corner."""
        overlapping = self._relations.overlapping
        nearby = {
            other: own for own in held for between in overlapping(own) for other in (between, *overlapping(between))
        }
        return {other: nearby[other] for other in sorted(nearby.keys() - set(held))}
