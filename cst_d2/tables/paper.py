"""What the paper's tables hold: for each cell the printed figure, and the config that should reproduce it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cell:
    """One figure of a table: where it stands, and which network and metric of which config give it."""

    row: str
    column: str
    config: str  # under configs/, without the suffix
    printed: tuple[float, ...]  # the mean, and the standard deviation if there is one
    network: str = "teacher1"
    metric: str = "AP"


@dataclass(frozen=True)
class Table:
    """A table of the paper, whose figures have `digits` decimals."""

    title: str
    heading: str  # of the rows' names
    digits: int
    cells: Sequence[Cell]


METHODS = {  # a row's name: the start of its configs' names, and its network
    "Supervised": ("supervised", "teacher1"),
    "Unbiased Teacher": ("ut", "teacher1"),
    "CST": ("cst", "teacher1"),
    "CST*": ("cst", "fused"),
}
_COCO: dict[str, list[tuple[float, ...]]] = {  # in the order of METHODS
    "0.5": [(6.83, 0.15), (16.94, 0.23), (19.20, 0.28), (19.65, 0.21)],
    "1": [(9.05, 0.16), (20.75, 0.12), (22.20, 0.18), (22.73, 0.14)],
    "2": [(12.70, 0.15), (24.30, 0.07), (26.17, 0.15), (26.94, 0.10)],
    "5": [(18.47, 0.22), (28.27, 0.11), (29.75, 0.13), (30.83, 0.08)],
    "10": [(23.86, 0.81), (31.50, 0.10), (32.65, 0.21), (33.90, 0.17)],
    "100": [(37.63,), (41.30,), (42.05,), (43.37,)],
}
_VOC = {
    ("VOC", "voc", "AP"): [45.3, 48.7, 50.3, 51.5],
    ("VOC", "voc", "AP50"): [76.3, 77.4, 78.1, 78.7],
    ("VOC-additional", "voc_additional", "AP"): [45.3, 50.3, 52.3, 53.5],
    ("VOC-additional", "voc_additional", "AP50"): [76.3, 78.8, 79.6, 80.5],
}


def _coco(*percents: str) -> list[Cell]:
    cells = []
    for percent in percents:
        for (row, (method, network)), printed in zip(METHODS.items(), _COCO[percent], strict=True):
            cells.append(Cell(row, f"{percent}%", f"coco/{method}_{percent}pct", printed, network))
    return cells


def _voc() -> list[Cell]:
    cells = []
    for (setting, data, metric), figures in _VOC.items():
        for (row, (method, network)), ap in zip(METHODS.items(), figures, strict=True):
            # The two settings differ only in their unlabelled images, so one supervised run serves both.
            config = "voc/supervised_voc" if method == "supervised" else f"voc/{method}_{data}"
            cells.append(Cell(row, f"{setting} {metric}", config, (ap,), network, metric))
    return cells


def _ablation(*rows: tuple[str, str, float]) -> list[Cell]:
    return [Cell(row, "AP", f"ablations/{config}", (ap,)) for row, config, ap in rows]


TABLES = {
    1: Table("AP on COCO, by share of labelled images", "Method", 2, _coco("1", "2", "5", "10", "100")),
    2: Table("AP on COCO with 0.5% of the labels", "Method", 2, _coco("0.5")),
    3: Table("Pascal VOC", "Method", 1, _voc()),
    4: Table(
        "AP with and without the cycle and DCR",
        "Components",
        1,
        _ablation(
            ("Neither", "table4_ut", 20.1),
            ("Cycle", "table4_cycle_only", 21.4),
            ("DCR", "table4_dcr_only", 21.2),
            ("Cycle and DCR", "cst", 21.9),
        ),
    ),
    5: Table(
        "AP by measure of consistency",
        "Measure",
        1,
        _ablation(("JS divergence", "table5_js", 21.5), ("L1 distance", "cst", 21.9)),
    ),
    6: Table(
        "AP by whom a teacher is compared with",
        "Partner",
        1,
        _ablation(
            ("Its own student", "table6_own_student", 21.6),
            ("The other student", "table6_other_student", 21.4),
            ("The other teacher", "cst", 21.9),
        ),
    ),
}
