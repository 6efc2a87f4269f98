"""A run's evaluations as results.json files and as scalars for the log."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from detectron2.config import CfgNode

from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.scores import Results
from cst_d2.utils.files import write_json
from cst_d2.utils.run_folder import RunFolder

OTHER_SETS = "inference"  # the folder in a run that has the results of each of several test sets


def default_network(cfg: CfgNode, results: Results) -> str:
    """With TEST.RESULT best, the network with the highest AP, the first of equals. Otherwise the paper's teacher 1."""
    return max(results, key=lambda network: results[network]["AP"]) if cfg.TEST.RESULT == "best" else "teacher1"


def _short_names(evaluations: Sequence[Evaluation]) -> list[str]:
    """A distinct name for each data set that can be a folder's."""
    names = [re.sub(r"[^\w-]", "_", PurePath(each.dataset.name).name.removesuffix(".json")) for each in evaluations]
    return [name if names.count(name) == 1 else f"{name}.{number}" for number, name in enumerate(names, start=1)]


def save_results(folder: RunFolder, evaluations: Sequence[Evaluation], step: int | None, default: str) -> None:
    """The first goes to results.json. Of several, each also goes to inference/NAME/results.json."""
    own = [RunFolder(folder.path / OTHER_SETS / name) for name in _short_names(evaluations)]
    places = list(zip(own, evaluations, strict=True)) if len(evaluations) > 1 else []
    for place, evaluation in [*places, (folder, evaluations[0])]:
        results = {network: figures | {"step": step} for network, figures in evaluation.results.items()}
        results[default]["default"] = True
        place.path.mkdir(parents=True, exist_ok=True)
        write_json(place.results, results)


def as_scalars(evaluations: Sequence[Evaluation]) -> dict[str, float]:
    """Under names such as `teacher1/AP`, or `NAME/teacher1/AP` for the data sets after the first."""

    def numbers(figures: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
        for key, value in figures.items():
            if isinstance(value, dict) and key != "AP_per_class":
                yield from numbers(value, f"{prefix}{key}/")
            elif isinstance(value, int | float) and key != "images":
                yield f"{prefix}{key}", value

    prefixes = ["", *(f"{name}/" for name in _short_names(evaluations)[1:])]
    return dict(
        pair for each, prefix in zip(evaluations, prefixes, strict=True) for pair in numbers(each.results, prefix)
    )
