"""Puts the figures of a user's runs beside the paper's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, stdev

from cst_d2.report.record import Record
from cst_d2.tables.paper import METHODS, TABLES, Cell, Table
from cst_d2.tables.placing import Experiment, find_runs, group, same_setup, variant_of

PAPER, YOURS = "Paper", "Yours"
_OWN_DATA = Table(
    "AP on your own data",
    "Method",
    1,
    [
        *(Cell(row, "AP", f"coco/{method}_1pct", (), network) for row, (method, network) in METHODS.items()),
        # The default of `cst-d2 train`.
        Cell("CST without the cycle", "AP", "ablations/table4_dcr_only", (), "teacher1"),
        Cell("CST* without the cycle", "AP", "ablations/table4_dcr_only", (), "fused"),
    ],
)


@dataclass(frozen=True)
class Figure:
    mean: float
    deviation: float | None = None  # of the sample; None for one run
    runs: int | None = None  # None for the paper's


@dataclass
class Filled:
    name: str  # "Table 1"
    table: Table
    sources: list[str] = field(default_factory=list)
    figures: dict[tuple[str, str, str], Figure] = field(default_factory=dict)  # by row, column and source


def fill_tables(paths: Sequence[Path], numbers: Sequence[int]) -> tuple[list[Filled], list[str]]:
    """The tables, and the notes under them."""
    runs = find_runs(paths)
    finished = [run for run in runs if run.finished]
    experiments = group(finished)
    setups: list[list[Experiment]] = []
    for each in sorted(experiments, key=lambda each: not each.variant):  # a supervised run may serve several
        homes = [setup for setup in setups if same_setup(setup[0], each)]
        if not homes:
            setups.append([each])
        for setup in homes:
            setup.append(each)

    sources: dict[str, list[Experiment]] = {YOURS: []}
    notes = []
    for setup in setups:
        if setup[0].settings:
            name = f"{YOURS} [{len(sources)}]"
            notes.append(f"[{len(sources)}] {_describe(setup, setups)}")
            sources[name] = setup
        else:
            sources[YOURS] = setup

    tables = [_fill(f"Table {number}", TABLES[number], sources, own_data=number > 3) for number in numbers]
    own = {name: setup for name, setup in sources.items() if setup and not setup[0].configs}
    if (methods := _fill("Methods", _OWN_DATA, own, own_data=True)).figures:
        tables.insert(0, methods)
    known = {variant_of(cell.config) for table in TABLES.values() for cell in table.cells}
    left_out = {
        "not finished or not scored": [run for run in runs if not run.finished],
        "a variant that no table has": [run for each in experiments if each.variant not in known for run in each.runs],
    }
    return tables, notes + [f"Left out, as {why}: {_names(runs)}." for why, runs in left_out.items() if runs]


def _fill(name: str, table: Table, sources: dict[str, list[Experiment]], *, own_data: bool) -> Filled:
    filled = Filled(name, table)
    for source, setup in sources.items():
        for cell in table.cells:
            for each in setup:
                if cell.config in each.configs or (own_data and each.data and each.variant == variant_of(cell.config)):
                    scores = (run.results.get(cell.network, {}).get(cell.metric) for run in each.runs)
                    if values := [score for score in scores if score is not None]:
                        figure = Figure(mean(values), stdev(values) if values[1:] else None, len(values))
                        filled.figures[cell.row, cell.column, source] = figure
    filled.sources = [source for source in sources if any(key[2] == source for key in filled.figures)] or [YOURS]
    if printed := {(c.row, c.column, PAPER): Figure(*c.printed) for c in table.cells if c.printed}:  # type: ignore[arg-type]
        filled.sources.append(PAPER)
        filled.figures |= printed
    return filled


def _names(runs: Sequence[Record]) -> str:
    return ", ".join(run.name for run in runs)


def _describe(setup: list[Experiment], setups: list[list[Experiment]]) -> str:
    first, runs = setup[0], [run for each in setup for run in each.runs]
    if first.configs:
        changes = ", ".join(f"{key} {value}" for key, value in first.settings.items())
        return f"The paper's data, but with {changes}. Runs: {_names(runs)}."
    siblings = [other[0].settings for other in setups if other[0].data == first.data]
    own = [key for key, value in first.settings.items() if any(other.get(key) != value for other in siblings)]
    changes = "".join(f", {key} {first.settings[key]}" for key in own if key != "validation")
    steps = sorted({run.max_steps for run in runs})
    length = f"{steps[0]:,}" + f" to {steps[-1]:,}" * (len(steps) > 1)
    chosen = " Those images also chose the checkpoint." * (first.settings["TEST.RESULT"] == "best")
    return f"Not the paper's data: {first.data}, {length} steps{changes}.{chosen} Runs: {_names(runs)}."
