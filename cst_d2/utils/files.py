"""The files that this package writes: a reader finds the old content or the new, never a part."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import yaml

from cst_d2.utils.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a scratch file that takes the place of `path` once it is complete and on disk."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:  # a full disk does not say which file it refused
        raise (
            OSError(error.errno, error.strerror, str(path)) if error.errno and not error.filename else error
        ) from None
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: Any, *, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent) + "\n")


def load_record(file: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    """A file that this package wrote; empty if it is not there."""
    try:
        return dict(parse(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError, KeyError, yaml.YAMLError) as error:
        raise UserError(f"{file} is damaged: {error}") from error


def load_json(file: Path) -> dict[str, Any]:
    return load_record(file, json.loads)


def require_new(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """For an --out that is a file. Makes its folder."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, but --out names a file.")
    if path.exists() and any(path.samefile(each) for each in inputs if each.exists()):
        raise UserError(f"{path} is also an input. Choose another --out.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Choose another --out, or pass --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
