"""Handles SIGTERM and Ctrl-C, so that a step is finished and saved before the run ends."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from detectron2.utils import comm
from torch import distributed

from cst_d2.engine.timeouts import PATIENCE
from cst_d2.utils.errors import Stopped


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Within this block, SIGTERM and Ctrl-C call `handle` with their number. In other threads it does nothing."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    earlier_handlers = {}
    for number in (signal.SIGTERM, signal.SIGINT) if is_main_thread else ():
        earlier_handlers[number] = signal.signal(number, lambda received, _frame: handle(received))
    try:
        yield
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


class StopRequest:
    """Holds back SIGTERM and Ctrl-C until a step is saved. Every process has one, and makes the same calls.

    Args:
        timeout: How long a process waits for the others in `agreed`.
    """

    def __init__(self, timeout: timedelta = PATIENCE) -> None:
        self._signal = 0  # the number of the signal that has come
        self._saved_step: int | None = None  # set while a signal may stop the run at once
        # Over gloo, so that asking does not wait for a GPU.
        self._group: Any = distributed.new_group(backend="gloo", timeout=timeout) if comm.get_world_size() > 1 else None

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within this block a signal is only noted, but a second Ctrl-C raises `Stopped` at once."""
        with on_stop_signals(self._receive):
            yield
        if self._signal:  # it came after the last step
            raise Stopped(self._signal)

    def agreed(self) -> int:
        """Waits for all processes, and returns the number of a signal that any has received, or 0."""
        number = torch.tensor(self._signal)
        if self._group:
            distributed.all_reduce(number, distributed.ReduceOp.MAX, self._group)
        return int(number)

    @contextmanager
    def immediate(self, saved_step: int) -> Iterator[None]:
        """Within this block a signal raises `Stopped` at once. It is for long work after `saved_step` is saved."""
        agreed_signal = self.agreed()  # by now the checkpoint is whole
        if agreed_signal:
            raise Stopped(agreed_signal, saved_step)
        try:
            with _resending_swallowed_stops():
                self._saved_step = saved_step
                if self._signal:
                    raise Stopped(self._signal, saved_step)
                yield
                self.agreed()
        except Exception:
            if self._signal:  # the signal has also ended a loader worker or another process
                raise Stopped(self._signal, saved_step) from None
            raise
        finally:
            self._saved_step = None

    def _receive(self, number: int) -> None:
        is_second_ctrl_c = number == self._signal == signal.SIGINT
        if number == signal.SIGINT or not self._signal:
            self._signal = number
        if is_second_ctrl_c or self._saved_step is not None:
            raise Stopped(number, self._saved_step)


@contextmanager
def _resending_swallowed_stops() -> Iterator[None]:
    """Sends a signal again if Python drops its `Stopped`, as it does in a finaliser or a hook around a fork."""
    earlier_hook = sys.unraisablehook

    def resend(swallowed: sys.UnraisableHookArgs) -> None:
        if isinstance(swallowed.exc_value, Stopped):
            threading.Timer(0.05, os.kill, (os.getpid(), swallowed.exc_value.number)).start()
        else:
            earlier_hook(swallowed)

    sys.unraisablehook = resend
    try:
        yield
    finally:
        sys.unraisablehook = earlier_hook
