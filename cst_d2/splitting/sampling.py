"""Picks whole groups of images for validation, so that every class is on both sides where that is possible."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from cst_d2.splitting.candidates import Candidates

_TOLERANCE = 1.25  # the factor by which whole groups may exceed what is wanted, as long as there are small ones


@dataclass
class _Group:
    """Labelled images that stay on one side."""

    positions: list[int] = field(default_factory=list)
    classes: Counter[int] = field(default_factory=Counter)  # how many of the images show each class


def pick_groups(
    candidates: Candidates, leaders: Sequence[int], order: Sequence[int], seen: set[int], wanted: int, most: int
) -> list[int]:
    """Adds whole groups to the last run's validation images, until there are about `wanted` images.

    Args:
        candidates: The images.
        leaders: For each image, the position that stands for its group.
        order: The labelled images, those of the preferred groups first.
        seen: The images that an ancestor has given away. No group that has one is added.
        wanted: The number of images to aim at.
        most: The number of images that is not passed, even for the sake of a rare class or a large group.

    Returns:
        The positions of the held-out images; none if they would have no box.
    """
    kept, groups = _collect_groups(candidates, leaders, order, seen)
    if len(kept.positions) > max(most, len(candidates.validated_before)):
        return []
    totals = Counter(category for classes in candidates.classes for category in classes)
    # Files may be sorted by class, and a stretch of them is not to take most of one class out of training.
    class_share = max(0.5, _TOLERANCE * wanted / candidates.labeled_count)

    picker = _Picker(groups, kept, totals)
    picker.fill(wanted, most, class_share)
    scorable = {category for group in groups for category, count in group.classes.items() if count < totals[category]}
    if not scorable <= picker.classes.keys():  # start again, with the rarest classes
        picker = _Picker(groups, kept, totals)
        for category in sorted(scorable, key=lambda category: (totals[category], category)):
            picker.cover(category, most)
        picker.fill(wanted, most, class_share)
    return sorted(picker.positions) if picker.classes else []


def _collect_groups(
    candidates: Candidates, leaders: Sequence[int], order: Sequence[int], seen: set[int]
) -> tuple[_Group, list[_Group]]:
    """Returns the last run's validation images with the rest of their groups, and the groups that may be added."""
    seen_leaders = {leaders[position] for position in seen}
    kept_leaders = {leaders[position] for position in candidates.validated_before} - seen_leaders
    kept, groups = _Group(), defaultdict[int, _Group](_Group)
    for position in order:
        if position in candidates.validated_before or leaders[position] in kept_leaders:
            group = kept
        elif leaders[position] in seen_leaders:
            continue
        else:
            group = groups[leaders[position]]
        group.positions.append(position)
        group.classes.update(candidates.classes[position])
    return kept, list(groups.values())


class _Picker:
    """A validation set that grows group by group.

    Args:
        groups: The groups that may be added, the preferred ones first.
        held: The images that it starts with.
        totals: How many of all labelled images show each class. The last image of a class is never taken.
    """

    def __init__(self, groups: Sequence[_Group], held: _Group, totals: Counter[int]) -> None:
        self._groups, self._totals = groups, totals
        self.positions, self.classes = set(held.positions), held.classes.copy()

    def fill(self, wanted: int, most: int, class_share: float) -> None:
        """Takes groups in their order. If they are too large for that, takes the smallest."""
        for group in self._groups:
            if len(self.positions) < wanted and (self.classes or group.classes):
                self._take(group, min(most, _TOLERANCE * wanted), class_share)
        if 2 * len(self.positions) < wanted:
            with_boxes = [group for group in self._groups if group.classes]
            self._take_first(sorted(with_boxes, key=lambda group: len(group.positions)), most)

    def cover(self, category: int, most: int) -> None:
        """Unless the class is shown already, takes the group with it that brings most new classes for each image."""

        def gain(group: _Group) -> float:
            return len(group.classes.keys() - self.classes.keys()) / len(group.positions)

        if category not in self.classes:
            showing = [group for group in self._groups if category in group.classes]
            self._take_first(sorted(showing, key=gain, reverse=True), most)

    def _take_first(self, groups: Sequence[_Group], most: int) -> None:
        for group in groups:
            if self._take(group, most):
                return

    def _take(self, group: _Group, most: float, class_share: float = 1.0) -> bool:
        """Adds a group, unless the set would pass `most` images or this share of a class. Says whether it did."""
        if group.positions[0] in self.positions or len(self.positions) + len(group.positions) > most:
            return False
        for category, count in group.classes.items():
            total = self._totals[category]
            if self.classes[category] + count > min(total - 1, class_share * total):
                return False
        self.positions.update(group.positions)
        self.classes.update(group.classes)
        return True
