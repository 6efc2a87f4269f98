"""What the unlabelled images added: the AP over the control's, and how far other validation images would move that."""

from collections.abc import Container
from typing import Any

import numpy as np

from cst_d2.evaluation.coco import coco_ap
from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.runs.folder import FUSED, SUPERVISED

_GROUPS, _STUDENT_T = 12, 2.201  # the latter for 95%, at one degree of freedom fewer


def counterpart(networks: Container[str]) -> str:
    """What the control is compared with: a fusion with a fusion, or one network with one."""
    return FUSED if FUSED in networks else "teacher1"


def gain_over_control(evaluation: Evaluation) -> dict[str, Any]:
    """`network` is the control's `counterpart`.

    The 95% `interval` is a jackknife's, which leaves out each twelfth of the images in turn. Neighbours by name are
    often alike, and so stay together. It is None if too few images show an object.
    """
    network = counterpart(evaluation.results)
    gain = evaluation.results[network]["AP"] - evaluation.results[SUPERVISED]["AP"]
    samples, classes = evaluation.dataset.samples, evaluation.dataset.classes
    if sum(bool(sample.objects) for sample in samples) < _GROUPS:
        return {"network": network, "AP": gain, "interval": None}

    def ap(name: str, kept: list[int]) -> float:
        found = evaluation.detections[name]
        return coco_ap([samples[at] for at in kept], [found[at] for at in kept], classes)["AP"]

    order = sorted(range(len(samples)), key=lambda at: (not samples[at].objects, samples[at].file))
    shown = sum(bool(sample.objects) for sample in samples)
    parts = zip(*(np.array_split(np.array(own, int), _GROUPS) for own in (order[:shown], order[shown:])), strict=True)
    rests = [np.setdiff1d(order, np.concatenate(part)).tolist() for part in parts]
    error = _STUDENT_T * np.sqrt((_GROUPS - 1) * np.var([ap(network, rest) - ap(SUPERVISED, rest) for rest in rests]))
    return {"network": network, "AP": gain, "interval": [gain - float(error), gain + float(error)]}
