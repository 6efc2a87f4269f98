"""Matches the classes of two data sets by name."""

import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace

from cst_d2.datasets.paths import folded
from cst_d2.structures.dataset import Dataset


def class_positions(names: list[str], classes: list[str]) -> dict[int, int]:
    """From positions in `names` to those in `classes`. Letter case counts only where it tells two apart."""
    wanted, own = ([unicodedata.normalize("NFC", name.strip()) for name in each] for each in (classes, names))
    exact, alike = defaultdict(list), defaultdict(list)
    for number, name in enumerate(wanted):
        exact[name].append(number)
        alike[folded(name)].append(number)
    spellings = Counter(map(folded, own))
    fitting = (exact[name] or alike[folded(name)] * (spellings[folded(name)] == 1) for name in own)
    return {index: numbers[0] for index, numbers in enumerate(fitting) if len(numbers) == 1}


def align_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """The data set with `classes` for its own, matched by name. Further classes that it has boxes of come last."""
    positions = class_positions(dataset.classes, classes)
    classes = list(classes)
    for index in sorted({label.category for sample in dataset.samples for label in sample.annotations} - {*positions}):
        positions[index] = len(classes)
        classes.append(dataset.classes[index])
    renumbered = dataset.map_annotations(lambda label: replace(label, category=positions[label.category]))
    return replace(renumbered, classes=classes)
