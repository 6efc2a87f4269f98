"""`cst-d2 report`: one HTML page about one run or several."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="One run's folder, or several to compare.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="By default RUN/report.html, or comparison.html.")] = None,
) -> None:
    """Write one HTML page about a run, or one that compares several."""
    from cst_d2.report import write_report

    print(write_report(runs, out))
