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
    """Prints records on standard error, above any progress bar, and warnings in yellow."""

    def filter(self, record: logging.LogRecord) -> bool:
        """Passes a record unless the user's own logging prints it already, as after `logging.basicConfig()`."""
        root_handlers = logging.getLogger().handlers if logging.getLogger("cst_d2").propagate else []
        active_handlers = [handler for handler in root_handlers if handler.level <= record.levelno]
        their_streams = [getattr(handler, "stream", None) for handler in active_handlers]
        # A progress bar puts proxies in the place of both standard streams.
        standard_streams = [getattr(stream, "rich_proxied_file", stream) for stream in (sys.stderr, sys.stdout)]
        return not any(stream in their_streams for stream in standard_streams)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {record.getMessage()}", style="yellow")
        elif not (console.is_terminal and getattr(record, "routine", False)):
            console.print(record.getMessage())


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Prints no traceback for a line that a full disk refuses. It stays buffered, and closing the file raises."""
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
    """Prints the package's messages of at least `level` on standard error, within a block. Blocks may be nested."""
    is_printing = any(isinstance(handler, _ConsoleHandler) for handler in logging.getLogger("cst_d2").handlers)
    return _handling(logging.NullHandler() if is_printing else _ConsoleHandler(level))


def logging_to_file(path: Path) -> AbstractContextManager[None]:
    """Appends the package's messages to the file `path`, within a block."""
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    return _handling(handler)


def progress_bar() -> Progress:
    """Returns a progress display that shows on a terminal only. Its tasks need a `status` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
