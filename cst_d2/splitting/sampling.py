"""Picks whole groups of images for validation, so that every class is on both sides where that is possible."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Group:
    """Labelled images that stay on one side."""

    positions: list[int] = field(default_factory=list)
    classes: Counter[int] = field(default_factory=Counter)  # how many of the images show each class


def pick_groups(groups: Sequence[Group], held: Group, totals: Counter[int], wanted: int, most: int) -> list[int]:
    """Add groups to a validation set until it has about `wanted` images.

    Args:
        groups: the groups that may be held out, the preferred ones first.
        held: the images that are held out in any case.
        totals: how many of all labelled images show each class. The last of them is never taken.
        wanted: the number of images to aim at.
        most: the number of images that is not passed, even for the sake of a rare class or a large group.

    Returns:
        The positions of the held-out images; none if they would have no box.
    """
    picker = _Picker(groups, held, totals)
    picker.fill(wanted, most)
    scorable = {
        category for group in groups for category in group.classes if group.classes[category] < totals[category]
    }
    if not scorable <= picker.classes.keys():
        picker = _Picker(groups, held, totals)
        for category in sorted(scorable, key=lambda category: (totals[category], category)):
            picker.cover(category, most)
        picker.fill(wanted, most)
    return sorted(picker.positions) if picker.classes else []


class _Picker:
    """A validation set that grows group by group."""

    def __init__(self, groups: Sequence[Group], held: Group, totals: Counter[int]) -> None:
        self._groups, self._totals = groups, totals
        self.positions, self.classes = set(held.positions), held.classes.copy()

    def fill(self, wanted: int, most: int) -> None:
        """Take groups in their order. If they are too large for that, take the smallest."""
        for group in self._groups:
            # Files may be sorted by class, and a stretch of them is not to take most of one class out of training.
            if len(self.positions) < wanted and (self.classes or group.classes):
                self._take(group, min(most, 1.25 * wanted), class_share=0.5)
        if 2 * len(self.positions) < wanted:
            with_boxes = [group for group in self._groups if group.classes]
            self._take_first(sorted(with_boxes, key=lambda group: len(group.positions)), most)

    def cover(self, category: int, most: int) -> None:
        """Unless the class is shown already, take the group with it that brings most new classes for each image."""

        def gain(group: Group) -> float:
            return len(group.classes.keys() - self.classes.keys()) / len(group.positions)

        if category not in self.classes:
            showing = [group for group in self._groups if category in group.classes]
            self._take_first(sorted(showing, key=gain, reverse=True), most)

    def _take_first(self, groups: Sequence[Group], most: int) -> None:
        for group in groups:
            if self._take(group, most):
                return

    def _take(self, group: Group, most: float, class_share: float = 1.0) -> bool:
        if group.positions[0] in self.positions or len(self.positions) + len(group.positions) > most:
            return False
        for category, count in group.classes.items():
            total = self._totals[category]
            if self.classes[category] + count > min(total - 1, class_share * total):
                return False
        self.positions.update(group.positions)
        self.classes.update(group.classes)
        return True
