"""Tells which class a number in a YOLO row stands for, by the data.yaml or by the nearest list of names."""

from collections import defaultdict
from functools import cache
from pathlib import Path

from cst_d2.datasets.labels import Labels
from cst_d2.datasets.parsers import class_name, read_lines
from cst_d2.datasets.paths import folded
from cst_d2.utils.errors import UserError

LIST_SUFFIXES = (".txt", ".names", ".labels")

_USUAL_NAMES = ("classes.txt", "obj.names", "_darknet.labels")


def is_class_list(file: Path) -> bool:
    """Tests whether a file is named like a list of classes."""
    return file.name.lower() in _USUAL_NAMES or file.suffix.lower() == ".names"


def class_lists(folder: Path) -> list[Path]:
    """Returns the class lists directly in a folder. Darknet keeps `coco.names` beside `obj.names`, which then wins."""
    files = sorted(file for file in folder.glob("[!.]*") if is_class_list(file) and listed_names(file))
    return [file for file in files if file.name.lower() in _USUAL_NAMES] or files


def listed_names(file: Path) -> list[str]:
    """Returns the classes in a list, without its blank lines and comments."""
    return [class_name(line) for line in _lines(file) if line]


def _lines(file: Path) -> list[str]:
    """Returns a list's lines with each comment as a blank one. A class may still be called # or #1."""
    return ["" if line.startswith("# ") else line for line in read_lines(file)]


def number_classes(
    labels: Labels,
    used_numbers: dict[Path, set[int]],
    root: Path,
    stated_names: list[str] | None,
    default_list: Path | None,
) -> dict[Path, list[int]]:
    """Sets the classes of a YOLO data set, and tells what the class numbers mean in each of its folders.

    Args:
        labels: The data set.
        used_numbers: The class numbers in the rows of each folder of label files.
        root: Class lists count in a folder of label files and above it, up to this folder.
        stated_names: The classes in the data.yaml, if it has any. They rule, and the lists must agree with them.
        default_list: The list for the folders that have none in or above them.

    Returns:
        For each folder, the position in `labels.classes` of each class number.

    Raises:
        UserError: If two lists apply to the same rows and contradict each other.
    """

    @cache
    def lists_over(folder: Path) -> list[Path]:
        """Returns the class lists in a folder and above it, the nearest first."""
        return class_lists(folder) + (lists_over(folder.parent) if root in folder.parents else [])

    default_lists = [default_list] if default_list else []
    numbers_by_list: dict[Path, set[int]] = defaultdict(set, {file: set() for file in default_lists})
    for folder, numbers in used_numbers.items():
        for file in lists_over(folder) or default_lists:
            numbers_by_list[file] |= numbers
    labels.used.update(numbers_by_list)

    if stated_names is not None:
        for file in numbers_by_list:
            if file.name.lower() in _USUAL_NAMES and _differing_numbers(stated_names, _lines(file)):
                _require_agreement(labels, labels.path, stated_names, file, listed_names(file))
        return dict.fromkeys(used_numbers, labels.declare(stated_names, labels.path))

    names = {file: _numbered_names(labels, file, numbers) for file, numbers in numbers_by_list.items()}
    nearest_list = {folder: (lists_over(folder) or default_lists)[0] for folder in used_numbers}
    ruling_lists = sorted(set(nearest_list.values())) or default_lists
    main_list = default_list if default_list and default_list in ruling_lists else ruling_lists[0]
    for file in sorted(names):
        if file not in ruling_lists:  # so it claims rows that a nearer list claims too
            _require_agreement(labels, main_list, names[main_list], file, names[file])
        elif _differing_numbers(names[main_list], names[file]):
            labels.note(file, f"lists the classes differently from {main_list}; rows follow the list beside them")
    labels.declare(names[main_list], main_list)
    positions = {file: [labels.category(name) for name in names[file]] for file in ruling_lists}
    return {folder: positions[file] for folder, file in nearest_list.items()}


def _numbered_names(labels: Labels, file: Path, used_numbers: set[int]) -> list[str]:
    """Returns a list's classes. A blank line is none, unless the rows' numbers show that the tool counted it."""
    lines, names = _lines(file), listed_names(file)
    last_line = max((number for number, line in enumerate(lines) if line), default=0)
    blank_lines = [number for number in range(last_line) if not lines[number]]
    highest = max(used_numbers, default=0)
    if not blank_lines or highest <= blank_lines[0] or not used_numbers.isdisjoint(blank_lines):
        return names
    if len(names) <= highest <= last_line:
        return [class_name(line or f"class {number}") for number, line in enumerate(lines[: last_line + 1])]
    labels.note(file, f"line {blank_lines[0] + 1} is blank, and is not counted as a class")
    return names


def _differing_numbers(first: list[str], second: list[str]) -> list[int]:
    """Returns the class numbers that have two names. A list that only goes on further agrees with the other."""
    pairs = enumerate(zip(first, second, strict=False))
    return [number for number, (one, other) in pairs if one and other and folded(one) != folded(other)]


def _require_agreement(labels: Labels, ruling: Path, names: list[str], other: Path, other_names: list[str]) -> None:
    """Stops if two lists number a class differently, or share no class. Otherwise a class was merely renamed."""
    numbers = _differing_numbers(names, other_names)
    if not numbers:
        return
    first = numbers[0]
    difference = f"{names[first]} in {ruling}, but {other_names[first]} in {other}"
    keys, other_keys = [folded(name) for name in names], [folded(name) for name in other_names]
    is_reordered = any(keys[number] in other_keys or other_keys[number] in keys for number in numbers)
    if is_reordered or set(keys).isdisjoint(other_keys):
        raise UserError(f"Class {first} is {difference}. Correct or delete the wrong list.")
    labels.note(other, f"class {first} is {difference}; the first name is used")
