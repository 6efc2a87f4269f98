"""Fills the templates and writes the page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath

import jinja2

from cst_d2.outputs.drawing import class_colour
from cst_d2.report.comparison import compare
from cst_d2.report.record import read_records
from cst_d2.report.rounds import describe_rounds
from cst_d2.report.single import describe
from cst_d2.runs.folder import RunFolder
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import replacing


def _fixed(value: float | None, digits: int = 1) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def _is_report(path: Path) -> bool:
    """By the title that base.html gives every page. An empty file may be replaced too."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return not start or (start.startswith(b"<!doctype html>") and " · cst-d2</title>".encode() in start)


def write_report(runs: Sequence[Path], out: Path | None = None) -> Path:
    """Returns the page's path: `out`, or else RUN/report.html for one run and comparison.html for several."""
    if not runs:
        raise UserError("A report needs at least one run's folder.")
    if len(runs) == 1 and RunFolder(Path(runs[0])).rounds.exists():
        template, content = "rounds.html", describe_rounds(Path(runs[0]))
    elif len(records := read_records(runs)) == 1:
        template, content = "run.html", describe(records[0])
    else:
        template, content = "comparison.html", compare(records)
    out = Path(out or (template if template == "comparison.html" else RunFolder(Path(runs[0])).report))
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file for the page, such as {out / 'report.html'}.")
    if out.exists() and not _is_report(out):
        raise UserError(f"{out} exists and is not a report, so it is left as it is. Choose another --out.")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "fixed": _fixed,
        "grouped": "{:,}".format,
        "basename": lambda file: PurePath(file).name,
        "colour": lambda index: "#" + bytes(class_colour(index)).hex(),
        "counts": lambda items: Counter(items).most_common(),
    }
    page = templates.get_template(template).render(content)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        file.write(page.encode(errors="replace"))  # a file's name need not be valid Unicode
    return out
