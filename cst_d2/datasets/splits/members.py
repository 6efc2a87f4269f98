"""Finds the records that the names in a list or a table of splits mean."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.path_index import PathIndex
from cst_d2.datasets.paths import suffix_of

_LABEL_SUFFIXES = (".xml", ".json", ".txt")


class RecordIndex:
    """Looks records up by the end of their image's path, or by that of a label file that is theirs alone.

    Args:
        records: The records to choose from.
        root: The data set's folder. The names of the folders above it do not count.
    """

    def __init__(self, records: Sequence[Record], root: Path) -> None:
        self._records = records
        self._root = root.parts
        images = (self._below_root(record.file) if record.file else record.name for record in records)
        self._images = PathIndex(images, any_suffix=True)
        self._label_files: PathIndex | None = None

    def find(self, name: str, split: str | None) -> Record | None:
        """Returns the only record that a name, listed for `split`, can mean. Its suffix may be absent or differ."""
        if suffix_of(name) in _LABEL_SUFFIXES:
            name = name.rpartition(".")[0]
            positions = self._by_label_file(name, split) or self._images.find(name, split)
        else:
            positions = self._images.find(name, split) or self._by_label_file(name, split)
        return self._records[positions[0]] if len(positions) == 1 else None

    def _by_label_file(self, name: str, split: str | None) -> list[int]:
        if self._label_files is None:
            stems = (self._below_root(record.source).rpartition(".")[0] for record in self._records)
            self._label_files = PathIndex(stems, any_suffix=True)
        return self._label_files.find(name, split)

    def _below_root(self, file: Path) -> str:
        steps = file.parts
        depth = len(self._root)
        return "/".join(steps[depth:] if steps[:depth] == self._root else steps[-3:])


def note_lost_names(labels: Labels, file: Path, names: Iterable[str]) -> None:
    """Adds one problem for the names in a list or a table that mean no record, if there are any."""
    lost = list(dict.fromkeys(names))
    if lost:
        is_voc = any(record.source.suffix.lower() == ".xml" for record in labels.records[:1])
        fault = "has no XML file" if is_voc else "was not found in the data set"
        others = f", as are {len(lost) - 1:,} more" if len(lost) > 1 else ""
        labels.note(file, f"{lost[0]} {fault}, or several files could be meant; left out{others}")
