"""Reads CSV tables with a header and a row for each box, as in TensorFlow, DeepForest, Open Images and Kaggle.

Without a class column, every box is of the class `object`. Four zeros are no box. An image that no row lists is left
out and reported.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from cst_d2.datasets.formats.finder import Finder, usual_places
from cst_d2.datasets.formats.foreign import foreign_format
from cst_d2.datasets.formats.shared_rules import are_fractions, leave_out_unboxed, means_nothing
from cst_d2.datasets.formats.spreadsheets import SUFFIXES, Header, Row, Table, as_number, read_header, read_table
from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.parsers import flag, stated_size
from cst_d2.datasets.shapes import Box, centred_box, enclosing
from cst_d2.media import images
from cst_d2.structures.dataset import Annotation
from cst_d2.utils.errors import UserError


class _Layout(Enum):
    """What the four numbers of a box are."""

    CORNERS = "two corners"
    CORNER_AND_SIZE = "the top left corner and the size"
    CENTRE_AND_SIZE = "the centre and the size"

    def box(self, numbers: Sequence[float]) -> Box:
        x, y, third, fourth = numbers
        if self is _Layout.CORNERS:
            return x, y, third, fourth
        if self is _Layout.CORNER_AND_SIZE:
            return x, y, x + third, y + fourth
        return centred_box(x, y, third, fourth)


# Pairs of columns, by their keys. Each may also begin with "bbox" or "box".
_NEAR_CORNER = ("xmin ymin", "minx miny", "x0 y0", "x1 y1", "left top", "xtl ytl", "xleft ytop", "xstart ystart")
_FAR_CORNER = ("xmax ymax", "maxx maxy", "x2 y2", "x1 y1", "right bottom", "xbr ybr", "xright ybottom", "xend yend")
_CENTRE = ("xcenter ycenter", "xcentre ycentre", "centerx centery", "centrex centrey", "cx cy", "xc yc")
_POINT = ("x y",)
_SIZE = ("w h", "width height")
_IMAGE_SIZE = ("imagewidth imageheight", "imgwidth imgheight", "imgw imgh", "width height")

# Columns that hold all four numbers, as in "[10, 20, 30, 10]".
_LIST_COLUMNS = {
    "bboxxyxy": (_Layout.CORNERS,),
    "bboxxywh": (_Layout.CORNER_AND_SIZE,),
    "bboxcxcywh": (_Layout.CENTRE_AND_SIZE,),
    "bbox": tuple(_Layout),
    "box": tuple(_Layout),
    "boundingbox": tuple(_Layout),
}
_CLASS_COLUMNS = (
    *("classname", "labelname", "categoryname", "label", "class", "category", "species", "labels", "classes"),
    *("name", "object", "tag", "classid", "labelid", "categoryid"),
)
_CLASS_ENDINGS = ("class", "label", "category", "species", "type")  # as in cell_type
_CROWD_COLUMNS = ("iscrowd", "isgroupof")
_ROTATION_COLUMNS = ("angle", "rotation", "theta")
_ONLY_CLASS = "object"
_EMPTY_CELLS = ("", "nan", "na", "n/a", "none", "null", "[]")
_JUDGED_IMAGES = 1000  # whose sizes tell an unnamed layout


class _BoxColumns(NamedTuple):
    positions: tuple[int, ...]  # of the four numbers, or of the one column that lists them
    layouts: tuple[_Layout, ...]  # those that the names allow


class _BoxRow(NamedTuple):
    record: Record
    row: Row
    category: int
    numbers: list[float]


def find(path: Path, files: Files) -> list[Path]:
    """Returns the tables of boxes among `files`. A table that the user names is always tried."""
    tables = [file for suffix in SUFFIXES for file in files[suffix]]
    if path.is_file():
        return [file for file in tables if not foreign_format(file)]
    return [file for file in tables if has_boxes(read_header(file))]


def has_boxes(header: Header | None) -> bool:
    """Tests whether a header names the columns of a box."""
    return header is not None and _box_columns(header) is not None


def read(path: Path, finder: Finder) -> Labels:
    """Reads a table of boxes, and finds its images. A row without a box stands for an image without objects."""
    header = read_header(path)
    columns = header and _box_columns(header)
    if not header or not columns:
        raise UserError(
            f"{path} is not a table of boxes: its header lacks a column for the {'box' if header else 'image'}. "
            "Name the columns image, class, xmin, ymin, xmax and ymax."
        )
    _check_header(path, header, columns)
    table = read_table(path, header)
    labels = Labels(path)
    box_rows, unboxed = _read_rows(labels, table, columns)
    places = usual_places(path, finder.images)
    files = finder.locate([record.name for record in labels.records], places, any_suffix=True)
    for record, file in zip(labels.records, files, strict=True):
        record.file = file

    # A row such as "Total" names no image, and must not decide how the others are read.
    telling = [box_row for box_row in box_rows if box_row.record.file] or box_rows
    relative = bool(telling) and are_fractions(_Layout.CORNERS.box(box_row.numbers) for box_row in telling)
    layout = _choose_layout(labels, header, columns, telling, relative)
    _add_boxes(header, box_rows, layout, relative)
    if not relative:
        _state_sizes(table, columns, box_rows, layout)
    leave_out_unboxed(labels, unboxed)
    labels.reorder(sorted(labels.classes))
    return labels


def _pair(header: Header, pairs: Iterable[str], taken: Sequence[int] = ()) -> tuple[int, ...]:
    """Returns the positions of the first pair of columns that the table has and that is not taken, or ()."""
    for prefix in ("bbox", "box", ""):
        for pair in pairs:
            keys = [prefix + key for key in pair.split()]
            if all(key in header.keys and header.keys.index(key) not in taken for key in keys):
                return tuple(header.keys.index(key) for key in keys)
    return ()


def _box_columns(header: Header) -> _BoxColumns | None:
    corner = _pair(header, _NEAR_CORNER)
    point = _pair(header, _POINT)
    far_corner = _pair(header, _FAR_CORNER, taken=corner)
    size = _pair(header, _SIZE)
    choices = (
        (corner or point, far_corner, (_Layout.CORNERS,)),
        (corner, size, (_Layout.CORNER_AND_SIZE,)),
        (_pair(header, _CENTRE), size, (_Layout.CENTRE_AND_SIZE,)),
        (point, size, (_Layout.CORNER_AND_SIZE, _Layout.CENTRE_AND_SIZE)),
    )
    for first, second, layouts in choices:
        if first and second:
            return _BoxColumns(first + second, layouts)
    listed = header.column(_LIST_COLUMNS)
    return None if listed is None else _BoxColumns((listed,), _LIST_COLUMNS[header.keys[listed]])


def _class_column(header: Header) -> int | None:
    other_keys = [key for key in header.keys if key.endswith(_CLASS_ENDINGS)]
    image_key = header.keys[header.image_column]
    return header.column(key for key in (*_CLASS_COLUMNS, *other_keys) if key != image_key)


def _check_header(path: Path, header: Header, columns: _BoxColumns) -> None:
    """Refuses the tables that would be misread."""
    for column in (header.image_column, _class_column(header), *columns.positions):
        if column is not None and header.keys.count(header.keys[column]) > 1:
            raise UserError(f"{path} has several columns called {header.names[column]}. Rename all but one.")
    if _pair(header, ["x3 y3"]):
        raise UserError(f"{path} has rotated boxes, which are not read. Add the columns xmin, ymin, xmax and ymax.")


def _read_rows(labels: Labels, table: Table, columns: _BoxColumns) -> tuple[list[_BoxRow], list[Record]]:
    """Gives `labels` a record for each image, and the classes.

    Returns:
        The rows that have a box, and the records with a row that has a class but no usable box.
    """
    header = table.header
    image_column, class_column = header.image_column, _class_column(header)
    if class_column is None:
        message = f"has no column called class or label, so all its boxes are of one class, {_ONLY_CLASS}"
        labels.note(table.file, message)
    decimal_mark = table.decimal_mark(columns.positions) if len(columns.positions) > 1 else "."
    rotation_column = header.column(_ROTATION_COLUMNS)
    splits = table.splits() or [None] * len(table.rows)
    is_divided = len(set(splits)) > 1

    records: dict[str, Record] = {}
    box_rows, unboxed = [], []
    for row, split in zip(table.rows, splits, strict=True):
        record, is_settled = None, False
        with labels.skipping(table.file, f"line {row.line}"):
            name = row.cells[image_column]
            if not name:
                raise ValueError("it names no image")
            if name not in records:
                records[name] = Record(table.file, name)
            record = records[name]
            if split and is_divided:
                record.add_split(split)
            if any(row.cells[len(header.keys) :]):
                raise ValueError("it has more cells than the header")
            if rotation_column is not None and flag(row.cells[rotation_column].strip("0.,")):
                raise ValueError("its box is rotated, and only upright boxes are read from tables")

            numbers = _numbers([row.cells[column] for column in columns.positions], decimal_mark)
            label = _ONLY_CLASS if class_column is None else row.cells[class_column]
            if numbers and any(numbers):
                box_rows.append(_BoxRow(record, row, labels.category(label), numbers))
            elif not numbers and class_column is not None and not means_nothing(label):
                raise ValueError(f"it has the class {label} but no box")
            is_settled = True  # also by a box of four zeros, which is DeepForest's way to list an empty image
        if record and not is_settled:
            unboxed.append(record)
    labels.records = list(records.values())
    return box_rows, unboxed


def _numbers(cells: list[str], decimal_mark: str) -> list[float]:
    """Returns the four numbers of a box from four cells or from one, or [] if the cells are empty."""
    if all(cell.lower() in _EMPTY_CELLS for cell in cells):
        return []
    if len(cells) == 1:
        cells = re.split(r"[\s,;]+", cells[0].strip("[]() "))
    if len(cells) != 4:
        raise ValueError("its box is not four numbers")
    return [as_number(cell, decimal_mark) for cell in cells]


def _choose_layout(
    labels: Labels, header: Header, columns: _BoxColumns, box_rows: list[_BoxRow], relative: bool
) -> _Layout:
    """Returns the layout that the columns' names state, or else the only one that keeps the boxes in their images."""
    if len(columns.layouts) == 1 or not any(box_row.record.file for box_row in box_rows):
        return columns.layouts[0]  # without images, the boxes are only counted
    files = list(dict.fromkeys(box_row.record.file for box_row in box_rows))[:_JUDGED_IMAGES]
    sizes = {file: (1, 1) if relative else _image_size(file) for file in files}
    margin = 0.01 if relative else 1

    def count_misfits(layout: _Layout) -> int:
        judged = (box_row for box_row in box_rows if box_row.record.file in sizes)
        return sum(not _fits(layout.box(box_row.numbers), sizes[box_row.record.file], margin) for box_row in judged)

    misfits = {layout: count_misfits(layout) for layout in columns.layouts}
    best, second, *_ = sorted(misfits, key=misfits.__getitem__)
    names = ", ".join(header.names[column] for column in columns.positions)
    if len(columns.positions) == 1:
        remedy = "Call the column bbox_xyxy, bbox_xywh or bbox_cxcywh"
    else:
        remedy = "Call the first two columns xmin and ymin, or x_center and y_center"
    if misfits[second] <= 2 * misfits[best]:
        raise UserError(f"{labels.path} is ambiguous: {names} could be {best.value}, or {second.value}. {remedy}.")
    message = f"{names} is read as {best.value}, which fits the images best. {remedy} to state it"
    labels.note(labels.path, message)
    return best


def _image_size(file: Path | None) -> tuple[float, float]:
    try:
        header = images.read_header(str(file))
    except images.UnreadableImage:  # which is reported when the images are checked
        return math.inf, math.inf
    return header.width, header.height


def _fits(box: Box, size: tuple[float, float], margin: float) -> bool:
    x1, y1, x2, y2 = box
    width, height = size
    return -margin <= x1 < x2 <= width + margin and -margin <= y1 < y2 <= height + margin


def _add_boxes(header: Header, box_rows: list[_BoxRow], layout: _Layout, relative: bool) -> None:
    crowd_column, difficult_column = header.column(_CROWD_COLUMNS), header.column(["difficult"])
    for record, row, category, numbers in box_rows:
        annotation = Annotation(layout.box(numbers), category)
        if crowd_column is not None and flag(row.cells[crowd_column].replace("-1", "")):  # Open Images: -1 is unknown
            annotation = replace(annotation, crowd=True)
        if difficult_column is not None and flag(row.cells[difficult_column]):
            annotation = replace(annotation, difficult=True)
        record.annotations.append((f"line {row.line}", annotation))
        record.relative = relative


def _state_sizes(table: Table, columns: _BoxColumns, box_rows: list[_BoxRow], layout: _Layout) -> None:
    """Gives the records the image sizes that the table states. `width` and `height` may also be those of the box."""
    size_columns = _pair(table.header, _IMAGE_SIZE, taken=columns.positions)
    if not size_columns:
        return
    coordinate_columns = columns.positions if len(columns.positions) > 1 else ()  # a list has commas of its own
    decimal_mark = table.decimal_mark([*size_columns, *coordinate_columns])
    sizes = []
    box_sized = 0
    for box_row in box_rows:
        try:
            size = stated_size(*(as_number(box_row.row.cells[column], decimal_mark) for column in size_columns))
        except ValueError:
            size = 0, 0
        x1, y1, x2, y2 = enclosing(layout.box(box_row.numbers))
        box_sized += math.dist(size, (x2 - x1, y2 - y1)) < 2
        sizes.append(size)
    if box_sized <= len(box_rows) / 2:
        for box_row, size in zip(box_rows, sizes, strict=True):
            box_row.record.size = size
