"""Fills the templates and writes the page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import jinja2

from cst_d2.media.drawing import class_colour
from cst_d2.report.comparison import describe_comparison
from cst_d2.report.record import read_records
from cst_d2.report.rounds import describe_rounds
from cst_d2.report.single import describe_run
from cst_d2.runs.folder import RunFolder
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import replacing


def write_report(runs: Sequence[Path], out: Path | None = None) -> Path:
    """Writes one HTML page about a run or a folder of rounds, or a page that compares several runs.

    Args:
        runs: The runs' folders.
        out: The page's file. By default it is RUN/report.html for one run, and comparison.html for several.

    Returns:
        The page's path.
    """
    if not runs:
        raise UserError("A report needs at least one run's folder.")
    first_folder = RunFolder(Path(runs[0]))
    default_out = first_folder.report
    if len(runs) == 1 and first_folder.rounds.exists():
        page = _render("rounds.html", describe_rounds(first_folder.path))
    else:
        records = read_records(runs)
        if len(records) == 1:
            page = _render("run.html", describe_run(records[0]))
        else:
            page = _render("comparison.html", describe_comparison(records))
            default_out = Path("comparison.html")

    out = Path(out or default_out)
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file for the page, such as {out / 'report.html'}.")
    if out.exists() and not _is_report(out):
        raise UserError(f"{out} exists and is not a report, so it is left as it is. Choose another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        file.write(page.encode(errors="replace"))  # a file's name need not be valid Unicode
    return out


def _render(template: str, variables: dict[str, Any]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "fixed": _fixed_point,
        "grouped": "{:,}".format,
        "basename": lambda file: PurePath(file).name,
        "colour": lambda index: "#" + bytes(class_colour(index)).hex(),
        "counts": lambda items: Counter(items).most_common(),
    }
    return templates.get_template(template).render(variables)


def _fixed_point(value: float | None, digits: int = 1) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def _is_report(path: Path) -> bool:
    """Says whether a file is empty, or has the title that base.html gives every page."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return not start or (start.startswith(b"<!doctype html>") and " · cst-d2</title>".encode() in start)
