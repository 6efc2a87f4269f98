"""Keeps a second job out of a run's folder."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path, purpose: str) -> Iterator[None]:
    """Makes `folder`, and removes it again if it stays empty. The system frees the lock of a job that is killed."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".{purpose}.lock"
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock's, this stays behind when workers fork
            taken = not os.path.samestat(os.fstat(file.fileno()), path.stat())  # its last holder has just removed it
        except OSError as error:
            if not (taken := error.errno in (errno.EACCES, errno.EAGAIN, errno.ENOENT)):
                logger.warning("The file system of %s has no locks, so nothing keeps a second job out of it.", folder)
        if taken:
            raise UserError(f"Another job is writing into {folder}. Let it end, or choose another folder.")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                for each in made:
                    each.rmdir()


def visible(folder: Path) -> set[str]:
    """The names in `folder`, less locks, half-written files and whatever else is hidden."""
    return {path.name for path in folder.iterdir() if not path.name.startswith(".")} if folder.exists() else set()
