"""What the page of several runs shows."""

from pathlib import PurePath
from typing import Any

from cst_d2.report.charts import Chart, chart
from cst_d2.report.figures import accuracy_chart, coupling_charts
from cst_d2.report.record import NETWORKS, Record, burn_in_ends

_TRAINING_CURVES = {
    "teacher1/AP": "AP of one network",
    "loss/labeled": "Loss on labelled images",
    "loss/unlabeled": "Loss on unlabelled images, unweighted (Figure 5c)",
    "pseudo/per_image": "Pseudo-labels per image",
}


def describe_comparison(runs: list[Record]) -> dict[str, Any]:
    """Returns the variables of the template comparison.html."""

    def chart_of(key: str, title: str) -> Chart | None:
        return chart(title, {run.name: run.curves.get(key) for run in runs}, burn_in_ends(runs))

    scored_runs = [run for run in runs if run.scores]
    class_sets = {frozenset(run.classes) for run in runs if run.classes}
    return {
        "runs": runs,
        "legend": next((run.evidence["classes"] for run in scored_runs if run.validation), []),
        "scored": scored_runs,
        "choices": max((run.choices for run in scored_runs), key=len, default=[]),
        "other_validation": _validation_differs(scored_runs),
        "other_classes": len(class_sets) > 1,
        "charts": [chart_of(key, title) for key, title in _TRAINING_CURVES.items()],
        "accuracy": [
            chart_of("pseudo/precision", "Precision"),
            chart_of("pseudo/recall", "Recall"),
            accuracy_chart(runs),
        ],
        "coupling": coupling_charts(runs),
        "examples": _examples(scored_runs),
        "classes": list(dict.fromkeys(name for run in scored_runs for name in run.classes)),
        "differences": _differing_settings(runs),
    }


def _differing_settings(runs: list[Record]) -> dict[str, list[Any]]:
    """Returns each run's value of every setting on which the runs differ."""
    keys = {key for run in runs for key in run.settings} - {"OUTPUT_DIR"}
    values_by_key = {key: [run.settings.get(key) for run in runs] for key in sorted(keys)}
    return {key: values for key, values in values_by_key.items() if any(value != values[0] for value in values)}


def _examples(runs: list[Record]) -> list[list[tuple[str, str]]]:
    """Returns a row of (caption, JPEG) for each example image: its labels, then what each network finds in it.

    Only the runs that were scored on the same images as the first one take part.
    """
    rows: dict[tuple[int, str], list[tuple[str, str]]] = {}  # images in different folders may have one name
    first_fingerprint = None
    for run in runs:
        validation = run.validation
        if not (validation and validation.get("examples")):
            continue
        first_fingerprint = first_fingerprint or validation["fingerprint"]
        if validation["fingerprint"] != first_fingerprint:
            continue
        for position, example in enumerate(validation["examples"]):
            file_name = PurePath(example["file"]).name
            row = rows.setdefault((position, file_name), [(f"Labels of {file_name}", example["labels"])])
            row += [
                (f"{run.name}, {run.shown(network)}", example[network]) for network in NETWORKS if network in example
            ]
    return list(rows.values())


def _validation_differs(runs: list[Record]) -> bool:
    """Says whether the runs were scored on different images.

    That is known by file names and labels where every run recorded them, and otherwise by the sets' names and sizes.
    """
    fingerprints = [run.validation["fingerprint"] for run in runs if run.validation]
    if len(fingerprints) == len(runs):
        return len(set(fingerprints)) > 1
    names_and_sizes = {(*run.settings["DATASETS.TEST"], run.scores["images"]) for run in runs}
    return len(names_and_sizes) > 1
