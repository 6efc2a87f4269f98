"""Reads CSV tables about images as scripts and spreadsheets save them, and finds their columns by the usual names.

Cells may be separated by commas, semicolons, tabs or `|`, and numbers may have a decimal comma. Column names are
compared without their letter case, signs and units.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cst_d2.datasets.parsers import flag, parsing, read_text
from cst_d2.datasets.split_names import split_name
from cst_d2.utils.errors import UserError

SUFFIXES = (".csv", ".tsv")

# The names of columns as `_column_key` leaves them, the likeliest first.
_IMAGE_COLUMNS = (
    *("imagepath", "imgpath", "filepath", "filename", "imagefilename", "imagefile", "imagename", "imgname", "fname"),
    *("imagenames", "filenames", "imagepaths", "file", "image", "img", "images", "path", "photo", "picture"),
    *("imageurl", "imageid", "imgid", "fileid", "patientid", "frame", "id", "name"),
)
_SPLIT_COLUMNS = ("split", "datasplit", "datasetsplit", "splitname", "subset", "set", "partition", "dataset", "usage")

_DELIMITERS = ",;\t|"
_PEEK_BYTES = 65_536
_LINES_BEFORE_HEADER = 30  # of titles and notes
_FORMULA_GUARD = re.compile(r"^'(?=[-=+@])")  # keeps a spreadsheet from taking text for a formula
_SPACES_IN_NUMBER = re.compile(r"(?<=\d)[\s'’](?=\d{3}\b)")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


class Header(NamedTuple):
    """The row that names a table's columns."""

    names: list[str]  # as written
    keys: list[str]  # in lower case, without signs and units
    delimiter: str
    line: int  # counted from 1

    def column(self, usual_names: Iterable[str]) -> int | None:
        """Returns the position of the first of these column keys that the table has."""
        return next((self.keys.index(name) for name in usual_names if name in self.keys), None)

    @property
    def image_column(self) -> int:
        """The position of the column that names the images."""
        return next(self.keys.index(name) for name in _IMAGE_COLUMNS if name in self.keys)


class Row(NamedTuple):
    """One row below the header."""

    line: int
    cells: list[str]  # without the space around them, and at least one for each column


@dataclass
class Table:
    """A table whose rows are about images."""

    file: Path
    header: Header
    rows: list[Row]

    def values(self, column: int) -> list[str]:
        """Returns one column's cell of each row."""
        return [row.cells[column] for row in self.rows]

    def splits(self) -> list[str | None] | None:
        """Returns the split that each row states, or None if no column states splits.

        That column is known by its values, such as `train` and `Valid`, or is a flag such as `is_test`. Its other
        values, such as `extra`, are splits of their own.

        Raises:
            UserError: If a column is called `split`, but none of its values says which images are trained on.
        """
        for column, key in enumerate(self.header.keys):
            if column == self.header.image_column:
                continue
            values = self.values(column)
            splits = _named_splits(values, key in _SPLIT_COLUMNS) or _flagged_splits(values, key)
            if splits:
                return splits
        split_column = self.header.column(["split"])
        stated = [] if split_column is None else sorted(set(self.values(split_column)) - {""})
        if len(stated) > 1:
            raise UserError(
                f"{self.file} has a split column with the values {', '.join(stated[:5])}, which do not say which "
                "images are trained on. Write train, val or test in it, or give the column another name."
            )
        return None

    def decimal_mark(self, columns: Sequence[int]) -> str:
        """Returns whether the numbers in these columns have a decimal "." or ",". The other mark groups thousands.

        Raises:
            UserError: If nothing tells whether a number such as 1.234 is about one or about a thousand.
        """
        numbers = [(row.line, row.cells[column]) for row in self.rows for column in columns]
        undecided = []
        for line, number in numbers:
            marks = re.findall(r"[.,](?=\d)", number)
            if marks and not _GROUPED[marks[-1]].fullmatch(number):
                return marks[-1]
            if marks:
                undecided.append((line, number, marks[-1]))
        if not undecided or self.header.delimiter == ",":  # which goes with a decimal point
            return "."
        line, number, mark = undecided[0]
        if not any(other.isdecimal() and int(other) for _, other in numbers):  # so all have three decimals
            return mark
        raise UserError(
            f'{self.file}, line {line}: the "{mark}" in {number} could mark decimals or thousands. '
            "Save the table with commas between its cells, and without thousands separators."
        )


def read_header(file: Path) -> Header | None:
    """Finds a table's header, which may lie below a title. Returns None unless it has a column of images."""
    try:
        with file.open("rb") as stream:
            start = stream.read(_PEEK_BYTES)
    except OSError:
        return None
    # Whatever is not UTF-8 is passed over here, so that the table is still recognised and `read_table` names the fault.
    text = start.replace(b"\0", b"").decode("utf-8-sig", errors="ignore")
    lines = io.StringIO(text, newline=None).read().split("\n")[: _LINES_BEFORE_HEADER + 1]
    candidates = []
    for number, line in enumerate(lines, start=1):
        for delimiter in _DELIMITERS:
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            keys = [_column_key(name) for name in names]
            if not set(keys).isdisjoint(_IMAGE_COLUMNS):
                candidates.append(Header(names, keys, delimiter, number))
    # A title may be "Images" too, but the header has more cells.
    return max(candidates, key=lambda header: sum(map(bool, header.keys)), default=None)


def read_table(file: Path, header: Header) -> Table:
    """Reads the rows below a table's header, less blank rows and repeats of the header."""
    lines = io.StringIO(read_text(file)).readlines()[header.line :]
    # Unless it is strict, a stray quotation mark would make one cell of all the rows after it.
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    rows = []
    with parsing(file):
        for raw_cells in reader:
            cells = [_FORMULA_GUARD.sub("", cell.strip()) for cell in raw_cells]
            cells += [""] * (len(header.names) - len(cells))
            if any(cells) and cells != header.names:
                rows.append(Row(header.line + reader.line_num, cells))
    return Table(file, header, rows)


def as_number(text: str, decimal_mark: str) -> float:
    """Parses a cell with the `Table.decimal_mark` of its column. Raises ValueError if it is no number."""
    plain = unicodedata.normalize("NFKC", text).replace("−", "-")
    whole, _, decimals = _SPACES_IN_NUMBER.sub("", plain).partition(decimal_mark)
    grouping_mark = "," if decimal_mark == "." else "."
    if _GROUPED[grouping_mark].fullmatch(whole):
        whole = whole.replace(grouping_mark, "")
    try:
        if grouping_mark not in whole:
            return float(f"{whole}.{decimals}" if decimals else whole)
    except ValueError:
        pass
    raise ValueError(f'"{text}" is not a number')


def _column_key(name: str) -> str:
    """Returns `xmin` for `X_Min (px)`."""
    without_unit = re.sub(r"\(.*\)|\[.*\]|[ _](px|pixels?)$", "", name.lower())
    return re.sub(r"[\W_]", "", without_unit)


def _named_splits(values: list[str], has_usual_name: bool) -> list[str | None] | None:
    """Reads a column as splits, or returns None. One with an unusual name must hold only splits, and two or more."""
    splits: dict[str, str | None] = {}
    for value in dict.fromkeys(filter(None, values)):
        splits[value] = split_name(value, plain=not has_usual_name)
        if not splits[value] and not has_usual_name:
            return None
    if len(set(splits.values()) - {None}) < (1 if has_usual_name else 2):
        return None
    return [splits.get(value) or value.lower() or None for value in values]


def _flagged_splits(values: list[str], key: str) -> list[str | None] | None:
    """Reads a column such as `is_train`, or fastai's `is_valid`."""
    split = split_name(key.removeprefix("is"), plain=True) if key.startswith("is") else None
    if not split or not {value.lower() for value in values} <= {"", "0", "1", "true", "false", "yes", "no"}:
        return None
    flags = [flag(value) for value in values]
    if split == "val" and sum(flags) > len(flags) / 2:  # then it says which rows are sound
        return None
    other = "test" if split == "train" else "train"
    return [split if is_set else other for is_set in flags]
