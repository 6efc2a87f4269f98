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
    """Opens a scratch file that takes the place of `path` once it is complete and on disk."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:  # a full disk does not say which file it refused
        if error.errno and not error.filename:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Writes `text` to `path` as UTF-8, replacing the file in one step."""
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: Any, *, indent: int | None = 2) -> None:
    """Writes `content` to `path` as JSON, replacing the file in one step. Without `indent` it is one line."""
    write_text(path, json.dumps(content, indent=indent) + "\n")


def load_record(file: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    """Reads a file that this package wrote, with `parse`. A missing one gives an empty dict.

    Raises:
        UserError: If the file does not hold a mapping.
    """
    try:
        return dict(parse(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError, KeyError, yaml.YAMLError) as error:
        raise UserError(f"{file} is damaged: {error}") from error


def load_json(file: Path) -> dict[str, Any]:
    """Reads a JSON object that this package wrote. A missing file gives an empty dict."""
    return load_record(file, json.loads)


def require_new(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Checks that a command may write the file that its --out names, and makes the file's folder.

    Args:
        path: The file to write.
        overwrite: Whether an existing file may be replaced.
        inputs: The files that the command reads, which are never replaced.
    """
    if path.is_dir():
        raise UserError(f"{path} is a folder, but --out names a file.")
    if path.exists() and any(path.samefile(input_file) for input_file in inputs if input_file.exists()):
        raise UserError(f"{path} is also an input. Choose another --out.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Choose another --out, or pass --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
