"""What the page of several runs shows."""

from typing import Any

from cst_d2.evaluation.report.charts import chart
from cst_d2.evaluation.report.record import Record

_CURVES = {
    "teacher1/AP": "AP of teacher1",
    "loss/labeled": "Loss on labelled images",
    "loss/unlabeled": "Loss on unlabelled images, unweighted",
    "pseudo/per_image": "Pseudo-labels per image",
}


def compare(runs: list[Record]) -> dict[str, Any]:
    burn_ins = [run.burn_in for run in runs if not run.supervised]
    scored = [run for run in runs if run.scores]
    keys = sorted({key for run in runs for key in run.settings} - {"OUTPUT_DIR"})
    settings = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {
        "runs": runs,
        "scored": scored,
        "other_validation": _validation_differs(scored),
        "other_classes": len({frozenset(run.classes) for run in runs if run.classes}) > 1,
        "charts": [
            chart(title, {run.name: run.curves.get(key) for run in runs}, burn_ins) for key, title in _CURVES.items()
        ],
        "classes": list(dict.fromkeys(name for run in scored for name in run.classes)),
        "differences": {key: row for key, row in settings.items() if any(value != row[0] for value in row)},
    }


def _validation_differs(runs: list[Record]) -> bool:
    """By file names and labels where every run recorded them, otherwise by the sets' names and sizes."""
    fingerprints = [found["fingerprint"] for run in runs if (found := run.validation)]
    if len(fingerprints) == len(runs):
        return len(set(fingerprints)) > 1
    return len({(*run.settings["DATASETS.TEST"], run.scores["images"]) for run in runs}) > 1
