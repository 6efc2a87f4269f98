"""What label files say, in one form for all formats, before it is held against the images."""

import io
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec
from yaml import YAMLError

from cst_d2.datasets.split_names import in_order
from cst_d2.structures.dataset import Annotation, Problem
from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import MOST_LEVELS, read_limited

Files = dict[str, list[Path]]
"""The files in a folder, at any depth and sorted, by their suffix in lower case. Gives [] for any other suffix."""

_PEEK = 32_768  # bytes at either end of a file that tell its format
_AT_ONCE = 256  # entries that are parsed


@dataclass(slots=True)
class Record:
    """One image's labels."""

    source: Path  # the label file; the image itself if it has none
    name: str  # what that file calls the image
    file: Path | None = None  # None if the image was not found
    size: tuple[float, float] = (0, 0)  # width and height as stated; 0 if they are not
    annotations: list[tuple[str, Annotation]] = field(default_factory=list)  # each with its place in `source`
    relative: bool = False  # the boxes are fractions of the image
    id: int | str | None = None  # in a COCO file
    splits: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()  # reported only where this image is used

    def note(self, message: str) -> None:
        self.problems += (Problem(str(self.source), message),)


@dataclass
class Labels:
    """A whole data set, with all its splits."""

    path: Path
    classes: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    class_ids: dict[str, str] = field(default_factory=dict)  # the name of each, in a format that has ids
    missing: dict[str, str] = field(default_factory=dict)  # the splits that are stated but not there, and why
    used: set[Path] = field(default_factory=set)  # files that were read, beside the records' sources
    errors: list[str] = field(default_factory=list)  # the messages that `skipping` held back

    def splits(self) -> list[str]:
        return in_order(name for record in self.records for name in record.splits)

    def only(self, split: str) -> Labels:
        return replace(self, records=[record for record in self.records if split in record.splits])

    def all_problems(self) -> list[Problem]:
        return [*self.problems, *(problem for record in self.records for problem in record.problems)]

    def note(self, file: str | Path, message: str) -> None:
        self.problems.append(Problem(str(file), message))

    def leave_out(self, images: Iterable[Path], cause: str) -> None:
        """One problem that counts these image files, if there are any."""
        if files := tuple(sorted(map(str, images))):
            self.problems.append(Problem(str(self.path), f"{cause}: {len(files):,}, such as {files[0]}", files))

    def declare(self, names: list[str], source: Path, ids: list[str] | None = None) -> list[int]:
        """Set the classes, a repeated name once, by default numbered from 0. Returns the position of each name."""
        self.class_ids = dict(zip(ids or map(str, range(len(names))), names, strict=True))
        self.classes = list(dict.fromkeys(names))
        position = {name: index for index, name in enumerate(self.classes)}
        if len(self.classes) < len(names):
            repeated = [name for name in self.classes if names.count(name) > 1]
            self.note(source, f"classes listed more than once are merged: {', '.join(repeated)}")
        return [position[name] for name in names]

    def category(self, name: object) -> int:
        """The position of a class, which is added if it is new."""
        if (name := class_name(name)) not in self.classes:
            self.classes.append(name)
        return self.classes.index(name)

    def reorder(self, classes: list[str]) -> None:
        """Number the labels by `classes`, which has every class of this data set."""
        position, self.classes = [classes.index(name) for name in self.classes], classes
        for record in self.records if position != list(range(len(position))) else ():
            record.annotations = [(at, replace(a, category=position[a.category])) for at, a in record.annotations]

    def skipping(self, file: Path, place: str = "", record: Record | None = None) -> _Skipping:
        """As `parsing`, but what cannot be read becomes a problem, of `record` if that is given, and is left out."""
        return _Skipping(self, file, place, record)


@dataclass(slots=True)
class _Skipping:
    """A class, because it is entered for every object and a generator is slower."""

    labels: Labels
    file: Path
    place: str
    record: Record | None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        cause = error.__cause__ if isinstance(error, UserError) else error
        if not isinstance(cause, _MALFORMED):
            return False
        self.labels.used.add(self.file)
        self.labels.errors.append(_message(self.file, self.place, cause))
        message = f"{self.place} cannot be read ({_cause(cause).rstrip('.')}); left out".lstrip()
        self.record.note(message) if self.record else self.labels.note(self.file, message)
        return True


_MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, MemoryError, OSError),
    *(ElementTree.ParseError, YAMLError),
)


def _cause(error: BaseException) -> str:
    match error:
        case UnicodeError():
            return "it is not UTF-8 text. Save it as UTF-8."
        case json.JSONDecodeError():
            return f"it is not valid JSON ({error})."
        case KeyError():
            return f"{error} is missing."
        case RecursionError():
            return "it is nested too deeply."
        case MemoryError():
            return "there is not enough memory."
        case TypeError() | AttributeError() | IndexError():
            return f"a value is missing or of the wrong kind ({error})."
    return " ".join(str(error).split())


def _message(file: Path, place: str, error: BaseException) -> str:
    return f"{f'{file}, {place},' if place else file} cannot be read: {_cause(error)}"


@contextmanager
def parsing(file: Path, place: str = "") -> Iterator[None]:
    """Turn whatever a malformed file makes the parser raise into an error that names the file and the record."""
    try:
        yield
    except _MALFORMED as error:
        raise UserError(_message(file, place, error)) from error


def looks_like(file: Path, pattern: bytes) -> bool:
    """Whether the start or the end of a file has `pattern`, in any letter case. Only tells formats apart."""
    with suppress(OSError), file.open("rb") as stream:
        start = stream.read(_PEEK)
        stream.seek(max(len(start), file.stat().st_size - _PEEK))
        return bool(re.search(pattern, (start + stream.read()).replace(b"\0", b""), re.IGNORECASE))
    return False


def read_json(file: Path) -> Any:
    with parsing(file):
        return _decoded(read_limited(file))


def _decoded(text: bytes | msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:  # Python's slower parser also takes a byte order mark, UTF-16 and NaN, as people save them
        return json.loads(bytes(text))


def parse_lazily(text: bytes) -> Any:
    """JSON in which the "annotations", or the entries of a list, may stay text until `each_object` reaches them.

    Parsed at once, COCO's annotations would take 2.5 GB.
    """
    try:
        content = msgspec.json.decode(text, type=list[msgspec.Raw] | dict[str, msgspec.Raw])
        if isinstance(content, list):
            return content
        return {
            key: msgspec.json.decode(section, type=list[msgspec.Raw]) if key == "annotations" else _decoded(section)
            for key, section in content.items()
        }
    except ValueError:
        return _decoded(text)


def read_lazily(file: Path) -> Any:
    with parsing(file):
        return parse_lazily(read_limited(file))


def each_object(file: Path, entries: list[Any]) -> Iterator[dict[str, Any]]:
    """What is no JSON object becomes an empty one, and so is reported with its number as any other faulty entry."""
    for start in range(0, len(entries), _AT_ONCE):
        if isinstance((part := entries[start : start + _AT_ONCE])[0], msgspec.Raw):
            with parsing(file):
                part = _decoded(b"[%b]" % b",".join(part))
        yield from [entry if isinstance(entry, dict) else {} for entry in part]


def read_lines(file: Path) -> list[str]:
    with parsing(file):
        if "\0" in (text := read_limited(file).decode("utf-8-sig")):
            raise UnicodeError
        return [line.strip() for line in io.StringIO(text, None).read().split("\n")]


class _WithoutDoctype(ElementTree.TreeBuilder):
    def doctype(self, *_: str) -> None:
        raise ValueError("it has a DOCTYPE, which a label file does not need and whose entities could fill the memory")


def read_xml(file: Path, megabytes: int | None = None) -> ElementTree.Element:
    """The root element. All tags are in lower case and without their namespace."""
    with parsing(file):
        parser = ElementTree.XMLParser(target=_WithoutDoctype())
        level = [root := ElementTree.fromstring(read_limited(file, megabytes), parser)]
        for _ in range(MOST_LEVELS):
            for node in level:
                node.tag = node.tag.rpartition("}")[2].lower()
            if not (level := [child for node in level for child in node]):
                return root
        raise ValueError(f"it is nested more than {MOST_LEVELS} levels deep")


def id_text(value: object) -> str:
    """Scripts mix 1, 1.0 and "1"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def flag(value: object) -> bool:
    return bool(value) and str(value).strip().lower() not in ("", "0", "0.0", "false", "no")


def class_name(value: object) -> str:
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("a class name is empty or is not text")
    return unicodedata.normalize("NFC", str(value).strip())


def stated_size(width: Any, height: Any) -> tuple[float, float]:
    """The image has the last word on its size, so a size that makes no sense counts as not stated."""
    try:
        size = float(width), float(height)
    except TypeError, ValueError, OverflowError:
        return 0, 0
    return size if all(0 < side < math.inf for side in size) else (0, 0)
