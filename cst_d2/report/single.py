"""What the page of one run shows."""

from collections import Counter
from typing import Any

import numpy as np

from cst_d2.report.ancestors import describe_ancestry
from cst_d2.report.charts import Chart, chart, sparkline, thin
from cst_d2.report.figures import accuracy_chart, coupling_charts
from cst_d2.report.record import NETWORKS, Record, burn_in_ends
from cst_d2.report.verdict import class_counts, judge

_MOST_MATRIX_CLASSES = 20
_MOST_CHART_CLASSES = 6
_SETTINGS = {
    "MODEL.DETECTOR": "Detector",
    "MODEL.BACKBONE.NAME": "Backbone",
    "MODEL.WEIGHTS": "Initial weights",
    "INPUT.MIN_SIZE_TRAIN": "Short side in training",
    "INPUT.MIN_SIZE_TEST": "Short side in testing",
    "INPUT.MAX_SIZE_TEST": "Long side in testing, at most",
    "SOLVER.MAX_ITER": "Steps",
    "SOLVER.BASE_LR": "Learning rate",
    "SOLVER.IMG_PER_BATCH_LABEL": "Labelled images per step",
    "SEED": "Seed",
}
_SELF_TRAINING_SETTINGS = {
    "SEMISUPNET.PAIRS": "Teacher–student pairs",
    "SOLVER.IMG_PER_BATCH_UNLABEL": "Unlabelled images per step",
    "SEMISUPNET.BURN_UP_STEP": "Burn-in steps",
    "SEMISUPNET.BBOX_THRESHOLD": "Pseudo-label threshold",
    "SEMISUPNET.UNSUP_LOSS_WEIGHT": "Weight of the unlabelled loss",
    "SEMISUPNET.EMA_KEEP_RATE": "EMA decay",
    "SEMISUPNET.DCR.ENABLED": "Consistency weights (DCR)",
}


def describe_run(run: Record) -> dict[str, Any]:
    """Returns the variables of the template run.html."""
    curves = run.curves
    burn_in = burn_in_ends([run])
    losses = {
        "labelled images": curves.get("loss/labeled"),
        "unlabelled images, unweighted": curves.get("loss/unlabeled"),
    }
    scores = {run.shown(network): curves.get(f"{network}/AP") for network in NETWORKS}
    precision_and_recall = {name: curves.get(f"pseudo/{name}") for name in ("precision", "recall")}
    boxes_by_class = _pseudo_labels_by_class(run)
    return {
        "run": run,
        "network": run.network if len(run.results) > 1 else "the detector",  # as a sentence names it
        "verdict": judge(run, shared=True),
        "training": [chart("Loss", losses, burn_in), chart("AP on the validation set", scores, burn_in)],
        "pseudo": _pseudo_label_charts(run, boxes_by_class),
        "accuracy": [chart("Precision and recall", precision_and_recall, burn_in), accuracy_chart([run])],
        "coupling": coupling_charts([run]),
        "trends": _trends(boxes_by_class) if len(boxes_by_class) > _MOST_CHART_CLASSES else [],
        "ancestry": describe_ancestry(run),
        "confusion": _confusion(run.validation["confusion"], run.classes) if run.validation else None,
        "settings": _SETTINGS if run.supervised else _SETTINGS | _SELF_TRAINING_SETTINGS,
    }


def _pseudo_labels_by_class(run: Record) -> dict[str, np.ndarray]:
    """Returns each class's curve of pseudo-labels per image, the commonest class first."""
    prefix = "pseudo_per_image/"
    curves = {key.removeprefix(prefix): curve for key, curve in run.curves.items() if key.startswith(prefix)}
    commonest_first = sorted(curves, key=lambda name: -curves[name][:, 1].mean())
    return {name: curves[name] for name in commonest_first}


def _pseudo_label_charts(run: Record, boxes_by_class: dict[str, np.ndarray]) -> list[Chart | None]:
    burn_in = burn_in_ends([run])
    charts = [chart("Pseudo-labels per image", {"all classes": run.curves.get("pseudo/per_image")}, burn_in)]
    if len(boxes_by_class) > 1:
        commonest = dict(list(boxes_by_class.items())[:_MOST_CHART_CLASSES])
        which = "by class" if len(commonest) == len(boxes_by_class) else f"the {len(commonest)} commonest classes"
        charts.append(chart(f"Per image, {which}", commonest, burn_in))
    if run.settings["SEMISUPNET.DCR.ENABLED"]:
        charts.append(chart("Mean consistency", {"all pseudo-labels": run.curves.get("pseudo/consistency")}, burn_in))
    return charts


def _trends(boxes_by_class: dict[str, np.ndarray]) -> list[tuple[str, str, float, float]]:
    """Returns for each class its name, its sparkline, and its mean in the first and in the last tenth of the run."""
    rows = []
    for name, curve in boxes_by_class.items():
        tenths = thin(curve, 10)[:, 1]
        rows.append((name, sparkline(curve), tenths[0], tenths[-1]))
    return rows


def _confusion(cells: list[list[int]], classes: list[str]) -> dict[str, Any]:
    """Returns totals for every class, and a confusion matrix that is small enough to read.

    Of many classes, the matrix shows those with the most mistakes, and folds the others into one row and column.

    Args:
        cells: Rows of a true class, a detected class and a count. The background's index follows the last class.
        classes: The names of the classes.
    """
    background = len(classes)
    other_classes = -1
    objects, right, false = class_counts(cells)
    worst_first = sorted(range(len(classes)), key=lambda index: right[index] - objects[index] - false[index])
    shown = sorted(worst_first[:_MOST_MATRIX_CLASSES])
    folded = len(classes) - len(shown)

    headings = {index: classes[index] for index in shown}
    if folded:
        headings[other_classes] = f"{folded} more"
    headings[background] = "background"

    counts = Counter[tuple[int, int]]()
    for truth, guess, count in cells:
        row = truth if truth in headings else other_classes
        column = guess if guess in headings else other_classes
        counts[row, column] += count

    rows = []
    for row, name in headings.items():
        # On the diagonal, the folded classes would mix right and wrong, and the background has nothing to count.
        entries = [None if row == column and row not in shown else counts[row, column] for column in headings]
        rows.append((name, entries, sum(counts[row, column] for column in headings)))
    return {"rows": rows, "shown": len(shown), "folded": folded, "objects": objects, "right": right, "false": false}
