"""Curves as SVG. No text of the user's enters a figure: the page sets titles and legends in HTML."""

import base64
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#333333")
_STROKES = ("solid", "dashed", "dotted")  # the same words in matplotlib and in CSS
_STYLE = {
    "svg.hashsalt": "cst_d2",  # the same page from the same files
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "axes.labelcolor": "#57606a",
    "xtick.color": "#57606a",
    "ytick.color": "#57606a",
    "grid.color": "#e6e9ed",
}


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str  # in base 64
    across: str  # what the horizontal axis shows
    legend: list[tuple[str, str, str]]  # name, colour, stroke
    marked: bool  # whether it shows the end of a burn-in


def thin(curve: np.ndarray, most: int = 300) -> np.ndarray:
    """At most `most` of the (N, 2) points, as means of neighbours."""
    return np.array([part.mean(axis=0) for part in np.array_split(curve, min(most, len(curve)))])


def chart(
    title: str,
    curves: Mapping[str, np.ndarray | None],
    burn_ins: Iterable[int] = (),
    across: str = "step",
    from_zero: bool = True,
) -> Chart | None:
    """None if there is no curve. A missing curve keeps its colour, so that a run has the same in every chart."""
    lines = [
        (name, _COLOURS[index % len(_COLOURS)], _STROKES[index // len(_COLOURS) % len(_STROKES)], thin(curve))
        for index, (name, curve) in enumerate(curves.items())
        if curve is not None
    ]
    if not lines:
        return None
    steps, values = np.concatenate([points for *_, points in lines]).T
    marks = {step for step in burn_ins if 0 < step <= steps.max()}
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(4.6, 2.7), layout="constrained")
        axes = figure.subplots()
        for step in marks:
            axes.axvline(step, color="#8c959f", linestyle="dashed", linewidth=1)
        for _, colour, stroke, points in lines:
            marker = "o" if len(points) <= 20 else ""
            axes.plot(*points.T, color=colour, linestyle=stroke, marker=marker, markersize=3.5, clip_on=False)
        axes.set(xlabel=across, ylim=(0, 1.08 * values.max() or 1) if from_zero else (None, None))
        if across in ("round", "labelled images"):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if across == "step":
            axes.set_xlim(0, 1.02 * steps.max() or 1)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(axis="y")
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    svg = base64.b64encode(buffer.getvalue()).decode()
    return Chart(title, svg, across, [line[:3] for line in lines], bool(marks))


def sparkline(curve: np.ndarray) -> str:
    """The `points` of an SVG polyline in a box of 100 by 20, with 0 at the bottom."""
    values = thin(curve, 25)[:, 1] if len(curve) > 1 else curve[[0, 0], 1]
    heights = 19 - 18 * values / (values.max() or 1)
    return " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(np.linspace(0, 100, len(values)), heights, strict=True))
