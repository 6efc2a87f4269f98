"""SHA-256 of values and of files."""

import hashlib
import json
from pathlib import Path
from typing import Any


def digest(content: Any) -> str:
    """Of plain values."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_digest(file: str | Path) -> str:
    hashed = hashlib.sha256()
    with Path(file).open("rb") as stream:
        while part := stream.read(2**20):
            hashed.update(part)
    return hashed.hexdigest()
