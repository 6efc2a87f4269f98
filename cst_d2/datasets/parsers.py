"""Parses JSON, XML and text files within the input limits, and turns their faults into messages that name the file."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec
from yaml import YAMLError

from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import MOST_LEVELS, read_limited

# What a parser, or the code that walks through its result, raises on a malformed file.
MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    MemoryError,
    OSError,
    csv.Error,
    ElementTree.ParseError,
    YAMLError,
)

_PEEK_BYTES = 32_768  # at either end of a file, to tell its format
_ENTRIES_AT_ONCE = 256


def describe_fault(error: BaseException) -> str:
    """Says in a user's words what one of the `MALFORMED` errors means."""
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


def fault_message(file: Path, place: str, error: BaseException) -> str:
    """Returns the sentence that reports `error` at a `place` in a file, such as "line 3". The place may be empty."""
    subject = f"{file}, {place}," if place else str(file)
    return f"{subject} cannot be read: {describe_fault(error)}"


@contextmanager
def parsing(file: Path, place: str = "") -> Iterator[None]:
    """Turns whatever a malformed file makes the block raise into a `UserError` that names the file and the place."""
    try:
        yield
    except MALFORMED as error:
        raise UserError(fault_message(file, place, error)) from error


def looks_like(file: Path, pattern: bytes) -> bool:
    """Tests whether the start or the end of a file matches a regular expression, in any letter case.

    This only tells formats apart. A file that cannot be opened matches nothing.
    """
    try:
        with file.open("rb") as stream:
            start = stream.read(_PEEK_BYTES)
            stream.seek(max(len(start), file.stat().st_size - _PEEK_BYTES))
            end = stream.read()
    except OSError:
        return False
    text = (start + end).replace(b"\0", b"")  # so that a UTF-16 file reaches the reader, which says what is wrong
    return re.search(pattern, text, re.IGNORECASE) is not None


def read_json(file: Path) -> Any:
    """Parses a whole JSON file."""
    with parsing(file):
        return _parse_json(read_limited(file))


def _parse_json(text: bytes | msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:  # Python's slower parser also takes the NaN that Python's own writer leaves
        return json.loads(bytes(text))


def parse_lazily(text: bytes) -> Any:
    """Parses JSON, but leaves the entries of a top-level list, or of "annotations", as text for `each_object`.

    Parsed at once, the annotations of COCO's training set would take 2.5 GB.
    """
    try:
        content = msgspec.json.decode(text, type=list[msgspec.Raw] | dict[str, msgspec.Raw])
        if isinstance(content, list):
            return content
        return {
            key: msgspec.json.decode(section, type=list[msgspec.Raw]) if key == "annotations" else _parse_json(section)
            for key, section in content.items()
        }
    except ValueError:
        return _parse_json(text)


def read_lazily(file: Path) -> Any:
    """Reads a JSON file as `parse_lazily` parses it."""
    with parsing(file):
        return parse_lazily(read_limited(file))


def each_object(file: Path, entries: list[Any]) -> Iterator[dict[str, Any]]:
    """Yields the entries of a JSON list in `file`, parsing those that `parse_lazily` left as text.

    An entry that is no JSON object becomes an empty one, so that it is reported by its number like any faulty entry.
    """
    for start in range(0, len(entries), _ENTRIES_AT_ONCE):
        batch = entries[start : start + _ENTRIES_AT_ONCE]
        if isinstance(batch[0], msgspec.Raw):
            with parsing(file):
                batch = _parse_json(b"[%b]" % b",".join(batch))
        yield from [entry if isinstance(entry, dict) else {} for entry in batch]


def read_text(file: Path) -> str:
    """Reads a UTF-8 file, with any line ends."""
    with parsing(file):
        text = read_limited(file).decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        return io.StringIO(text, newline=None).read()


def read_lines(file: Path) -> list[str]:
    """Returns every line of a UTF-8 file, blank ones too, without the space around it."""
    return [line.strip() for line in read_text(file).split("\n")]


class _TreeWithoutDoctype(ElementTree.TreeBuilder):
    def doctype(self, *_: str) -> None:
        raise ValueError("it has a DOCTYPE, which a label file does not need and whose entities could fill the memory")


def read_xml(file: Path, megabytes: int | None = None) -> ElementTree.Element:
    """Parses an XML file, and returns its root with all tags in lower case and without their namespace.

    Args:
        file: It must not have a DOCTYPE.
        megabytes: The limit on its size, in place of the usual one for XML files.
    """
    with parsing(file):
        parser = ElementTree.XMLParser(target=_TreeWithoutDoctype())
        root = ElementTree.fromstring(read_limited(file, megabytes), parser)
        level = [root]
        for _ in range(MOST_LEVELS):
            for node in level:
                node.tag = node.tag.rpartition("}")[2].lower()
            level = [child for node in level for child in node]
            if not level:
                return root
        raise ValueError(f"it is nested more than {MOST_LEVELS} levels deep")


def id_text(value: object) -> str:
    """Returns an id as text that is the same for 1, 1.0 and "1", which scripts mix."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def flag(value: object) -> bool:
    """Reads a yes or no, such as `iscrowd`, that may be written as a number or as text."""
    return bool(value) and str(value).strip().lower() not in ("", "0", "0.0", "false", "no")


def class_name(value: object) -> str:
    """Returns a class's name without the space around it and in composed Unicode. Raises ValueError if it is empty."""
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("a class name is empty or is not text")
    return unicodedata.normalize("NFC", str(value).strip())


def stated_size(width: Any, height: Any) -> tuple[float, float]:
    """Returns the size that a label file states for an image, or (0, 0) if it makes no sense.

    That is no error, because the image has the last word on its size.
    """
    try:
        size = float(width), float(height)
    except TypeError, ValueError, OverflowError:
        return 0, 0
    return size if all(0 < side < math.inf for side in size) else (0, 0)
