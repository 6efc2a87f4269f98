"""Messages and progress bars, on standard error and in a run's log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True, force_jupyter=False)
ROUTINE = {"routine": True}
"""Pass as `extra` for a line that a terminal does not need, because its progress bar says the same."""


class _ConsoleHandler(logging.Handler):
    def filter(self, record: logging.LogRecord) -> bool:
        """Not what the user's own logging prints already, as it does after `logging.basicConfig()`."""
        theirs = logging.getLogger().handlers if logging.getLogger("cst_d2").propagate else []
        streams = [getattr(each, "stream", None) for each in theirs if each.level <= record.levelno]
        # A progress bar puts proxies in the place of both.
        return all(getattr(each, "rich_proxied_file", each) not in streams for each in (sys.stderr, sys.stdout))

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {record.getMessage()}", style="yellow")
        elif not (console.is_terminal and getattr(record, "routine", False)):
            console.print(record.getMessage())


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """No traceback for each line that a full disk refuses. It stays buffered, and closing the file raises."""
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)


@contextmanager
def _handling(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("cst_d2")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


def logging_to_console(level: int = logging.INFO) -> AbstractContextManager[None]:
    active = any(isinstance(handler, _ConsoleHandler) for handler in logging.getLogger("cst_d2").handlers)
    return _handling(logging.NullHandler() if active else _ConsoleHandler(level))


def logging_to_file(path: Path) -> AbstractContextManager[None]:
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    return _handling(handler)


def progress_bar() -> Progress:
    """Shows on a terminal only. Its tasks need a `status` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
