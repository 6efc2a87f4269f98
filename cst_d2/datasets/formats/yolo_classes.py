"""Which class a number in a YOLO row stands for: by the data.yaml, or by the nearest list of names."""

from collections import defaultdict
from functools import cache
from pathlib import Path

from cst_d2.datasets.labels import Labels, class_name, read_lines
from cst_d2.datasets.paths import folded
from cst_d2.utils.errors import UserError

LIST_SUFFIXES = (".txt", ".names", ".labels")
_USUAL = ("classes.txt", "obj.names", "_darknet.labels")


def is_class_list(file: Path) -> bool:
    return file.name.lower() in _USUAL or file.suffix.lower() == ".names"


def class_lists(folder: Path) -> list[Path]:
    """Those directly in a folder. Darknet keeps coco.names and others beside the user's obj.names."""
    files = sorted(file for file in folder.glob("[!.]*") if is_class_list(file) and listed_names(file))
    return [file for file in files if file.name.lower() in _USUAL] or files


def listed_names(file: Path) -> list[str]:
    return [class_name(line) for line in _lines(file) if line]


def _lines(file: Path) -> list[str]:
    """A comment counts as a blank line. A class may still be called # or #1."""
    return ["" if line.startswith("# ") else line for line in read_lines(file)]


def number_classes(
    labels: Labels, numbers: dict[Path, set[int]], root: Path, stated: list[str] | None, default: Path | None
) -> dict[Path, list[int]]:
    """Sets the classes. Returns, for each folder of label files, the position of the class that each number means.

    `numbers` has the class numbers that each folder's rows use, and `stated` the names in the data.yaml. `default`
    is the list for folders that have none of their own, in or above them up to `root`.
    """

    @cache
    def lists_over(folder: Path) -> list[Path]:
        return class_lists(folder) + (lists_over(folder.parent) if root in folder.parents else [])

    nearest = {folder: next(iter(lists_over(folder)), default) for folder in numbers}
    uses: dict[Path, set[int]] = defaultdict(set, {default: set()} if default else {})
    for folder, used in numbers.items():
        for file in {*lists_over(folder), nearest[folder] or labels.path} - {labels.path}:
            uses[file] |= used
    labels.used |= uses.keys()
    if stated is not None:
        for file in uses:
            if file.name.lower() in _USUAL and _difference(stated, _lines(file)):
                _require_agreement(labels, labels.path, stated, file, listed_names(file))
        return dict.fromkeys(numbers, labels.declare(stated, labels.path))

    names = {file: _numbered(file, used, labels) for file, used in uses.items()}
    ruling = {file for file in nearest.values() if file}
    first = default if default and (default in ruling or not ruling) else min(ruling)
    for file in sorted(names):
        if file not in ruling:  # then both lists claim the same rows
            _require_agreement(labels, first, names[first], file, names[file])
        elif _difference(names[first], names[file]):
            labels.note(file, f"lists the classes differently from {first}; rows follow the list beside them")
    labels.declare(names[first], first)
    positions = {file: list(map(labels.category, names[file])) for file in sorted(ruling)}
    return {folder: positions[file or first] for folder, file in nearest.items()}


def _numbered(file: Path, used: set[int], labels: Labels) -> list[str]:
    """A blank line is no class, unless the rows' numbers show that the labelling tool counted it."""
    lines, names = _lines(file), listed_names(file)
    last = max((number for number, line in enumerate(lines) if line), default=0)
    blanks = {number for number in range(last) if not lines[number]}
    if blanks and not blanks & used and max(used, default=0) > min(blanks):
        if len(names) <= max(used) <= last:
            return [class_name(line or f"class {number}") for number, line in enumerate(lines[: last + 1])]
        labels.note(file, f"line {min(blanks) + 1} is blank, and is not counted as a class")
    return names


def _difference(first: list[str], second: list[str]) -> list[int]:
    """The class numbers that have two names. A list that only goes on further agrees with the other."""
    return [at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a and b and folded(a) != folded(b)]


def _require_agreement(labels: Labels, ruling: Path, names: list[str], other: Path, other_names: list[str]) -> None:
    """Stops if the lists number a class differently, or share no class. Otherwise a class was merely renamed."""
    if not (numbers := _difference(names, other_names)):
        return
    at, own, others = numbers[0], [*map(folded, names)], [*map(folded, other_names)]
    both = f"{names[at]} in {ruling}, but {other_names[at]} in {other}"
    if any(own[each] in others or others[each] in own for each in numbers) or not {*own} & {*others}:
        raise UserError(f"Class {at} is {both}. Correct or delete the wrong list.")
    labels.note(other, f"class {at} is {both}; the first name is used")
