"""A run's evaluations as results.json files and as scalars for the log."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.gain import gain_over_control
from cst_d2.evaluation.intervals import ap_interval
from cst_d2.evaluation.scores import Results
from cst_d2.runs.folder import SUPERVISED, RunFolder, short_name
from cst_d2.utils.files import write_json

_BY_CLASS = ("AP_per_class", "thresholds")  # too many for the log


def default_network(cfg: CfgNode, results: Results) -> str:
    """Returns the network that `predict` is to use.

    With TEST.RESULT best it is the one with the highest AP, the first of equals. Otherwise it is the paper's teacher 1.
    """
    if cfg.TEST.RESULT == "best":
        return max(results, key=lambda network: results[network]["AP"])
    return "teacher1"


def save_results(folder: RunFolder, evaluations: Sequence[Evaluation], step: int | None, default: str) -> None:
    """Writes the first evaluation to results.json. If there are several, each also gets inference/NAME/results.json.

    Args:
        folder: The run's folder.
        evaluations: One for each of DATASETS.TEST.
        step: That of the checkpoint that was scored.
        default: The network to mark as the one that `predict` uses.
    """
    if len(evaluations) > 1:
        for evaluation in evaluations:
            _write(folder.results_of(evaluation.dataset.name), evaluation, step, default)
    _write(folder.results, evaluations[0], step, default)


def _write(file: Path, evaluation: Evaluation, step: int | None, default: str) -> None:
    results = {network: figures | {"step": step} for network, figures in evaluation.results.items()}
    results[default]["default"] = True
    detections = evaluation.detections[default]
    results[default]["AP_interval"] = ap_interval(evaluation.dataset, detections, evaluation.results[default]["AP"])
    if SUPERVISED in results:
        results[SUPERVISED]["gain"] = gain_over_control(evaluation)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_json(file, results)


def as_scalars(evaluations: Sequence[Evaluation]) -> dict[str, float]:
    """Returns the figures under names such as `teacher1/AP`, or `NAME/teacher1/AP` for data sets after the first."""
    first, *others = evaluations
    scalars = dict(_flattened(first.results, prefix=""))
    for evaluation in others:
        scalars.update(_flattened(evaluation.results, prefix=f"{short_name(evaluation.dataset.name)}/"))
    return scalars


def _flattened(figures: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in figures.items():
        if isinstance(value, dict) and name not in _BY_CLASS:
            yield from _flattened(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and name != "images":
            yield f"{prefix}{name}", value
