"""Writing files so that a reader finds the old content or the new, never a part; and telling content apart."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from cst_d2.errors import UserError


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
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: Any, *, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent) + "\n")


def require_new(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """For an --out that is a file. Makes its folder."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, but --out names a file.")
    if path.exists() and any(path.samefile(each) for each in inputs if each.exists()):
        raise UserError(f"{path} is also an input. Choose another --out.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Choose another --out, or pass --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)


def digest(content: Any) -> str:
    """Of plain values."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_digest(file: str | Path) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()
