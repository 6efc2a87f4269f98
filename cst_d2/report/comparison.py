"""What the page of several runs shows."""

from pathlib import PurePath
from typing import Any

from cst_d2.report.charts import chart
from cst_d2.report.figures import accuracy_chart, coupling_charts
from cst_d2.report.record import Record

_NETWORKS = ("teacher1", "teacher2", "fused", "supervised")
_CURVES = {
    "teacher1/AP": "AP of teacher1",
    "loss/labeled": "Loss on labelled images",
    "loss/unlabeled": "Loss on unlabelled images, unweighted (Figure 5c)",
    "pseudo/per_image": "Pseudo-labels per image",
}


def compare(runs: list[Record]) -> dict[str, Any]:
    burn_ins = [run.burn_in for run in runs if not run.supervised]
    scored = [run for run in runs if run.scores]
    keys = sorted({key for run in runs for key in run.settings} - {"OUTPUT_DIR"})
    settings = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {
        "runs": runs,
        "legend": next((run.evidence["classes"] for run in scored if run.validation), []),
        "scored": scored,
        "choices": max((run.choices for run in scored), key=len, default=[]),
        "other_validation": _validation_differs(scored),
        "other_classes": len({frozenset(run.classes) for run in runs if run.classes}) > 1,
        "charts": [
            chart(title, {run.name: run.curves.get(key) for run in runs}, burn_ins) for key, title in _CURVES.items()
        ],
        "accuracy": [
            chart("Precision", {run.name: run.curves.get("pseudo/precision") for run in runs}, burn_ins),
            chart("Recall", {run.name: run.curves.get("pseudo/recall") for run in runs}, burn_ins),
            accuracy_chart(runs),
        ],
        "coupling": coupling_charts(runs),
        "examples": _examples(scored),
        "classes": list(dict.fromkeys(name for run in scored for name in run.classes)),
        "differences": {key: row for key, row in settings.items() if any(value != row[0] for value in row)},
    }


def _examples(runs: list[Record]) -> list[list[tuple[str, str]]]:
    """For each image, a caption and a picture of its labels, and of each run that was scored on the same images."""
    shown = [(run.name, found) for run in runs if (found := run.validation) and found.get("examples")]
    rows: dict[str, list[tuple[str, str]]] = {}
    for name, found in shown:
        if found["fingerprint"] == shown[0][1]["fingerprint"]:
            for each in found["examples"]:
                file = PurePath(each["file"]).name
                row = rows.setdefault(file, [(f"Labels of {file}", each["labels"])])
                row += [(f"{name}, {network}", each[network]) for network in _NETWORKS if network in each]
    return list(rows.values())


def _validation_differs(runs: list[Record]) -> bool:
    """By file names and labels where every run recorded them, otherwise by the sets' names and sizes."""
    fingerprints = [found["fingerprint"] for run in runs if (found := run.validation)]
    if len(fingerprints) == len(runs):
        return len(set(fingerprints)) > 1
    return len({(*run.settings["DATASETS.TEST"], run.scores["images"]) for run in runs}) > 1
