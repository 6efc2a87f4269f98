"""What a process asks of the machine: its cores, how it frees memory, and to end with its parent."""

import ctypes
import gc
import multiprocessing
import os
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The numbers of glibc's `mallopt` and of Linux's `prctl`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_PR_SET_PDEATHSIG = 1


def usable_cores() -> int:
    """Returns the number of cores that this process may run on, which on a cluster are fewer than the machine has."""
    return os.process_cpu_count() or 1


def keep_freed_memory(*, huge: bool = True) -> None:
    """Has glibc reuse large blocks of memory, for the rest of the process. With another C library it does nothing.

    By default glibc hands each large block back to the system, and every page of the next tensor faults anew.
    This changes the whole process, so only commands call it, never the library.

    Args:
        huge: Keep blocks of any size. Otherwise those over 32 MB still go back, as does free memory beyond 256 MB.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if huge:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    else:
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turns off the garbage collector within a block that makes millions of small objects.

    Python would search them for cycles again and again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def end_with_parent() -> None:
    """Has this process killed when its parent dies, so that no orphan holds a GPU or goes on writing.

    Only Linux offers that. Elsewhere it does nothing.
    """
    if sys.platform != "linux":
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent = multiprocessing.parent_process()
    if parent is not None and os.getppid() != parent.pid:  # it has died already
        os.kill(os.getpid(), signal.SIGKILL)
