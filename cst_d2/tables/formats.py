"""Filled tables as Markdown, CSV or LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from tabulate import tabulate

from cst_d2.tables.filling import PAPER, Figure, FilledTable

_LEGEND = "Mean ± sample standard deviation over seeds, with the number of runs in brackets."
_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{sign: "{" + sign + "}" for sign in "[]"},  # after a line break they would be read as its option
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "},
}


def _axes(filled: FilledTable) -> tuple[list[str], list[str]]:
    """Returns the names of a table's rows and of its columns."""
    cells = filled.table.cells
    return list(dict.fromkeys(cell.row for cell in cells)), list(dict.fromkeys(cell.column for cell in cells))


def _shown(figure: Figure | None, digits: int) -> str:
    if figure is None:
        return "missing"
    spread = "" if figure.deviation is None else f" ± {figure.deviation:.{digits}f}"
    runs = f" ({figure.runs})" if figure.runs else ""
    return f"{figure.mean:.{digits}f}{spread}{runs}"


def _grid(filled: FilledTable) -> list[list[str]]:
    """Returns the headings, then the rows. Sources stand side by side if there is one column, and otherwise in rows."""
    rows, columns = _axes(filled)
    table = filled.table

    def shown(row: str, column: str, source: str) -> str:
        return _shown(filled.figures.get((row, column, source)), table.digits)

    if len(columns) == 1:
        body = [[row, *(shown(row, columns[0], source) for source in filled.sources)] for row in rows]
        return [[table.heading, *filled.sources], *body]
    body = []
    for row, source in product(rows, filled.sources):
        row_name = row if source == filled.sources[0] else ""
        body.append([row_name, source, *(shown(row, column, source) for column in columns)])
    return [[table.heading, "", *columns], *body]


def _markdown(tables: Sequence[FilledTable], notes: Sequence[str]) -> Iterator[str]:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*<>|&$~]|(?<![^\W_])_|(?<=\])\(", r"\\\g<0>", text).replace("\n", " ")

    for filled in tables:
        heading, *body = (list(map(escape, row)) for row in _grid(filled))
        yield f"## {filled.name}: {filled.table.title}\n\n{tabulate(body, heading, 'github', disable_numparse=True)}\n"
    yield "\n\n".join(map(escape, [_LEGEND, *notes]))


def _latex(tables: Sequence[FilledTable], notes: Sequence[str]) -> Iterator[str]:
    def escape(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    for filled in tables:
        heading, *body = (list(map(escape, row)) for row in _grid(filled))
        caption = filled.table.title
        if PAPER in filled.sources:
            caption += f" (the CST paper's {filled.name})"
        yield from (r"\begin{table*}", r"\centering\small", rf"\caption{{{escape(caption)}}}")
        yield from (tabulate(body, heading, "latex_raw", disable_numparse=True), r"\end{table*}", "")
    yield "\n\n".join(map(escape, [_LEGEND, *notes]))


def _csv(tables: Sequence[FilledTable], notes: Sequence[str]) -> Iterator[str]:
    """Yields one line for each figure. A note begins with our own words, so that no name becomes a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["table", "row", "column", "source", "mean", "deviation", "runs", "note"])
    for filled in tables:
        for key in product(*_axes(filled), filled.sources):
            figure = filled.figures.get(key)
            if figure:
                deviation = None if figure.deviation is None else round(figure.deviation, 4)
                writer.writerow([filled.name, *key, round(figure.mean, 4), deviation, figure.runs, ""])
            else:
                writer.writerow([filled.name, *key, "", "", 0, "missing"])
    writer.writerows(["Note", *[""] * 6, note] for note in notes)
    yield text.getvalue().removesuffix("\n")


# Each takes the tables and their notes, and yields the text in pieces that go on lines of their own.
FORMATS: dict[str, Callable[[Sequence[FilledTable], Sequence[str]], Iterator[str]]] = {
    "markdown": _markdown,
    "csv": _csv,
    "latex": _latex,
}
