"""The progress of long work: lines in a log, a bar on a terminal, and nothing for short work."""

import io
import logging
import queue
import threading

import pytest
from rich.console import Console

from cst_d2.utils import console, progress
from cst_d2.utils.console import logging_to_console
from cst_d2.utils.progress import tracked


@pytest.fixture
def lines(monkeypatch):
    """Makes all work count as long, and gives a queue of the lines that are logged."""
    for name in ("_FIRST_BAR_SECONDS", "_FIRST_LINE_SECONDS", "_LINE_PERIOD_SECONDS", "_REFRESH_SECONDS"):
        monkeypatch.setattr(progress, name, 0.001)
    logged = queue.Queue()
    handler = logging.Handler()
    handler.emit = lambda record: logged.put(record.getMessage())
    monkeypatch.setattr(progress.logger, "handlers", [handler])
    return logged


def wait_for(lines, start):
    while not (line := lines.get(timeout=30)).startswith(start):
        pass
    return line


def test_short_work_shows_nothing(capsys):
    with logging_to_console():
        assert list(tracked("abc", "Spelling")) == ["a", "b", "c"]
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_lines_even_before_the_first_item_is_done(lines, capsys):
    with logging_to_console():
        seen = [wait_for(lines, f"Counting {number}/3") for number in tracked(range(3), "Counting")]
    assert seen[0] == "Counting 0/3"
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "Counting 2/3, 0:00:" in printed.err
    assert "\x1b" not in printed.err


def test_a_terminal_gets_a_bar_and_no_lines(lines, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(console, "console", Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"}))
    with logging_to_console():
        for number in tracked(iter(range(2)), "[red]Counting", total=2):
            wait_for(lines, f"[red]Counting {number}/2")
    assert "[red]Counting" in screen.getvalue()
    assert "━" in screen.getvalue()
    assert "Counting 1/2" not in screen.getvalue()


def test_a_failure_ends_the_display(lines):
    before = set(threading.enumerate())
    with logging_to_console(), pytest.raises(ZeroDivisionError):
        for number in tracked(iter([0]), "Dividing"):
            assert wait_for(lines, "Dividing") == "Dividing 0"
            _ = 1 / number
    assert set(threading.enumerate()) <= before
