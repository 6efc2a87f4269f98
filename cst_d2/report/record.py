"""What a run's folder says about the run."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from cst_d2.runs.folder import RunFolder, marked_network
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, load_record


def is_supervised(settings: dict[str, Any]) -> bool:
    never_ends = settings["SEMISUPNET.BURN_UP_STEP"] >= settings["SOLVER.MAX_ITER"]
    return never_ends or settings["SEMISUPNET.UNSUP_LOSS_WEIGHT"] == 0


class Record:
    """The settings, scores and curves of a run. Only the config must exist, because the run may be unfinished."""

    def __init__(self, path: Path, name: str) -> None:
        folder, self.path, self.name = RunFolder(path), path, name
        if folder.rounds.exists():
            raise UserError(f"{path} holds rounds, which have a report of their own. To compare, name members of it.")
        if not folder.config.is_file():
            raise UserError(f"{path} is not a run's folder: it has no {folder.config.name}.")
        folder.require_known_format()
        self.settings = dict(flatten(load_record(folder.config, yaml.safe_load)))
        if "SEMISUPNET.PAIRS" not in self.settings:
            raise UserError(f"{path} is not a run's folder: its {folder.config.name} was not written by cst_d2.")
        self.split = load_json(folder.split)
        self.results = {name: own for name, own in folder.read_results().items() if "AP_per_class" in own}
        self.evidence = load_json(folder.evidence)
        self.curves: dict[str, np.ndarray] = load_record(folder.metrics, _curves)  # (N, 2): step, value

        self.max_steps: int = self.settings["SOLVER.MAX_ITER"]
        self.steps = int(max((curve[-1, 0] for curve in self.curves.values()), default=0))
        self.burn_in: int = self.settings["SEMISUPNET.BURN_UP_STEP"]
        self.supervised = is_supervised(self.settings)
        self.network = marked_network(self.results) or "teacher1"
        self.scores: dict[str, Any] = self.results.get(self.network, {})
        self.classes: list[str] = list(self.scores.get("AP_per_class", self.evidence.get("classes", [])))

    @property
    def finished(self) -> bool:
        """Whether it took all its steps and was then scored."""
        scored = self.curves.get("teacher1/AP")
        return bool(self.scores) and scored is not None and scored[-1, 0] >= self.max_steps

    @property
    def choices(self) -> list[str]:
        """What the validation images decided, besides giving the scores."""
        checkpoint = self.settings["TEST.RESULT"] == "best"
        network = checkpoint and "teacher2" in self.results and self.scores.get("default", False)
        return ["the checkpoint"] * checkpoint + ["the default network"] * network + ["the score thresholds"]

    @property
    def method(self) -> str:
        if self.supervised:
            return "Supervised training"
        if self.settings["SEMISUPNET.PAIRS"] == 1:
            method = "Unbiased Teacher"
        else:
            method = "Cycle self-training" if self.settings["SEMISUPNET.CYCLE"] else "Two-pair self-training"
        return method + " with DCR" * self.settings["SEMISUPNET.DCR.ENABLED"]

    @property
    def validation(self) -> dict[str, Any] | None:
        """The evidence behind results.json; None if there is none, or if it is of another evaluation."""
        found = self.evidence.get("validation") or {}
        belongs = found and found.get("network", "teacher1") == self.network
        return found if belongs and found["scores"].items() <= self.scores.items() else None


def read_records(paths: Sequence[Path]) -> list[Record]:
    """Each folder once, named by as much of the end of its path as tells it from the others."""
    folders = {Path(path).resolve(): Path(path) for path in paths}
    records = []
    for full, given in folders.items():
        depth = 1
        while sum(other.parts[-depth:] == full.parts[-depth:] for other in folders) > 1:
            depth += 1
        records.append(Record(given, Path(*full.parts[-depth:]).as_posix()))
    return records


def _curves(log: bytes) -> dict[str, np.ndarray]:
    points: dict[str, list[float]] = {}
    for line in map(json.loads, log.split(b"\n")[:-1]):  # what follows the last newline is still being written
        step = line["iteration"]
        for key, value in line.items():
            if isinstance(value, int | float) and math.isfinite(value):  # a user's hook may log anything
                points.setdefault(key, []).extend((step, value))
    return {key: np.array(values, dtype=float).reshape(-1, 2) for key, values in points.items()}
