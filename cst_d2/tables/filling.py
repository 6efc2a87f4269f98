"""Puts the figures of a user's runs beside the paper's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import mean, stdev

from cst_d2.report.record import Record
from cst_d2.tables.paper import METHODS, TABLES, Cell, Table
from cst_d2.tables.placing import Experiment, find_runs, group_into_experiments, same_setup, variant_of

PAPER = "Paper"
YOURS = "Yours"
_OWN_DATA = Table(
    "AP on your own data",
    "Method",
    1,
    [
        *(Cell(row, "AP", f"coco/{method}_1pct", (), network) for row, (method, network) in METHODS.items()),
        Cell("CST without the cycle", "AP", "ablations/table4_dcr_only", (), "teacher1"),
        Cell("CST* without the cycle", "AP", "ablations/table4_dcr_only", (), "fused"),
    ],
)


type Setup = list[Experiment]  # experiments that differ only in their method, and so share a column


@dataclass(frozen=True)
class Figure:
    """A score, as the mean over seeds."""

    mean: float
    deviation: float | None = None  # of the sample; None for one run
    runs: int | None = None  # None for the paper's


@dataclass
class FilledTable:
    """A table with its figures. A source of figures is the paper, or one setup of the user's."""

    name: str  # "Table 1"
    table: Table
    sources: list[str] = field(default_factory=list)
    figures: dict[tuple[str, str, str], Figure] = field(default_factory=dict)  # by row, column and source


def fill_tables(paths: Sequence[Path], numbers: Sequence[int]) -> tuple[list[FilledTable], list[str]]:
    """Fills some of the paper's tables with the scores of the user's runs.

    Args:
        paths: Runs, or folders that hold runs.
        numbers: The tables' numbers in the paper.

    Returns:
        The tables, and the notes under them. Runs on other data than the paper's add a table of methods in front.
    """
    runs = find_runs(paths)
    experiments = group_into_experiments([run for run in runs if run.finished])
    setups = _group_into_setups(experiments)

    # The setup with the paper's settings is "Yours". Any other gets a number and a note.
    setup_by_source: dict[str, Setup] = {YOURS: []}
    notes = []
    for setup in setups:
        if setup[0].settings:
            number = len(setup_by_source)
            notes.append(f"[{number}] {_describe(setup, setups)}")
            setup_by_source[f"{YOURS} [{number}]"] = setup
        else:
            setup_by_source[YOURS] = setup

    tables = []
    on_own_data = {source: setup for source, setup in setup_by_source.items() if setup and not setup[0].configs}
    methods = _fill("Methods", _OWN_DATA, on_own_data, takes_own_data=True)
    if methods.figures:
        tables.append(methods)
    for number in numbers:
        is_ablation = number > 3
        tables.append(_fill(f"Table {number}", TABLES[number], setup_by_source, takes_own_data=is_ablation))
    return tables, notes + _notes_on_unused(runs, experiments)


def _group_into_setups(experiments: Sequence[Experiment]) -> list[Setup]:
    """Groups experiments that may share a column. A supervised one may serve several, so those are placed last."""
    setups: list[Setup] = []
    for experiment in sorted(experiments, key=lambda experiment: not experiment.variant):
        matching_setups = [setup for setup in setups if same_setup(setup[0], experiment)]
        for setup in matching_setups:
            setup.append(experiment)
        if not matching_setups:
            setups.append([experiment])
    return setups


def _fill(name: str, table: Table, setup_by_source: dict[str, Setup], *, takes_own_data: bool) -> FilledTable:
    """Fills one table. With `takes_own_data`, a run on other data than the paper's fills the cell of its variant."""
    filled = FilledTable(name, table)
    for source, setup in setup_by_source.items():
        for cell, experiment in product(table.cells, setup):
            fits_as_own_data = takes_own_data and experiment.data and experiment.variant == variant_of(cell.config)
            figure = _figure(experiment, cell) if cell.config in experiment.configs or fits_as_own_data else None
            if figure:
                filled.figures[cell.row, cell.column, source] = figure
    filled.sources = list(dict.fromkeys(source for _, _, source in filled.figures)) or [YOURS]

    printed_cells = [cell for cell in table.cells if cell.printed]
    if printed_cells:
        filled.sources.append(PAPER)
    for cell in printed_cells:
        deviation = cell.printed[1] if len(cell.printed) > 1 else None
        filled.figures[cell.row, cell.column, PAPER] = Figure(cell.printed[0], deviation)
    return filled


def _figure(experiment: Experiment, cell: Cell) -> Figure | None:
    """Returns an experiment's figure for a cell, or None if its runs lack the cell's network or metric."""
    by_run = [run.results.get(cell.network, {}).get(cell.metric) for run in experiment.runs]
    scores = [score for score in by_run if score is not None]
    if not scores:
        return None
    return Figure(mean(scores), stdev(scores) if len(scores) > 1 else None, len(scores))


def _names(runs: Sequence[Record]) -> str:
    return ", ".join(run.name for run in runs)


def _notes_on_unused(runs: Sequence[Record], experiments: Sequence[Experiment]) -> list[str]:
    """Returns notes that name the runs that are in no table, with the reason."""
    known_variants = {variant_of(cell.config) for table in TABLES.values() for cell in table.cells}
    unknown_experiments = [experiment for experiment in experiments if experiment.variant not in known_variants]
    runs_by_reason = {
        "not finished or not scored": [run for run in runs if not run.finished],
        "a variant that no table has": [run for experiment in unknown_experiments for run in experiment.runs],
    }
    return [f"Left out, as {reason}: {_names(unused)}." for reason, unused in runs_by_reason.items() if unused]


def _describe(setup: Setup, all_setups: list[Setup]) -> str:
    """Says how a setup differs from the paper's, or, on other data, from the other setups on that data."""
    first = setup[0]
    runs = [run for experiment in setup for run in experiment.runs]
    if first.configs:
        changes = ", ".join(f"{key} {value}" for key, value in first.settings.items())
        return f"The paper's data, but with {changes}. Runs: {_names(runs)}."

    settings_on_this_data = [other[0].settings for other in all_setups if other[0].data == first.data]
    changes = ""
    for key, value in first.settings.items():
        if key != "validation" and any(settings.get(key) != value for settings in settings_on_this_data):
            changes += f", {key} {value}"
    fewest_steps = min(run.max_steps for run in runs)
    most_steps = max(run.max_steps for run in runs)
    length = f"{fewest_steps:,}" if fewest_steps == most_steps else f"{fewest_steps:,} to {most_steps:,}"
    chosen = " Those images also chose the checkpoint." if first.settings["TEST.RESULT"] == "best" else ""
    return f"Not the paper's data: {first.data}, {length} steps{changes}.{chosen} Runs: {_names(runs)}."
