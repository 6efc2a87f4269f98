"""What this process asks of the machine: its cores, how it frees memory, and to end with its parent."""

import ctypes
import gc
import multiprocessing
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager


def usable_cores() -> int:
    """The cores this process may run on, which on a cluster are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory(*, huge: bool = True) -> None:
    """Have glibc reuse large blocks. By default it hands each back, and every page of the next tensor faults anew.

    Unless `huge`, blocks over 32 MB still go back, as does free memory beyond 256 MB.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold, m_mmap_max = -1, -3, -4
        ctypes.CDLL(None).mallopt(*((m_mmap_max, 0) if huge else (m_mmap_threshold, 2**25)))
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1 if huge else 2**28)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For reading millions of small objects, which Python would search for cycles again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def end_with_parent(number: int) -> None:
    """On Linux, have this signal sent when the parent dies, so that no orphan holds a GPU or goes on writing."""
    if platform.system() == "Linux":
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, number)
        if (parent := multiprocessing.parent_process()) and os.getppid() != parent.pid:  # it has died already
            os.kill(os.getpid(), number)
