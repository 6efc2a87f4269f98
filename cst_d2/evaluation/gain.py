"""What the unlabelled images added: the AP over the control's, and how far other validation images would move that."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from cst_d2.evaluation.coco import coco_ap
from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.runs.folder import FUSED, SUPERVISED
from cst_d2.structures.dataset import Sample

_GROUPS = 12  # of images, which the jackknife leaves out in turn
_STUDENT_T = 2.201  # for 95%, at one degree of freedom fewer than there are groups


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
    samples = evaluation.dataset.samples
    if sum(bool(sample.objects) for sample in samples) < _GROUPS:
        return {"network": network, "AP": gain, "interval": None}

    partial_gains = []
    for group in _groups(samples):
        kept = np.setdiff1d(np.arange(len(samples)), group).tolist()
        partial_gains.append(_ap_on(evaluation, network, kept) - _ap_on(evaluation, SUPERVISED, kept))
    margin = float(_STUDENT_T * np.sqrt((_GROUPS - 1) * np.var(partial_gains)))
    return {"network": network, "AP": gain, "interval": [gain - margin, gain + margin]}


def _groups(samples: Sequence[Sample]) -> list[np.ndarray]:
    """Divides the positions of the images, so that each group has its share of those with and without objects.

    Neighbours by name are often alike, and so stay together.
    """
    by_name = np.array(sorted(range(len(samples)), key=lambda position: samples[position].file))
    has_objects = np.array([bool(samples[position].objects) for position in by_name])
    with_objects = np.array_split(by_name[has_objects], _GROUPS)
    without_objects = np.array_split(by_name[~has_objects], _GROUPS)
    return [np.concatenate(parts) for parts in zip(with_objects, without_objects, strict=True)]


def _ap_on(evaluation: Evaluation, network: str, positions: list[int]) -> float:
    samples = [evaluation.dataset.samples[position] for position in positions]
    detections = [evaluation.detections[network][position] for position in positions]
    return coco_ap(samples, detections, evaluation.dataset.classes)["AP"]
