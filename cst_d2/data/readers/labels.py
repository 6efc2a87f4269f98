"""What label files say, in one form for all formats, before it is held against the images."""

import io
import json
import math
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from yaml import YAMLError

from cst_d2.structures.dataset import Annotation, Problem
from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import read_limited

Box = tuple[float, float, float, float]


@dataclass(slots=True)
class Record:
    """One image's labels."""

    source: Path  # the label file
    name: str  # what that file calls the image
    file: Path | None = None  # None if the image was not found
    size: tuple[float, float] = (0, 0)  # width and height as stated; 0 if they are not
    annotations: list[tuple[str, Annotation]] = field(default_factory=list)  # each with its place in `source`
    relative: bool = False  # the boxes are fractions of the image
    id: int | str | None = None  # in a COCO file


@dataclass
class Labels:
    path: Path
    classes: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    class_ids: dict[str, str] = field(default_factory=dict)  # the name of each, in a format that has ids

    def note(self, file: str | Path, message: str) -> None:
        self.problems.append(Problem(str(file), message))

    def declare(self, names: list[str], source: Path, ids: list[str] | None = None) -> list[int]:
        """Set the classes, a repeated name once, by default numbered from 0. Returns the position of each name."""
        self.class_ids = dict(zip(ids or map(str, range(len(names))), names, strict=True))
        self.classes = list(dict.fromkeys(names))
        position = {name: index for index, name in enumerate(self.classes)}
        if len(self.classes) < len(names):
            repeated = [name for name in self.classes if names.count(name) > 1]
            self.note(source, f"classes listed more than once are merged: {', '.join(repeated)}")
        return [position[name] for name in names]


@contextmanager
def parsing(file: Path, place: str = "") -> Iterator[None]:
    """Turn whatever a malformed file makes the parser raise into an error that names the file and the record."""
    where = f"{file}, {place}," if place else file
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{where} cannot be read: it is not UTF-8 text. Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        raise UserError(f"{where} cannot be read: it is not valid JSON ({error}).") from error
    except KeyError as error:
        raise UserError(f"{where} cannot be read: {error} is missing.") from error
    except RecursionError as error:
        raise UserError(f"{where} cannot be read: it is nested too deeply.") from error
    except MemoryError as error:
        raise UserError(f"{where} cannot be read: there is not enough memory.") from error
    except (TypeError, AttributeError, IndexError) as error:
        raise UserError(f"{where} cannot be read: a value is missing or of the wrong kind ({error}).") from error
    except (ValueError, LookupError, OverflowError, ParseError, YAMLError, OSError) as error:
        raise UserError(f"{where} cannot be read: {' '.join(str(error).split())}") from error


def read_json(file: Path) -> Any:
    with parsing(file):
        return json.loads(read_limited(file))


def read_lines(file: Path) -> list[str]:
    with parsing(file):
        return [line.strip() for line in io.StringIO(read_limited(file).decode("utf-8-sig"), None).read().split("\n")]


def id_text(value: object) -> str:
    """Scripts mix 1, 1.0 and "1"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def class_name(value: object) -> str:
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("a class name is empty or is not text")
    return unicodedata.normalize("NFC", str(value).strip())


def stated_size(width: Any, height: Any) -> tuple[float, float]:
    """The image has the last word on its size, so a size that makes no sense counts as not stated."""
    try:
        size = float(width), float(height)
    except (TypeError, ValueError):
        return 0, 0
    return size if all(0 < side < math.inf for side in size) else (0, 0)


def enclosing(coordinates: Iterable[Any]) -> Box:
    """The box around x, y, x, y, ..."""
    values = [float(value) for value in coordinates]
    if len(values) % 2:
        raise ValueError("an outline has an odd number of coordinates")
    if not all(map(math.isfinite, values)):
        return math.nan, math.nan, math.nan, math.nan
    xs, ys = values[::2] or [0.0], values[1::2] or [0.0]
    return min(xs), min(ys), max(xs), max(ys)
