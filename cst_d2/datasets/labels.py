"""What label files say, in one form for all formats, before it is checked against the images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cst_d2.datasets.parsers import MALFORMED, class_name, describe_fault, fault_message
from cst_d2.datasets.split_names import in_order
from cst_d2.structures.dataset import Annotation, Problem
from cst_d2.utils.errors import UserError

Files = dict[str, list[Path]]
"""The files at any depth in a folder, sorted, by their suffix in lower case. Any other suffix gives an empty list."""


@dataclass(slots=True)
class Record:
    """The labels of one image, as its label file states them.

    Attributes:
        source: The label file, or the image itself if it has none.
        name: What the label file calls the image.
        file: The image, or None if it was not found.
        size: The stated width and height, or (0, 0).
        annotations: Each object with its place in `source`, such as "line 3", for messages.
        relative: Whether the boxes are fractions of the image instead of pixels.
        id: The image's id in a COCO file.
        splits: The splits that the image is in. It may be in both `train` and `trainval`.
        problems: Faults that are reported only where this image is used.
    """

    source: Path
    name: str
    file: Path | None = None
    size: tuple[float, float] = (0, 0)
    annotations: list[tuple[str, Annotation]] = field(default_factory=list)
    relative: bool = False
    id: int | str | None = None
    splits: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()

    @property
    def has_label_file(self) -> bool:
        """Whether any label file speaks of the image."""
        return self.source != self.file

    def note(self, message: str) -> None:
        """Adds a problem of this image's label file."""
        self.problems += (Problem(str(self.source), message),)

    def add_split(self, split: str) -> None:
        """Puts the image into a further split."""
        if split not in self.splits:
            self.splits += (split,)


@dataclass
class Labels:
    """A whole data set with all its splits, as its label files state it.

    Attributes:
        path: The file or folder that was read.
        classes: The names that the annotations' categories index.
        records: One for each image.
        problems: Faults of the data set as a whole.
        class_ids: The class name of each id, in a format that has ids.
        missing: The splits that are stated but not there, each with the cause.
        used: The files that were read, beside the records' sources.
        errors: The messages that `skipping` held back.
    """

    path: Path
    classes: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    class_ids: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    used: set[Path] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)

    def splits(self) -> list[str]:
        """Returns the names of the splits that have images."""
        return in_order(split for record in self.records for split in record.splits)

    def only(self, split: str) -> Labels:
        """Returns a shallow copy with the records of one split."""
        return replace(self, records=[record for record in self.records if split in record.splits])

    def all_problems(self) -> list[Problem]:
        """Returns the problems of the whole data set, followed by those of its records."""
        return [*self.problems, *(problem for record in self.records for problem in record.problems)]

    def note(self, file: str | Path, message: str) -> None:
        """Adds a problem of `file`."""
        self.problems.append(Problem(str(file), message))

    def leave_out(self, images: Iterable[Path], cause: str) -> None:
        """Adds one problem that counts these image files, if there are any. It removes no record."""
        files = tuple(sorted(map(str, images)))
        if files:
            self.problems.append(Problem(str(self.path), f"{cause}: {len(files):,}, such as {files[0]}", files))

    def declare(self, names: list[str], source: Path, ids: Sequence[str] = ()) -> list[int]:
        """Sets the classes from a list, merging repeated names.

        Args:
            names: The classes in their order.
            source: The file that lists them.
            ids: The id of each name. By default they are numbered from 0.

        Returns:
            The position in `classes` of each of `names`.
        """
        self.class_ids = dict(zip(ids or map(str, range(len(names))), names, strict=True))
        self.classes = list(dict.fromkeys(names))
        if len(self.classes) < len(names):
            repeated = [name for name in self.classes if names.count(name) > 1]
            self.note(source, f"classes listed more than once are merged: {', '.join(repeated)}")
        positions = {name: position for position, name in enumerate(self.classes)}
        return [positions[name] for name in names]

    def category(self, name: object) -> int:
        """Returns the position of a class, which is added if it is new."""
        name = class_name(name)
        if name not in self.classes:
            self.classes.append(name)
        return self.classes.index(name)

    def reorder(self, classes: list[str]) -> None:
        """Renumbers the annotations by `classes`, which must have every class of this data set."""
        new_positions = [classes.index(name) for name in self.classes]
        self.classes = classes
        if new_positions == list(range(len(new_positions))):
            return
        for record in self.records:
            record.annotations = [
                (place, replace(annotation, category=new_positions[annotation.category]))
                for place, annotation in record.annotations
            ]

    def skipping(self, file: Path, place: str = "", record: Record | None = None) -> _Skipping:
        """Returns a context manager that turns a malformed part of a file into a problem, so that reading goes on.

        Args:
            file: The file that the block reads.
            place: The part of it, such as "object 2".
            record: The record that gets the problem. By default the data set gets it.
        """
        return _Skipping(self, file, place, record)


@dataclass(slots=True)
class _Skipping:
    """See `Labels.skipping`. It is entered for every object, and `contextlib.contextmanager` would be slower."""

    labels: Labels
    file: Path
    place: str
    record: Record | None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        cause = error.__cause__ if isinstance(error, UserError) else error
        if not isinstance(cause, MALFORMED):
            return False
        self.labels.used.add(self.file)
        self.labels.errors.append(fault_message(self.file, self.place, cause))
        message = f"{self.place} cannot be read ({describe_fault(cause).rstrip('.')}); left out".lstrip()
        if self.record:
            self.record.note(message)
        else:
            self.labels.note(self.file, message)
        return True
