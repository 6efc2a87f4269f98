"""What the machine offers."""

import os


def usable_cores() -> int:
    """The cores this process may run on, which on a cluster are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
