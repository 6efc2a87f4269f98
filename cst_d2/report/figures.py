"""The CST paper's Figures 1 and 5, for one run or several."""

from collections.abc import Sequence

import numpy as np

from cst_d2.report.charts import Chart, chart
from cst_d2.report.record import Record, burn_in_ends

_COUPLING_MEASURES = {
    "weight_distance": "Weight distance (Figure 1a)",
    "feature_distance": "Feature distance (Figure 5a)",
    "kl": "KL divergence (Figure 5b)",
}


def _teacher_student_pairs(run: Record) -> list[tuple[str, str]]:
    """Returns the pairs to chart, each as its key in the log and its label. The first is teacher 1 with its pupil."""
    if run.settings["SEMISUPNET.PAIRS"] == 1:
        return [("T1-S1", "T1 and S1")]
    own_pairs = [("T1-S1", "T1 and its own S1"), ("T2-S2", "T2 and its own S2")]
    if not run.settings["SEMISUPNET.CYCLE"]:
        return own_pairs
    return [("T1-S2", "T1 and S2"), ("T2-S1", "T2 and S1"), *own_pairs]


def coupling_charts(runs: Sequence[Record]) -> list[Chart | None]:
    """Charts how far teachers and students differ, by each of three measures.

    Of one run it shows every pair. Of several it shows teacher 1 and the student that it teaches.
    """
    pair_by_label = {}
    for run in runs:
        pairs = _teacher_student_pairs(run)
        if len(runs) == 1:
            pair_by_label = {label: (run, pair) for pair, label in pairs}
        else:
            pair, label = pairs[0]
            pair_by_label[f"{run.name}: {label}"] = (run, pair)

    charts = []
    for measure, title in _COUPLING_MEASURES.items():
        curves = {label: run.curves.get(f"{measure}/{pair}") for label, (run, pair) in pair_by_label.items()}
        charts.append(chart(title, curves, burn_in_ends(runs)))
    return charts


def accuracy_chart(runs: Sequence[Record]) -> Chart | None:
    """Charts the share of right pseudo-labels against their consistency."""
    curves = {}
    for run in runs:
        groups = run.evidence.get("by_consistency")  # rows of consistency, share and count
        curves[run.name] = np.array(groups)[:, :2] if groups else None
    return chart("Share of right pseudo-labels (Figure 1b)", curves, across="consistency")
