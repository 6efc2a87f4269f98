"""Shows that long work is going on: as a bar on a terminal, and as a line now and then in a log."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from datetime import timedelta

from cst_d2.utils.console import ROUTINE, progress_bar

logger = logging.getLogger(__name__)
_FIRST_BAR_SECONDS = 2.0
_FIRST_LINE_SECONDS = 5.0
_LINE_PERIOD_SECONDS = 30.0
_REFRESH_SECONDS = 0.5


def tracked[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yields `items`, and shows on standard error how many are done. Work that ends within seconds shows nothing.

    Args:
        items: An item counts as done when the next one is asked for.
        description: What is being done, such as "Predicting".
        total: The expected number of items. By default their length, if they have one.
    """
    display = _Display(description, len(items) if total is None and isinstance(items, Sized) else total)
    display.start()
    try:
        for item in items:
            yield item
            display.done_count += 1
    finally:
        display.has_ended.set()
        display.join()


class _Display(threading.Thread):
    """Draws the bar and logs the lines. It is a thread, because one item may take minutes."""

    def __init__(self, description: str, total: int | None) -> None:
        super().__init__(daemon=True)
        self.done_count = 0
        self.has_ended = threading.Event()
        self._description = description
        self._total = total

    def run(self) -> None:
        """Shows the progress until `has_ended` is set."""
        began = time.monotonic()
        if self.has_ended.wait(_FIRST_BAR_SECONDS):
            return
        line_due = _FIRST_LINE_SECONDS
        bar = progress_bar()
        bar.live.transient = True
        task = bar.add_task(self._description, total=self._total, completed=self.done_count, status="")
        with bar:
            while not self.has_ended.wait(_REFRESH_SECONDS):
                seconds = time.monotonic() - began
                time_left = self._time_left(seconds)
                bar.update(task, completed=self.done_count, status=time_left)
                if seconds >= line_due:
                    line_due = seconds + _LINE_PERIOD_SECONDS
                    logger.info("%s", self._line(time_left), extra=ROUTINE)

    def _time_left(self, seconds: float) -> str:
        if not self._total or not 0 < self.done_count < self._total:
            return ""
        seconds_left = seconds * (self._total - self.done_count) / self.done_count
        return f"{timedelta(seconds=round(seconds_left))} left"

    def _line(self, time_left: str) -> str:
        count = f"{self.done_count:,}/{self._total:,}" if self._total else f"{self.done_count:,}"
        return f"{self._description} {count}, {time_left}".removesuffix(", ")
