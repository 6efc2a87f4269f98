"""What this process asks of the machine: its cores, and two settings of the C library."""

import ctypes
import os
import platform


def usable_cores() -> int:
    """The cores this process may run on, which on a cluster are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it hands each back, and every page of the next tensor faults anew."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)


def end_with_parent(number: int) -> None:
    """On Linux, have this signal sent when the parent dies, so that no orphan holds a GPU or goes on writing."""
    if platform.system() == "Linux":
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, number)
