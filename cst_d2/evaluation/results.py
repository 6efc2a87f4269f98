"""A run's evaluations as results.json files and as scalars for the log."""

from collections.abc import Iterator, Sequence
from typing import Any

from detectron2.config import CfgNode

from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.gain import gain_over_control
from cst_d2.evaluation.scores import Results
from cst_d2.runs.folder import SUPERVISED, RunFolder, short_name
from cst_d2.utils.files import write_json


def default_network(cfg: CfgNode, results: Results) -> str:
    """With TEST.RESULT best, the network with the highest AP, the first of equals. Otherwise the paper's teacher 1."""
    return max(results, key=lambda network: results[network]["AP"]) if cfg.TEST.RESULT == "best" else "teacher1"


def save_results(folder: RunFolder, evaluations: Sequence[Evaluation], step: int | None, default: str) -> None:
    """The first goes to results.json. Of several, each also goes to inference/NAME/results.json."""
    own = [(folder.results_of(each.dataset.name), each) for each in evaluations if len(evaluations) > 1]
    for file, evaluation in [*own, (folder.results, evaluations[0])]:
        results = {network: figures | {"step": step} for network, figures in evaluation.results.items()}
        results[default]["default"] = True
        if SUPERVISED in results:
            results[SUPERVISED]["gain"] = gain_over_control(evaluation)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, results)


def as_scalars(evaluations: Sequence[Evaluation]) -> dict[str, float]:
    """Under names such as `teacher1/AP`, or `NAME/teacher1/AP` for the data sets after the first."""

    def numbers(figures: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
        for key, value in figures.items():
            if isinstance(value, dict) and key != "AP_per_class":
                yield from numbers(value, f"{prefix}{key}/")
            elif isinstance(value, int | float) and key != "images":
                yield f"{prefix}{key}", value

    first, *others = evaluations
    return dict(numbers({**first.results, **{short_name(each.dataset.name): each.results for each in others}}, ""))
