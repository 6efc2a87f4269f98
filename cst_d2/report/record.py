"""What a run's folder says about the run."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from cst_d2.runs.folder import FUSED, SUPERVISED, RunFolder, marked_network, shown_name
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, load_record

NETWORKS = ("teacher1", "teacher2", FUSED, SUPERVISED)  # all that a run may have, in the order of a page


def is_supervised(settings: dict[str, Any]) -> bool:
    """Says whether a run with these settings, by dotted key, never trains on unlabelled images."""
    burn_in_never_ends = settings["SEMISUPNET.BURN_UP_STEP"] >= settings["SOLVER.MAX_ITER"]
    return burn_in_never_ends or settings["SEMISUPNET.UNSUP_LOSS_WEIGHT"] == 0


class Record:
    """The settings, scores and curves of a run. Only the config must exist, because the run may be unfinished.

    Attributes:
        path: The run's folder.
        name: What pages and tables call the run.
        settings: The config, by dotted key.
        split: The content of split.json.
        results: The figures of each network.
        evidence: The content of evidence.json.
        curves: For each logged scalar, its steps and values, of shape (N, 2).
        steps: The steps taken so far, of `max_steps`. The first `burn_in` use labelled images alone.
        supervised: Whether all steps do.
        usual_steps: The fewest steps that the run's preset is made for, or 0 if that is not recorded.
        network: The name of the default network.
        scores: The figures of that network; empty if the run has not been scored.
        classes: The names of the classes.
    """

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        folder = RunFolder(path)
        if folder.rounds.exists():
            raise UserError(f"{path} holds rounds, which have a report of their own. To compare, name members of it.")
        if not folder.config.is_file():
            raise UserError(f"{path} is not a run's folder: it has no {folder.config.name}.")
        folder.require_known_format()
        self.settings = dict(flatten(load_record(folder.config, yaml.safe_load)))
        if "SEMISUPNET.PAIRS" not in self.settings:
            raise UserError(f"{path} is not a run's folder: its {folder.config.name} was not written by cst_d2.")

        self.split = load_json(folder.split)
        self.results = {
            network: figures for network, figures in folder.read_results().items() if "AP_per_class" in figures
        }
        self.evidence = load_json(folder.evidence)
        self.curves: dict[str, np.ndarray] = load_record(folder.metrics, _parse_curves)

        self.max_steps: int = self.settings["SOLVER.MAX_ITER"]
        self.usual_steps: int = load_json(folder.request).get("usual_steps", 0)
        self.steps = int(max((curve[-1, 0] for curve in self.curves.values()), default=0))
        self.burn_in: int = self.settings["SEMISUPNET.BURN_UP_STEP"]
        self.supervised = is_supervised(self.settings)
        self.network = marked_network(self.results) or "teacher1"
        self.scores: dict[str, Any] = self.results.get(self.network, {})
        self.classes: list[str] = list(self.scores.get("AP_per_class", self.evidence.get("classes", [])))

    def shown(self, network: str) -> str:
        """Returns what a page calls one of the run's networks."""
        return shown_name(network, self.results or [name for name in NETWORKS if f"{name}/AP" in self.curves])

    @property
    def finished(self) -> bool:
        """Whether the run took all its steps and was then scored."""
        ap_curve = self.curves.get("teacher1/AP")
        return bool(self.scores) and ap_curve is not None and ap_curve[-1, 0] >= self.max_steps

    @property
    def choices(self) -> list[str]:
        """What the validation images decided, besides giving the scores, in words."""
        choices = []
        if self.settings["TEST.RESULT"] == "best":
            choices.append("the checkpoint")
            if "teacher2" in self.results and self.scores.get("default"):
                choices.append("the default network")
        return [*choices, "the score thresholds"]

    @property
    def method(self) -> str:
        """The name of the way in which the run trains."""
        if self.supervised:
            return "Supervised training"
        if self.settings["SEMISUPNET.PAIRS"] == 1:
            method = "Unbiased Teacher"
        else:
            method = "Cycle self-training" if self.settings["SEMISUPNET.CYCLE"] else "Two-pair self-training"
        return f"{method} with DCR" if self.settings["SEMISUPNET.DCR.ENABLED"] else method

    @property
    def validation(self) -> dict[str, Any] | None:
        """The evidence behind results.json; None if there is none, or if it is of another evaluation."""
        evidence = self.evidence.get("validation")
        if not evidence or evidence.get("network", "teacher1") != self.network:
            return None
        has_the_same_scores = evidence["scores"].items() <= self.scores.items()
        return evidence if has_the_same_scores else None


def burn_in_ends(runs: Iterable[Record]) -> list[int]:
    """Returns the step at which each run starts on unlabelled images, for the runs that do."""
    return [run.burn_in for run in runs if not run.supervised]


def read_records(paths: Sequence[Path]) -> list[Record]:
    """Reads each run's folder once, and names it by as much of the end of its path as tells it from the others."""
    path_by_full_path = {Path(path).resolve(): Path(path) for path in paths}
    records = []
    for full_path, path in path_by_full_path.items():
        depth = 1
        while sum(other.parts[-depth:] == full_path.parts[-depth:] for other in path_by_full_path) > 1:
            depth += 1
        records.append(Record(path, Path(*full_path.parts[-depth:]).as_posix()))
    return records


def _parse_curves(log: bytes) -> dict[str, np.ndarray]:
    """Turns the lines of metrics.json into an array of (step, value) rows for each key."""
    whole_lines = log.split(b"\n")[:-1]  # what follows the last newline is still being written
    points: dict[str, list[float]] = {}
    for scalars in map(json.loads, whole_lines):
        step = scalars["iteration"]
        for key, value in scalars.items():
            if isinstance(value, int | float) and math.isfinite(value):  # a user's hook may log anything
                points.setdefault(key, []).extend((step, value))
    return {key: np.array(values, dtype=float).reshape(-1, 2) for key, values in points.items()}
