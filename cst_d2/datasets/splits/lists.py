"""Reads splits from text files that list images: darknet's, Pascal VOC's, and a plain `train.txt` or `test.txt`."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.parsers import looks_like, read_lines
from cst_d2.datasets.paths import descend, parts
from cst_d2.datasets.split_names import has_both_sides, mentioned_split, split_name, splits_of_paths
from cst_d2.datasets.splits.members import RecordIndex, note_lost_names

_CLASS_FLAG = re.compile(r"\s+(1|0|-1)$")  # ends each line of VOC's lists for one class

type _Lists = dict[str, list[Path]]  # the files that make up each split


def apply_split_lists(labels: Labels, root: Path, files: Files) -> bool:
    """Puts the records into the splits that the lists among `files` state, and returns whether there are any lists."""
    candidates = _other_text_files(labels, files)
    lists = _darknet_lists(labels, files[".data"], candidates) or _usual_lists(root, candidates)

    @cache
    def index_of(home: Path) -> RecordIndex:
        own_records = [record for record in labels.records if home != root and record.source.is_relative_to(home)]
        return RecordIndex(own_records or labels.records, root)

    for split, list_files in lists.items():
        labels.used.update(list_files)
        lost_lines = defaultdict(list)
        for file in list_files:
            index = index_of(_home(file, root))
            for line in filter(None, read_lines(file)):
                record = _find(index, line, split)
                if record:
                    record.add_split(split)
                else:
                    lost_lines[file].append(line)
        if split not in labels.splits():
            labels.missing[split] = f"{list_files[0]} names no image that is there"
            continue
        for file, lines in lost_lines.items():
            note_lost_names(labels, file, lines)
    return bool(lists or labels.missing)


def _other_text_files(labels: Labels, files: Files) -> list[Path]:
    """Returns the text files that are no label files. The image `test1.jpg` may have its labels in `test1.txt`."""
    if not files[".txt"]:
        return []
    label_files = {record.source for record in labels.records}
    label_files.update(record.file.with_suffix(".txt") for record in labels.records if record.file)
    return [file for file in files[".txt"] if file not in label_files]


def _home(list_file: Path, root: Path) -> Path:
    """Returns the folder that a list speaks of. Of several VOC years, that is only its own."""
    return next((above.parent for above in list_file.parents[:2] if above.name.lower() == "imagesets"), root)


def _find(index: RecordIndex, line: str, split: str) -> Record | None:
    """Returns the record that a list's line names. A class's flag or a label file's path may follow the name."""
    names = dict.fromkeys((line, _CLASS_FLAG.sub("", line), line.split()[0]))
    return next(filter(None, (index.find(name, split) for name in names)), None)


def _darknet_lists(labels: Labels, data_files: list[Path], candidates: list[Path]) -> _Lists:
    """Returns the lists that an `obj.data` names, and notes in `labels` those that do not exist."""
    lists: _Lists = defaultdict(list)
    for data_file in data_files:
        if not looks_like(data_file, rb"(?m)^\W*(train|valid)\s*="):
            continue
        labels.used.add(data_file)
        for line in read_lines(data_file):
            key, _, value = line.partition("=")
            split = split_name(key.strip(), plain=True)
            steps = parts(value.strip(" \t'\""))
            if not split or not steps or "." not in value:
                continue
            # Its paths start in darknet's own folder, so they lose ever more of their start.
            readings = (descend(data_file.parent, *steps[start:]) for start in range(len(steps)))
            list_file = next(filter(Path.is_file, readings), None)
            if list_file:
                lists[split].append(list_file)
            else:
                labels.missing[split] = f"{data_file} names {value.strip()}, which does not exist"

    if lists:  # darknet has no key for a test list
        named = {file for list_files in lists.values() for file in list_files}
        for split, list_files in _usual_lists(data_files[0].parent, candidates).items():
            if split not in lists and split not in labels.missing and list_files[0] not in named:
                lists[split] = list_files
    return lists


def _usual_lists(root: Path, candidates: list[Path]) -> _Lists:
    """Returns all lists in `ImageSets/Main`, and those in the usual folders that are named after a split."""
    voc_files = [file for file in candidates if [step.lower() for step in file.parts[-3:-1]] == ["imagesets", "main"]]
    other_files = [
        file for file in candidates if file.parent == root or file.parent.name.lower() in ("imagesets", "splits")
    ]
    if not voc_files and not any(mentioned_split(file.stem) for file in other_files):
        other_files = _first_folder_with_both_sides(candidates)

    splits = _splits_of_lists(voc_files + other_files)
    lists: _Lists = defaultdict(list)
    class_lists: _Lists = defaultdict(list)
    for file in voc_files + [file for file in other_files if splits[file]]:
        lines = [line for line in read_lines(file) if line]
        if "_" in file.stem and lines and all(map(_CLASS_FLAG.search, lines)):
            class_lists[mentioned_split(file.stem) or file.stem.rpartition("_")[2].lower()].append(file)
        elif splits[file] or lines:
            lists[splits[file] or file.stem.lower()].append(file)

    for split, list_files in list(lists.items()):
        numbers = {re.sub(r"\D", "", file.stem) for file in list_files}
        if len(numbers) > 1:  # folds, such as val1 and val2, are not joined
            del lists[split]
            lists |= {file.stem.lower(): [file] for file in list_files}
    return class_lists | lists


def _splits_of_lists(files: list[Path]) -> dict[Path, str | None]:
    """Returns the split that each list is named after, if any.

    Names with other words, such as `eggs_test.txt`, count only if no file has a plain name, and there is both a
    training and a scoring split among them.
    """
    if any(split_name(file.stem) for file in files):
        return {file: split_name(file.stem) for file in files}
    splits = splits_of_paths({(file.stem,) for file in files} | {()})
    return {file: splits[file.stem,] for file in files}


def _first_folder_with_both_sides(candidates: list[Path]) -> list[Path]:
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for file in candidates:
        by_folder[file.parent].append(file)
    for _, own_files in sorted(by_folder.items()):
        if has_both_sides(split_name(file.stem) for file in own_files):
            return own_files
    return []
