"""SIGTERM and Ctrl-C: a step is finished and saved first."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from detectron2.utils import comm
from torch import distributed

from cst_d2.utils.errors import Stopped

PATIENCE = timedelta(hours=1)  # the others wait this long while the first process scores an evaluation


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _frame: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class StopRequest:
    """Holds back SIGTERM and Ctrl-C until a step is saved. Every process has one, and makes the same calls."""

    def __init__(self) -> None:
        self._signal = 0
        self._saved: int | None = None
        # Over gloo, so that asking does not wait for a GPU.
        self._group = distributed.new_group(backend="gloo", timeout=PATIENCE) if comm.get_world_size() > 1 else None

    def _receive(self, number: int) -> None:
        again = number == self._signal == signal.SIGINT
        self._signal = number if number == signal.SIGINT else self._signal or number
        if again or self._saved is not None:
            raise Stopped(number, self._saved)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within this block a signal is only noted, but a second Ctrl-C stops at once."""
        with on_stop_signals(self._receive):
            yield
        if self._signal:  # it came after the last step
            raise Stopped(self._signal)

    def agreed(self) -> int:
        """The signal that any process has received, or 0. It waits for all of them."""
        number = torch.tensor(self._signal)
        if self._group:
            distributed.all_reduce(number, distributed.ReduceOp.MAX, self._group)
        return int(number)

    @contextmanager
    def immediate(self, saved: int) -> Iterator[None]:
        """Within this block a signal stops at once. For long work after the checkpoint of step `saved`."""
        if number := self.agreed():  # and by now the checkpoint is whole
            raise Stopped(number, saved)
        report = sys.unraisablehook

        def send_again(swallowed: sys.UnraisableHookArgs) -> None:
            """Python drops what is raised in a finaliser, or in a hook around a fork."""
            if isinstance(stop := swallowed.exc_value, Stopped):
                threading.Timer(0.05, os.kill, (os.getpid(), stop.number)).start()
            else:
                report(swallowed)

        try:
            self._saved, sys.unraisablehook = saved, send_again
            if self._signal:
                raise Stopped(self._signal, saved)
            yield
            self.agreed()
        except Exception:
            if self._signal:  # the signal has also ended a loader worker or another process
                raise Stopped(self._signal, saved) from None
            raise
        finally:
            self._saved, sys.unraisablehook = None, report
