"""Filled tables as Markdown, CSV or LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from tabulate import tabulate

from cst_d2.tables.filling import PAPER, Figure, Filled

_LEGEND = "Mean ± sample standard deviation over seeds, with the number of runs in brackets."
_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{sign: "{" + sign + "}" for sign in "[]"},  # after a line break they would be read as its option
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "},
}


def _axes(filled: Filled) -> tuple[list[str], list[str]]:
    cells = filled.table.cells
    return list(dict.fromkeys(cell.row for cell in cells)), list(dict.fromkeys(cell.column for cell in cells))


def _shown(figure: Figure | None, digits: int) -> str:
    if figure is None:
        return "missing"
    spread = "" if figure.deviation is None else f" ± {figure.deviation:.{digits}f}"
    return f"{figure.mean:.{digits}f}{spread}" + (f" ({figure.runs})" if figure.runs else "")


def _grid(filled: Filled) -> list[list[str]]:
    """The headings, then the rows. Sources stand side by side if there is one column, and otherwise in rows."""
    (rows, columns), table = _axes(filled), filled.table

    def shown(row: str, column: str, source: str) -> str:
        return _shown(filled.figures.get((row, column, source)), table.digits)

    if len(columns) == 1:
        body = [[row, *(shown(row, columns[0], source) for source in filled.sources)] for row in rows]
        return [[table.heading, *filled.sources], *body]
    body = [
        [row if source == filled.sources[0] else "", source, *(shown(row, column, source) for column in columns)]
        for row, source in product(rows, filled.sources)
    ]
    return [[table.heading, "", *columns], *body]


def _markdown(tables: Sequence[Filled], notes: Sequence[str]) -> Iterator[str]:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*<>|&$~]|(?<![^\W_])_|(?<=\])\(", r"\\\g<0>", text).replace("\n", " ")

    for filled in tables:
        heading, *body = (list(map(escape, row)) for row in _grid(filled))
        yield f"## {filled.name}: {filled.table.title}\n\n{tabulate(body, heading, 'github', disable_numparse=True)}\n"
    yield "\n\n".join(map(escape, [_LEGEND, *notes]))


def _latex(tables: Sequence[Filled], notes: Sequence[str]) -> Iterator[str]:
    def escape(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    for filled in tables:
        heading, *body = (list(map(escape, row)) for row in _grid(filled))
        caption = filled.table.title + f" (the CST paper's {filled.name})" * (PAPER in filled.sources)
        yield from (r"\begin{table*}", r"\centering\small", rf"\caption{{{escape(caption)}}}")
        yield from (tabulate(body, heading, "latex_raw", disable_numparse=True), r"\end{table*}", "")
    yield "\n\n".join(map(escape, [_LEGEND, *notes]))


def _csv(tables: Sequence[Filled], notes: Sequence[str]) -> Iterator[str]:
    """One line for each figure. A note begins with our own words, so that no name becomes a formula."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["table", "row", "column", "source", "mean", "deviation", "runs", "note"])
    for filled in tables:
        for key in product(*_axes(filled), filled.sources):
            if figure := filled.figures.get(key):
                deviation = None if figure.deviation is None else round(figure.deviation, 4)
                writer.writerow([filled.name, *key, round(figure.mean, 4), deviation, figure.runs, ""])
            else:
                writer.writerow([filled.name, *key, "", "", 0, "missing"])
    writer.writerows(["Note", *[""] * 6, note] for note in notes)
    yield text.getvalue().removesuffix("\n")


FORMATS: dict[str, Callable[[Sequence[Filled], Sequence[str]], Iterator[str]]] = {
    "markdown": _markdown,
    "csv": _csv,
    "latex": _latex,
}
