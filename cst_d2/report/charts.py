"""Curves as SVG. No text of the user's enters a figure: the page sets titles and legends in HTML."""

import base64
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#333333")
_STROKES = ("solid", "dashed", "dotted")  # the same words in matplotlib and in CSS
_MOST_MARKED_POINTS = 20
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
    """A figure, and the text that the page sets around it."""

    title: str
    svg: str  # in base 64
    across: str  # what the horizontal axis shows
    legend: list[tuple[str, str, str]]  # name, colour, stroke
    marked: bool  # whether it shows the end of a burn-in


class _Line(NamedTuple):
    name: str
    colour: str
    stroke: str
    points: np.ndarray  # (N, 2)


def thin(curve: np.ndarray, most: int = 300) -> np.ndarray:
    """Reduces a curve of shape (N, 2) to at most `most` points, each the mean of its neighbours."""
    stretches = np.array_split(curve, min(most, len(curve)))
    return np.array([stretch.mean(axis=0) for stretch in stretches])


def chart(
    title: str,
    curves: Mapping[str, np.ndarray | None],
    burn_ins: Iterable[int] = (),
    across: str = "step",
    from_zero: bool = True,
) -> Chart | None:
    """Draws curves into one chart, or returns None if there is no curve.

    Args:
        title: The chart's heading.
        curves: By name, points of shape (N, 2), or None. A missing curve keeps its colour, so that a run has the same
            one in every chart.
        burn_ins: The steps at which a burn-in ends, which are marked by vertical lines.
        across: What the horizontal axis shows.
        from_zero: Whether the vertical axis starts at 0.
    """
    lines = []
    for index, (name, curve) in enumerate(curves.items()):
        if curve is not None:
            colour = _COLOURS[index % len(_COLOURS)]
            stroke = _STROKES[index // len(_COLOURS) % len(_STROKES)]
            lines.append(_Line(name, colour, stroke, thin(curve)))
    if not lines:
        return None

    last_step = max(line.points[:, 0].max() for line in lines)
    marked_steps = {step for step in burn_ins if 0 < step <= last_step}
    svg = _draw(lines, marked_steps, across, from_zero)
    legend = [(line.name, line.colour, line.stroke) for line in lines]
    return Chart(title, base64.b64encode(svg).decode(), across, legend, bool(marked_steps))


def _draw(lines: list[_Line], marked_steps: set[int], across: str, from_zero: bool) -> bytes:
    """Returns the figure as SVG."""
    largest_x, largest_y = np.concatenate([line.points for line in lines]).max(axis=0)
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(4.6, 2.7), layout="constrained")
        axes = figure.subplots()
        for step in marked_steps:
            axes.axvline(step, color="#8c959f", linestyle="dashed", linewidth=1)
        for _, colour, stroke, points in lines:
            marker = "o" if len(points) <= _MOST_MARKED_POINTS else ""
            axes.plot(*points.T, color=colour, linestyle=stroke, marker=marker, markersize=3.5, clip_on=False)
        axes.set(xlabel=across, ylim=(0, 1.08 * largest_y or 1) if from_zero else (None, None))
        if across in ("round", "labelled images"):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if across == "step":
            axes.set_xlim(0, 1.02 * largest_x or 1)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(axis="y")
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def sparkline(curve: np.ndarray) -> str:
    """Returns a curve of shape (N, 2) as the `points` of an SVG polyline, in a box of 100 by 20 with 0 at its foot."""
    values = thin(curve, 25)[:, 1] if len(curve) > 1 else curve[[0, 0], 1]
    xs = np.linspace(0, 100, len(values))
    ys = 19 - 18 * values / (values.max() or 1)
    return " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs, ys, strict=True))
