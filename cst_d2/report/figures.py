"""The paper's Figures 1 and 5, for one run or several."""

from collections.abc import Sequence

import numpy as np

from cst_d2.report.charts import Chart, chart
from cst_d2.report.record import Record

_COUPLING = {
    "weight_distance": "Weight distance (Figure 1a)",
    "feature_distance": "Feature distance (Figure 5a)",
    "kl": "KL divergence (Figure 5b)",
}


def _pairs(run: Record) -> list[tuple[str, str]]:
    """The teacher–student pairs to chart, each as its key in the log and its label."""
    if run.settings["SEMISUPNET.PAIRS"] == 1:
        return [("T1-S1", "T1 and S1")]
    own = [("T1-S1", "T1 and its own S1"), ("T2-S2", "T2 and its own S2")]
    return [("T1-S2", "T1 and S2"), ("T2-S1", "T2 and S1")] * run.settings["SEMISUPNET.CYCLE"] + own


def coupling_charts(runs: Sequence[Record]) -> list[Chart | None]:
    """Of one run, every pair. Of several, teacher 1 and the student that it teaches."""
    lines = (
        {name: (runs[0], pair) for pair, name in _pairs(runs[0])}
        if len(runs) == 1
        else {f"{run.name}: {_pairs(run)[0][1]}": (run, _pairs(run)[0][0]) for run in runs}
    )
    burn_ins = [run.burn_in for run in runs if not run.supervised]
    return [
        chart(title, {name: run.curves.get(f"{key}/{pair}") for name, (run, pair) in lines.items()}, burn_ins)
        for key, title in _COUPLING.items()
    ]


def accuracy_chart(runs: Sequence[Record]) -> Chart | None:
    groups = {run.name: run.evidence.get("by_consistency") for run in runs}
    curves = {name: np.array(rows)[:, :2] if rows else None for name, rows in groups.items()}
    return chart("Share of right pseudo-labels (Figure 1b)", curves, across="consistency")
