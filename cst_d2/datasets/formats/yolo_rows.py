"""Reads the rows of YOLO label files.

A row is a class number and then, in fractions of the image, a box (centre and size), an outline, or a box with key
points. It may end in a score, or in a score and a tracker's id. DOTA's rows are four corners in pixels and a name.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cst_d2.datasets.formats.yolo_classes import number_classes
from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.parsers import read_lines
from cst_d2.datasets.shapes import centred_box, enclosing
from cst_d2.structures.dataset import Annotation
from cst_d2.structures.masks import Polygons

SIGN = rb"(?m)^\W*\d[\d.]*([ \t,;]+-?[\d.][\d.,e+-]*){4}"  # a line that starts with five numbers

_NOT_ROWS = ("#", "imagesource:", "gsd:")  # a comment, and the head of a DOTA file
_HALF_WITH_MARGIN = 0.55  # of a box's size: how far a key point may lie from the centre


class _Row(NamedTuple):
    place: str
    category: float | str  # a number, or DOTA's name
    numbers: list[float]


def read_rows(
    labels: Labels, root: Path, names: list[str] | None, class_list: Path | None, *, keypoints: bool = False
) -> None:
    """Fills the records of a YOLO data set from their label files, and sets its classes.

    Args:
        labels: The data set, with a record for each image.
        root: The folder up to which class lists are looked for.
        names: The classes in the data.yaml, if it has any.
        class_list: The list for the folders that have none of their own.
        keypoints: Whether the data.yaml says that rows are boxes with key points.
    """
    rows_by_record = _parse_files(labels)
    positions = number_classes(labels, _used_numbers(labels.records, rows_by_record), root, names, class_list)
    tracked = _tracked_files(rows_by_record)
    if not keypoints and not tracked:
        pairs = zip(labels.records, rows_by_record, strict=True)
        keypoints = _are_keypoints([row.numbers for record, rows in pairs if record.relative for row in rows])
        if keypoints:
            message = "the rows look like boxes with key points, and are read so although kpt_shape is not set"
            labels.note(labels.path, message)

    for index, (record, rows) in enumerate(zip(labels.records, rows_by_record, strict=True)):
        own_positions = positions.get(record.source.parent, [])
        for place, category, numbers in rows:
            if isinstance(category, str):
                record.annotations.append((place, Annotation(enclosing(numbers), labels.category(category))))
            elif category.is_integer() and 0 <= category < len(own_positions):
                shape = numbers[:-2] if index in tracked else numbers
                record.annotations.append((place, _annotation(shape, own_positions[int(category)], keypoints)))
            else:
                record.note(f"{place} has the unknown class {category:g}; left out")


def _parse_files(labels: Labels) -> list[list[_Row]]:
    """Returns the rows of each record. One whose file is unreadable is removed, or its objects would be background."""
    kept_records, rows_by_record, unreadable = [], [], []
    for record in labels.records:
        rows = _parse_file(labels, record) if record.has_label_file else []
        if rows or not record.problems:
            kept_records.append(record)
            rows_by_record.append(rows)
        else:
            labels.problems += record.problems
            if record.file:
                unreadable.append(record.file)
    labels.records = kept_records
    labels.leave_out(unreadable, "images whose label file cannot be read are left out")
    return rows_by_record


def _parse_file(labels: Labels, record: Record) -> list[_Row]:
    lines = []
    with labels.skipping(record.source, record=record):
        lines = read_lines(record.source)
    rows = []
    for number, line in enumerate(lines, start=1):
        if not line or line.startswith(_NOT_ROWS):
            continue
        place = f"line {number}"
        with labels.skipping(record.source, place, record):
            words = line.split()
            if _is_dota(words):
                has_difficulty = len(words) > 9 and words[-1].isdigit()
                name = " ".join(words[8:-1] if has_difficulty else words[8:])
                rows.append(_Row(place, name, [float(word) for word in words[:8]]))
                record.relative = False
            else:
                category, *numbers = map(float, words)
                if len(numbers) < 4:
                    raise ValueError("it is not a class number followed by a box or an outline")
                rows.append(_Row(place, category, numbers))
    return rows


def _is_dota(words: list[str]) -> bool:
    """Tests whether a name follows eight numbers."""
    return len(words) >= 9 and any(letter.isalpha() for letter in words[8].strip("0123456789.e-+"))


def _used_numbers(records: list[Record], rows_by_record: list[list[_Row]]) -> dict[Path, set[int]]:
    """Returns the class numbers in each folder of label files."""
    used: dict[Path, set[int]] = defaultdict(set)
    for record, rows in zip(records, rows_by_record, strict=True):
        if record.has_label_file:
            numbers = (row.category for row in rows if isinstance(row.category, float))
            used[record.source.parent].update(int(number) for number in numbers if number.is_integer())
    return used


def _annotation(numbers: list[float], category: int, keypoints: bool) -> Annotation:
    if keypoints or len(numbers) < 6:
        return Annotation(centred_box(*numbers[:4]), category)
    outline = numbers[:-1] if len(numbers) % 2 else numbers  # an odd last number is a score
    try:
        mask = Polygons.of([outline])
    except ValueError:  # such a box is reported when it meets its image
        mask = None
    return Annotation(enclosing(outline), category, mask=mask)


def _tracked_files(rows_by_file: list[list[_Row]]) -> set[int]:
    """Returns the positions of the files whose rows end in a score and a tracker's id.

    A last number of 1 may also be a point on the image's edge. So it takes an id above 1, or else that all of several
    rows end in 1.
    """
    candidates = {index for index, rows in enumerate(rows_by_file) if all(_may_end_in_id(row.numbers) for row in rows)}
    ids = [row.numbers[-1] for index in candidates for row in rows_by_file[index]]
    is_unanimous = len(candidates) == len(rows_by_file) and len(ids) > 1
    return candidates if is_unanimous or max(ids, default=1) > 1 else set()


def _may_end_in_id(numbers: list[float]) -> bool:
    has_two_spare = len(numbers) >= 6 and len(numbers) % 2 == 0
    return has_two_spare and numbers[-1].is_integer() and numbers[-1] >= 1 and not _has_visibility(numbers)


def _has_visibility(numbers: list[float]) -> bool:
    """Tests whether a box is followed by key points as x, y and a visibility of 0, 1 or 2."""
    return len(numbers) >= 7 and len(numbers) % 3 == 1 and all(value in (0, 1, 2) for value in numbers[6::3])


def _are_keypoints(rows: list[list[float]]) -> bool:
    """Tests whether the long rows are boxes with key points: all of one length, with the points in the box."""
    long_rows = [row for row in rows if len(row) > 5]
    if len({len(row) for row in long_rows}) != 1:
        return False
    table = np.array(long_rows)
    has_visibility = all(map(_has_visibility, long_rows))
    numbers_per_point = 3 if has_visibility else 2
    if (table.shape[1] - 4) % numbers_per_point or not np.abs(table).max() < 1e6:
        return False

    centres, sizes = table[:, None, :2], table[:, None, 2:4]  # each (rows, 1, 2)
    points = table[:, 4:].reshape(len(table), -1, numbers_per_point)[..., :2]  # (rows, points, 2)
    is_shown = points.any(axis=2, keepdims=True)  # a hidden point is 0, 0
    offsets = np.where(is_shown, points - centres, 0)
    points_in_box = (np.abs(offsets) <= _HALF_WITH_MARGIN * sizes).all(axis=(1, 2))
    box_in_image = (np.abs(centres - 0.5) + sizes / 2 <= _HALF_WITH_MARGIN).all(axis=(1, 2))
    if (points_in_box & box_in_image).mean() < 0.9:
        return False

    # A small outline near the image's middle passes those tests too. But its first point is not amid the others,
    # and its second is as close to the first as they are.
    first_is_amid = ((offsets.min(axis=1) < 0) & (offsets.max(axis=1) > 0)).all(axis=1)
    second_is_far = (np.abs(sizes - centres) > _HALF_WITH_MARGIN * sizes).any()
    return bool(has_visibility or first_is_amid.mean() > 0.5 or second_is_far)
