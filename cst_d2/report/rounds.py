"""What the page of `cst-d2 rounds` shows."""

from pathlib import Path
from typing import Any

import numpy as np

from cst_d2.report.charts import Chart, chart
from cst_d2.report.record import Record
from cst_d2.runs.folder import RunFolder, read_rounds
from cst_d2.utils.files import load_json


def describe_rounds(path: Path) -> dict[str, Any]:
    folder = RunFolder(path)
    summary = read_rounds(folder)
    names, rounds = [member["name"] for member in summary["members"]], summary["rounds"]
    scored = {number: each["scores"] for number, each in enumerate(rounds) if each["scores"]}
    examined = summary["result"] if summary["result"] in scored else max(scored, default=None)
    analysis = {} if examined is None else load_json(folder.member(examined, "ensemble") / "analysis.json")
    by_round = {name: [(number, own[name]["AP"]) for number, own in scored.items()] for name in [*names, "fused"]}
    by_epoch = {name: _by_epoch(folder.member(0, name)) for name in names}
    return {
        "title": path.resolve().name,
        "summary": summary,
        "scored": scored,
        "examined": examined,
        "analysis": analysis,
        "progress": [
            chart("Validation AP by epoch in round 0 (Figure 3)", by_epoch, across="epoch", from_zero=False),
            len(scored) > 1
            and chart("Validation AP by round", {k: np.array(v) for k, v in by_round.items()}, (), "round", False),
        ],
        "thresholds": _threshold_charts(analysis.get("against_threshold"), summary["objects_per_image"]),
    }


def _threshold_charts(counts: dict[str, list[list[float]]] | None, usual: float) -> list[Chart | None]:
    if not counts:
        return []
    boxes = {name: np.array(rows)[:, :2] for name, rows in counts.items()}
    boxes["objects per labelled image"] = np.array([[0.05, usual], [0.95, usual]])
    empty = {name: np.array(rows)[:, ::2] * (1, 100) for name, rows in counts.items()}
    return [chart("Boxes per image", boxes, (), "threshold"), chart("Per cent of images empty", empty, (), "threshold")]


def _by_epoch(member: Path) -> np.ndarray | None:
    if not RunFolder(member).split.exists():
        return None
    run = Record(member, member.name)
    curve = run.curves.get("fused/AP", run.curves.get("teacher1/AP"))
    epochs_per_step = run.settings["SOLVER.IMG_PER_BATCH_LABEL"] / len(run.split["labeled"])
    return None if curve is None else curve * (epochs_per_step, 1)
