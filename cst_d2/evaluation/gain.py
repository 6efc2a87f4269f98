"""What the unlabelled images added: the AP over the control's, and how far other validation images would move that."""

from collections.abc import Container
from typing import Any

from cst_d2.evaluation.coco import partial_aps
from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.intervals import MOST_GROUPS, image_groups, jackknife_margin
from cst_d2.runs.folder import FUSED, SUPERVISED


def counterpart(networks: Container[str]) -> str:
    """Returns the network that the control is compared with: a fusion with a fusion, or one detector with one."""
    return FUSED if FUSED in networks else "teacher1"


def gain_over_control(evaluation: Evaluation) -> dict[str, Any]:
    """Measures by how much the teachers beat the control, which was trained on the labelled images alone.

    Returns:
        `network`, the control's counterpart; `AP`, its gain; and a jackknife's 95% `interval` for that gain, which is
        None if too few images show an object.
    """
    network = counterpart(evaluation.results)
    gain = evaluation.results[network]["AP"] - evaluation.results[SUPERVISED]["AP"]
    dataset = evaluation.dataset
    groups = image_groups(dataset.samples)
    if len(groups) < MOST_GROUPS:
        return {"network": network, "AP": gain, "interval": None}

    aps_with, aps_without = (
        partial_aps(dataset.samples, evaluation.detections[name], len(dataset.classes), ~groups)
        for name in (network, SUPERVISED)
    )
    margin = jackknife_margin(aps_with - aps_without)
    return {"network": network, "AP": gain, "interval": [gain - margin, gain + margin]}
