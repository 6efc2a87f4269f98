"""What the page of one run shows."""

from collections import Counter
from typing import Any

from cst_d2.report.ancestors import describe_ancestry
from cst_d2.report.charts import chart, sparkline, thin
from cst_d2.report.figures import accuracy_chart, coupling_charts
from cst_d2.report.record import Record
from cst_d2.report.verdict import class_counts, judge

_MATRIX_CLASSES, _CHART_CLASSES = 20, 6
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
    "SEMISUPNET.PAIRS": "Teacher–student pairs",
    "SEED": "Seed",
}
_SEMI_SETTINGS = {
    "SOLVER.IMG_PER_BATCH_UNLABEL": "Unlabelled images per step",
    "SEMISUPNET.BURN_UP_STEP": "Burn-in steps",
    "SEMISUPNET.BBOX_THRESHOLD": "Pseudo-label threshold",
    "SEMISUPNET.UNSUP_LOSS_WEIGHT": "Weight of the unlabelled loss",
    "SEMISUPNET.EMA_KEEP_RATE": "EMA decay",
    "SEMISUPNET.DCR.ENABLED": "Consistency weights (DCR)",
}


def describe(run: Record) -> dict[str, Any]:
    curve, burn_in = run.curves.get, [] if run.supervised else [run.burn_in]
    losses = {"labelled images": curve("loss/labeled"), "unlabelled images, unweighted": curve("loss/unlabeled")}
    scores = {name: curve(f"{name}/AP") for name in ("teacher1", "teacher2", "fused", "supervised")}
    by_class = {key.partition("/")[2]: each for key, each in run.curves.items() if key.startswith("pseudo_per_image/")}
    by_class = dict(sorted(by_class.items(), key=lambda item: -item[1][:, 1].mean()))
    commonest = dict(list(by_class.items())[:_CHART_CLASSES])
    which = "by class" if len(commonest) == len(by_class) else f"the {len(commonest)} commonest classes"
    consistency = curve("pseudo/consistency") if run.settings["SEMISUPNET.DCR.ENABLED"] else None
    return {
        "run": run,
        "verdict": judge(run, shared=True),
        "training": [chart("Loss", losses, burn_in), chart("AP on the validation set", scores, burn_in)],
        "pseudo": [
            chart("Pseudo-labels per image", {"all classes": curve("pseudo/per_image")}, burn_in),
            chart(f"Per image, {which}", commonest if len(by_class) > 1 else {}, burn_in),
            chart("Mean consistency", {"all pseudo-labels": consistency}, burn_in),
        ],
        "accuracy": [
            chart("Precision and recall", {name: curve(f"pseudo/{name}") for name in ("precision", "recall")}, burn_in),
            accuracy_chart([run]),
        ],
        "coupling": coupling_charts([run]),
        "trends": [
            (name, sparkline(each), *thin(each, 10)[[0, -1], 1])
            for name, each in by_class.items()
            if len(by_class) > _CHART_CLASSES
        ],
        "ancestry": describe_ancestry(run),
        "confusion": _confusion(run.validation["confusion"], run.classes) if run.validation else None,
        "settings": _SETTINGS | ({} if run.supervised else _SEMI_SETTINGS),
    }


def _confusion(cells: list[list[int]], classes: list[str]) -> dict[str, Any]:
    """Totals for every class, and a matrix small enough to read: of many classes, those with the most mistakes."""
    background, others = len(classes), -1
    objects, right, false = class_counts(cells)
    worst = sorted(range(background), key=lambda index: right[index] - objects[index] - false[index])
    shown = {index: classes[index] for index in sorted(worst[:_MATRIX_CLASSES])}
    folded = len(classes) - len(shown)
    axis = shown | ({others: f"{folded} more"} if folded else {}) | {background: "background"}
    counts = Counter[tuple[int, int]]()
    for truth, guess, count in cells:
        counts[truth if truth in axis else others, guess if guess in axis else others] += count
    rows = []
    for truth, name in axis.items():
        row = [None if truth == guess and truth not in shown else counts[truth, guess] for guess in axis]
        rows.append((name, row, sum(counts[truth, guess] for guess in axis)))
    return {"rows": rows, "shown": len(shown), "folded": folded, "objects": objects, "right": right, "false": false}
