"""Work on several cores, for Python code that threads cannot speed up."""

import gc
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from cst_d2.utils.hardware import end_with_parent, usable_cores

_MOST_PROCESSES = 8


def _start_worker() -> None:
    gc.freeze()  # the collector would copy every page of the parent's objects
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent()


def in_processes[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], fewest: int = 16
) -> Iterator[Result]:
    """Yields `work(item)` for each item, in order, from as many processes as are worth starting.

    Args:
        work: A function that can be pickled, as its arguments and results must be.
        items: Its arguments.
        fewest: The number of items that make one more process worth its start.
    """
    processes = min(_MOST_PROCESSES, usable_cores(), len(items) // fewest)
    # Where a fork is unsafe or absent, a worker would import the user's script again, and run it if it has no guard.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if processes < 2 or not can_fork:
        yield from map(work, items)
        return
    chunk_size = min(64, 1 + len(items) // (16 * processes))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker) as pool:
        yield from pool.map(work, items, chunksize=chunk_size)
