"""SHA-256 of values and of files."""

import hashlib
import json
from pathlib import Path
from typing import Any


def digest(content: Any) -> str:
    """Returns the SHA-256, in hexadecimal, of a value that JSON can hold. The order of a dict's keys does not count."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_digest(file: str | Path) -> str:
    """Returns the SHA-256 of a file's bytes, in hexadecimal."""
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
