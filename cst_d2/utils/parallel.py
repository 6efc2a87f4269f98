"""Work on several cores, for Python code that threads cannot speed up."""

import gc
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from cst_d2.utils.hardware import end_with_parent, usable_cores

_MOST_PROCESSES = 8
Item = TypeVar("Item")
Result = TypeVar("Result")


def _start_worker() -> None:
    gc.freeze()  # the collector would copy every page of the parent's objects
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent(signal.SIGKILL)


def in_processes[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], fewest: int = 16
) -> Iterator[Result]:
    """`map`, for a function, items and results that can be pickled. A process is worth it from `fewest` items."""
    count = min(_MOST_PROCESSES, usable_cores(), len(items) // fewest)
    if count < 2 or multiprocessing.current_process().daemon:  # which may have no children
        yield from map(work, items)
        return
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    with ProcessPoolExecutor(count, context, _start_worker) as pool:
        yield from pool.map(work, items, chunksize=min(64, 1 + len(items) // (16 * count)))
