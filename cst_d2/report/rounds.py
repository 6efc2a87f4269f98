"""What the page of `cst-d2 rounds` shows."""

from pathlib import Path
from typing import Any

import numpy as np

from cst_d2.inference.default_network import best_of_rounds
from cst_d2.report.charts import Chart, chart
from cst_d2.report.record import Record
from cst_d2.runs.folder import FUSED, RunFolder, read_rounds
from cst_d2.utils.files import load_json


def describe_rounds(path: Path) -> dict[str, Any]:
    """Returns the variables of the template rounds.html, for the folder of rounds at `path`."""
    folder = RunFolder(path)
    summary = read_rounds(folder)
    members = [member["name"] for member in summary["members"]]
    scores_by_round = {number: entry["scores"] for number, entry in enumerate(summary["rounds"]) if entry["scores"]}

    # The page examines the result, or else the last round that has scores.
    examined = summary["result"] if summary["result"] in scores_by_round else max(scores_by_round, default=None)
    analysis = {} if examined is None else load_json(folder.member(examined, "ensemble") / "analysis.json")

    ap_by_epoch = {member: _ap_by_epoch(folder.member(0, member)) for member in members}
    progress = [chart("Validation AP by epoch in round 0 (Figure 3)", ap_by_epoch, across="epoch", from_zero=False)]
    if len(scores_by_round) > 1:
        ap_by_round = {
            network: np.array([(number, scores[network]["AP"]) for number, scores in scores_by_round.items()])
            for network in [*members, FUSED]
        }
        progress.append(chart("Validation AP by round", ap_by_round, across="round", from_zero=False))
    return {
        "title": path.resolve().name,
        "summary": summary,
        "scored": scores_by_round,
        "examined": examined,
        "default": best_of_rounds(summary) if summary["result"] in scores_by_round else None,
        "analysis": analysis,
        "progress": progress,
        "thresholds": _threshold_charts(analysis.get("against_threshold"), summary["objects_per_image"]),
    }


def _threshold_charts(tables: dict[str, list[list[float]]] | None, objects_per_image: float) -> list[Chart | None]:
    """Charts what each score threshold leaves of the unlabelled images' boxes.

    Args:
        tables: For each network, rows of a threshold, the mean boxes above it, and the share of images without one.
        objects_per_image: The mean of the labelled images, to compare with.
    """
    if not tables:
        return []
    boxes = {}
    empty_percent = {}
    for network, rows in tables.items():
        thresholds, mean_boxes, empty_share = np.array(rows).T
        boxes[network] = np.column_stack([thresholds, mean_boxes])
        empty_percent[network] = np.column_stack([thresholds, 100 * empty_share])
    boxes["objects per labelled image"] = np.array([[0.05, objects_per_image], [0.95, objects_per_image]])
    return [
        chart("Boxes per image", boxes, across="threshold"),
        chart("Per cent of images empty", empty_percent, across="threshold"),
    ]


def _ap_by_epoch(member_folder: Path) -> np.ndarray | None:
    """Returns a member's validation AP as (epoch, AP) rows, or None if it has not been scored."""
    if not RunFolder(member_folder).split.exists():
        return None
    run = Record(member_folder, member_folder.name)
    ap_by_step = run.curves.get("fused/AP", run.curves.get("teacher1/AP"))
    epochs_per_step = run.settings["SOLVER.IMG_PER_BATCH_LABEL"] / len(run.split["labeled"])
    return None if ap_by_step is None else ap_by_step * (epochs_per_step, 1)
