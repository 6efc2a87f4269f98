"""Reads splits from tables: a `split` column as in `metadata.csv`, `train.csv` beside `test.csv`, or `splits.json`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cst_d2.datasets.formats import table as box_table
from cst_d2.datasets.formats.finder import split_folders
from cst_d2.datasets.formats.spreadsheets import SUFFIXES, read_header, read_table
from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.parsers import id_text, looks_like, read_json
from cst_d2.datasets.paths import own_output
from cst_d2.datasets.split_names import SCORING, has_both_sides, innermost_split, mentioned_split, split_name
from cst_d2.datasets.splits.members import RecordIndex, note_lost_names

_MAY_STATE_SPLITS = rb"split|subset|train|test|\bval|is_?val"


class _Statement(NamedTuple):
    """What one file says about splits."""

    file: Path
    members: list[tuple[str, str]]  # the name of an image, and its split
    box_rows: int = 0  # if it is also a table of boxes


def apply_split_tables(labels: Labels, root: Path, files: Files) -> None:
    """Puts the records into the splits that the tables among `files` state.

    Where a record has a split already, a table can take it out of training but never put it in.
    """
    statements = list(_statements(labels, root, files))
    if not statements:
        return
    index = RecordIndex(labels.records, root)
    stated: dict[int, tuple[Record, list[str]]] = {}  # by the record's identity
    for statement in statements:
        for record, split in _find_members(labels, statement, index):
            stated.setdefault(id(record), (record, []))[1].append(split)

    moved = []
    for record, splits in stated.values():
        scoring = [split for split in splits if split in SCORING]
        if not record.splits:
            record.splits = tuple(dict.fromkeys(splits))
        elif scoring and set(record.splits).isdisjoint(SCORING):
            record.splits = tuple(dict.fromkeys(scoring))
            moved.append(record)
    if moved:
        message = f"images of the train split that a table puts into val or test are used only there: {len(moved):,}"
        labels.note(labels.path, f"{message}, such as {moved[0].name}")
    for split in labels.splits():
        labels.missing.pop(split, None)


def _find_members(labels: Labels, statement: _Statement, index: RecordIndex) -> list[tuple[Record, str]]:
    """Returns the records that a table names, each with its split, and notes what it names in vain."""
    records = [index.find(name, split) for name, split in statement.members]
    members = [(record, split) for record, (_, split) in zip(records, statement.members, strict=True) if record]
    labels.used.add(statement.file)
    if not members:
        labels.note(statement.file, "states splits, but names no labelled image of this data set")
        return []

    present = {split for _, split in members}
    lost = [member for record, member in zip(records, statement.members, strict=True) if not record]
    for split in {split for _, split in lost if split in SCORING} - present:
        labels.missing.setdefault(split, f"{statement.file} names no labelled image in it")
    note_lost_names(labels, statement.file, (name for name, split in lost if split in present))

    distinct_records = {id(record): record for record, _ in members}.values()
    box_count = sum(len(record.annotations) for record in distinct_records)
    if box_count and statement.box_rows and statement.box_rows != box_count:
        message = f"has {statement.box_rows:,} rows of boxes where the labels have {box_count:,}; only its splits count"
        labels.note(statement.file, message)
    return members


def _statements(labels: Labels, root: Path, files: Files) -> Iterator[_Statement]:
    candidates = [file for suffix in SUFFIXES for file in files[suffix]]
    # `eggs_test.csv` is a split only beside a table for the other side, which may be the label file itself.
    sides = defaultdict(list)
    for file in candidates:
        sides[file.parent].append(mentioned_split(file.stem))
    candidates += [file for file in files[".json"] if "split" in file.stem.lower()]
    if not candidates:
        return

    label_files = {labels.path, *labels.used, *(record.source for record in labels.records)}
    is_output = own_output(root)
    for file in candidates:
        if file in label_files or is_output(file.parent):
            continue
        if file.suffix.lower() == ".json":
            statement = _read_json(file)
        else:
            named_split = mentioned_split(file.stem) if has_both_sides(sides[file.parent]) else split_name(file.stem)
            statement = _read_table(file, named_split)
        if statement:
            yield statement


def _read_table(file: Path, named_split: str | None) -> _Statement | None:
    """Reads the splits in a table's column, or else takes all its images for the split that it is named after."""
    header = read_header(file) if named_split or looks_like(file, _MAY_STATE_SPLITS) else None
    if header is None:
        return None
    table = read_table(file, header)
    splits = None if named_split in SCORING else table.splits()
    if splits is None and named_split is None:
        return None
    rows = zip(table.values(header.image_column), splits or [named_split] * len(table.rows), strict=True)
    members = list(dict.fromkeys((name, split) for name, split in rows if name and split))

    # On Kaggle, 1.jpg in test.csv is test/1.jpg, even if only train/1.jpg has labels.
    stated_splits = {split for _, split in members}
    with_folder = {split for split in stated_splits if split_folders(file.parent, split)}
    members = [(_in_folder(name, split) if split in with_folder else name, split) for name, split in members]
    return _Statement(file, members, len(table.rows) if box_table.has_boxes(header) else 0)


def _in_folder(name: str, split: str) -> str:
    return name if innermost_split(name.replace("\\", "/").split("/")[:-1]) else f"{split}/{name}"


def _read_json(file: Path) -> _Statement | None:
    """Reads a mapping from the names of splits to lists of images."""
    content = read_json(file) if looks_like(file, rb"\A[^\[]*\{") else {}
    members = [
        (id_text(name), split)
        for key, names in (content.items() if isinstance(content, dict) else ())
        if isinstance(names, list) and (split := split_name(key))
        for name in names
        if isinstance(name, str | int)
    ]
    return _Statement(file, members) if members else None
