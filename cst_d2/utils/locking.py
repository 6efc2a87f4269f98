"""Keeps a second job out of a run's folder."""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


def _lock(file: IO[str]) -> None:
    """Locks an open file for this process, or raises `OSError`. The system frees the lock when the process ends."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not `flock`, which the libraries for locks use: forked loader workers would inherit it and outlive the job.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _try_lock(file: IO[str], path: Path) -> bool:
    """Locks `file`, which was opened from `path`. Returns False if another job holds it."""
    try:
        _lock(file)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())  # or its last holder has just removed it
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN, errno.ENOENT):
            return False
        logger.warning("The file system of %s has no locks, so nothing keeps a second job out of it.", path.parent)
        return True


@contextmanager
def locked(folder: Path, purpose: str) -> Iterator[None]:
    """Holds a lock on `folder` within a block. The folder is made if need be, and removed again if it stays empty.

    Args:
        folder: The folder that the job writes into.
        purpose: The lock's name. Jobs with different purposes do not exclude each other.

    Raises:
        UserError: If another job holds the lock.
    """
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock_path = folder / f".{purpose}.lock"
    with lock_path.open("a") as lock_file:
        if not _try_lock(lock_file, lock_path):
            raise UserError(f"Another job is writing into {folder}. Let it end, or choose another folder.")
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes no open file, and no system removes a folder that has files
                lock_path.unlink(missing_ok=True)
                for new_folder in new_folders:
                    new_folder.rmdir()


def visible(folder: Path) -> set[str]:
    """Returns the names in `folder`, less locks, half-written files and whatever else is hidden."""
    if not folder.exists():
        return set()
    return {path.name for path in folder.iterdir() if not path.name.startswith(".")}
