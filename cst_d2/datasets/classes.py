"""Matches the classes of two data sets by name."""

import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace

from cst_d2.datasets.paths import folded
from cst_d2.structures.dataset import Dataset


def class_positions(names: list[str], classes: list[str]) -> dict[int, int]:
    """Finds each of `names` among `classes`. Letter case counts only where it tells two names of a list apart.

    Returns:
        From a position in `names` to one in `classes`, for each name that matches exactly one class.
    """
    by_name, by_folded_name = defaultdict(list), defaultdict(list)
    for position, name in enumerate(map(_tidied, classes)):
        by_name[name].append(position)
        by_folded_name[folded(name)].append(position)

    names = [_tidied(name) for name in names]
    spellings = Counter(map(folded, names))
    positions = {}
    for index, name in enumerate(names):
        matches = by_name[name]
        if not matches and spellings[folded(name)] == 1:
            matches = by_folded_name[folded(name)]
        if len(matches) == 1:
            positions[index] = matches[0]
    return positions


def align_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """Returns `dataset` with its labels numbered by `classes`. Further classes that it has boxes of come last."""
    positions = class_positions(dataset.classes, classes)
    used = {annotation.category for sample in dataset.samples for annotation in sample.annotations}
    classes = list(classes)
    for category in sorted(used - positions.keys()):
        positions[category] = len(classes)
        classes.append(dataset.classes[category])
    renumbered = dataset.map_annotations(
        lambda annotation: replace(annotation, category=positions[annotation.category])
    )
    return replace(renumbered, classes=classes)


def _tidied(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())
