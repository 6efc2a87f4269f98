"""The rows of YOLO label files: boxes, outlines, key points, and DOTA's oriented boxes."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from cst_d2.datasets.formats.yolo_classes import number_classes
from cst_d2.datasets.labels import Labels, Record, read_lines
from cst_d2.datasets.shapes import enclosing
from cst_d2.structures.dataset import Annotation
from cst_d2.structures.masks import Polygons

SIGN = rb"(?m)^\W*\d[\d.]*([ \t,;]+-?[\d.][\d.,e+-]*){4}"
_Row = tuple[str, float | str, list[float]]  # its place, its class by number or by name, and the other numbers


def read_rows(
    labels: Labels, root: Path, names: list[str] | None, class_list: Path | None, *, keypoints: bool = False
) -> Labels:
    """Fills the records from their label files. See `number_classes` for the other arguments."""
    files: list[tuple[Record, list[_Row]]] = []
    unreadable = []
    for record in labels.records:
        rows = _rows(record, labels) if record.source != record.file else []
        if record.problems and not rows:  # or its objects would pass for background
            labels.problems += record.problems
            unreadable += [record.file] if record.file else []
        else:
            files.append((record, rows))
    labels.records = [record for record, _ in files]
    labels.leave_out(unreadable, "images whose label file cannot be read are left out")

    numbers: dict[Path, set[int]] = defaultdict(set)
    for record, rows in files:
        if record.source != record.file:
            numbers[record.source.parent] |= {int(c) for _, c, _ in rows if isinstance(c, float) and c.is_integer()}
    positions = number_classes(labels, numbers, root, names, class_list)
    tracked = _tracked([rows for _, rows in files])
    if not keypoints and not tracked and _are_keypoints([row for r, rows in files if r.relative for *_, row in rows]):
        keypoints = True
        labels.note(
            labels.path, "the rows look like boxes with key points, and are read so although kpt_shape is not set"
        )
    for number, (record, rows) in enumerate(files):
        own = positions.get(record.source.parent, [])
        for place, category, row in rows:
            if isinstance(category, str):
                record.annotations.append((place, Annotation(enclosing(row), labels.category(category))))
            elif category.is_integer() and 0 <= category < len(own):
                values = row[:-2] if number in tracked else row
                record.annotations.append((place, _annotation(values, own[int(category)], keypoints)))
            else:
                record.note(f"{place} has the unknown class {category:g}; left out")
    return labels


def _rows(record: Record, labels: Labels) -> list[_Row]:
    rows: list[_Row] = []
    lines = []
    with labels.skipping(record.source, record=record):
        lines = read_lines(record.source)
    for number, line in enumerate(lines, start=1):
        if not line or line.startswith(("#", "imagesource:", "gsd:")):
            continue
        with labels.skipping(record.source, place := f"line {number}", record):
            if len(words := line.split()) >= 9 and any(letter.isalpha() for letter in words[8].strip("0123456789.e-+")):
                name = words[8:-1] if len(words) > 9 and words[-1].isdigit() else words[8:]
                rows.append((place, " ".join(name), [float(word) for word in words[:8]]))
                record.relative = False  # DOTA: four corners in pixels, a name and a difficulty
                continue
            category, *values = map(float, words)
            if len(values) < 4:
                raise ValueError("it is not a class number followed by a box or an outline")
            rows.append((place, category, values))
    return rows


def _annotation(values: list[float], category: int, keypoints: bool) -> Annotation:
    if keypoints or len(values) < 6:
        x, y, width, height = values[:4]
        return Annotation((x - width / 2, y - height / 2, x + width / 2, y + height / 2), category)
    outline, mask = values[: len(values) // 2 * 2], None  # an odd last number is a score
    with suppress(ValueError):  # such a box is reported when it meets its image
        mask = Polygons.of([outline])
    return Annotation(enclosing(outline), category, mask=mask)


def _tracked(files: list[list[_Row]]) -> set[int]:
    """The files whose rows end in a score and a tracker's id. A last 1 alone may be a point on the image's edge."""

    def has_id(row: list[float]) -> bool:
        return (
            len(row) >= 6 and len(row) % 2 == 0 and row[-1].is_integer() and row[-1] >= 1 and not _has_visibility(row)
        )

    fitting = {number for number, rows in enumerate(files) if all(has_id(row) for *_, row in rows)}
    ids = [row[-1] for number in fitting for *_, row in files[number]]
    return fitting if max(ids, default=1) > 1 or (len(fitting) == len(files) and len(ids) > 1) else set()


def _has_visibility(row: list[float]) -> bool:
    """Whether a box is followed by key points as x, y and a visibility of 0, 1 or 2."""
    return len(row) >= 7 and len(row) % 3 == 1 and all(value in (0, 1, 2) for value in row[6::3])


def _are_keypoints(rows: list[list[float]]) -> bool:
    """Whether the rows are boxes with key points rather than outlines: of one length, with the points in the box."""
    rows = [row for row in rows if len(row) > 5]
    if len({len(row) for row in rows}) != 1 or not np.abs(table := np.array(rows)).max() < 1e6:
        return False
    step = 3 if all(map(_has_visibility, rows)) else 2
    if (table.shape[1] - 4) % step:
        return False
    centres, sizes = table[:, None, :2], table[:, None, 2:4]
    points = table[:, 4:].reshape(len(rows), -1, step)[..., :2]
    offsets = np.where(points.any(axis=2, keepdims=True), points - centres, 0)  # a hidden point is 0, 0
    in_box = (np.abs(offsets) <= 0.55 * sizes).all(axis=(1, 2))
    in_image = (np.abs(centres - 0.5) + sizes / 2 <= 0.55).all(axis=(1, 2))
    # A small outline near the image's middle passes those tests too. But its first point is not amid the others,
    # and its second is as close as they are.
    amid = ((offsets.min(axis=1) < 0) & (offsets.max(axis=1) > 0)).all(axis=1)
    second_apart = (np.abs(sizes - centres) > 0.55 * sizes).any()
    return bool((in_box & in_image).mean() >= 0.9 and (step == 3 or amid.mean() > 0.5 or second_apart))
