"""Notices a starved run: one whose teachers label so few objects that the students learn the rest as background."""

import logging
import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch
from detectron2.config import CfgNode

from cst_d2.data.samples import readable, spread
from cst_d2.data.splits import TrainingData
from cst_d2.inference.predictor import prepare_image
from cst_d2.modeling.detector import Detector
from cst_d2.structures.dataset import Sample

logger = logging.getLogger(__name__)
_JUDGED_STEPS = 200  # the latest steps, over which the boxes are counted
_STARVED_SHARE = 0.5  # of the boxes of a labelled image
_PROBED_IMAGES = 32  # unlabelled images on which the matching threshold is found


class StarvationWatch:
    """Compares the teachers' boxes per unlabelled image with the true boxes per labelled one, and warns of too few.

    Unsure boxes count too, because they are not taught as background. So a class quota, which only turns pseudo-labels
    into unsure boxes, does not starve a run.

    Args:
        cfg: The run's config.
        teacher: Teacher 1. It is run only when there is something to warn of.
        data: The training images.
    """

    def __init__(self, cfg: CfgNode, teacher: Detector, data: TrainingData) -> None:
        self._cfg = cfg
        self._teacher = teacher
        self._data = data
        self._logs: deque[Mapping[str, float]] = deque(maxlen=math.ceil(_JUDGED_STEPS / cfg.SOLVER.LOG_PERIOD))
        self._next_warning_step = 0
        self._pause = 4 * _JUDGED_STEPS

    def judge(self, step: int, means: Mapping[str, float]) -> dict[str, float]:
        """Takes the figures of a logged step, and warns if the run is starved: at once, ever more seldom, and last.

        Args:
            step: The steps done.
            means: The result of `LossMeter.means` for a step of self-training.

        Returns:
            Further figures for the log: `pseudo/starved`, which is 0 or 1, once there are enough steps to judge by, and
            with a warning `pseudo/matching_threshold`.
        """
        self._logs.append(means)
        is_last = step == self._cfg.SOLVER.MAX_ITER
        if len(self._logs) != self._logs.maxlen and not is_last:
            return {}
        pseudo_labels = self._mean("pseudo/per_image")
        true_boxes = self._mean("boxes_per_image/labeled")
        if pseudo_labels > 0 and self._mean("boxes_per_image/unlabeled") >= _STARVED_SHARE * true_boxes:
            return {"pseudo/starved": 0}
        if step < self._next_warning_step and not is_last:
            return {"pseudo/starved": 1}

        self._next_warning_step = step + self._pause
        self._pause *= 4
        objects_per_image = fmean(len(sample.objects) for sample in self._data.labeled)
        threshold = matching_threshold(self._cfg, self._teacher, self._data.unlabeled, objects_per_image)
        self._warn(step, pseudo_labels, true_boxes, threshold)
        return {"pseudo/starved": 1, "pseudo/matching_threshold": threshold}

    def _mean(self, name: str) -> float:
        return fmean(means[name] for means in self._logs)

    def _warn(self, step: int, pseudo_labels: float, true_boxes: float, threshold: float) -> None:
        present_threshold = self._cfg.SEMISUPNET.BBOX_THRESHOLD
        advice = "Lengthen SEMISUPNET.BURN_UP_STEP"
        if 0 < threshold < present_threshold:
            advice += f", or lower SEMISUPNET.BBOX_THRESHOLD from {present_threshold:g}: {threshold:.2g} would match"
        logger.warning(
            "The run is starved at step %d: an unlabelled image gets %.2f pseudo-labels, and a labelled one has %.2f "
            "boxes. If both show as many objects, the students learn most of them as background. %s.",
            step,
            pseudo_labels,
            true_boxes,
            advice,
        )


@torch.no_grad()
def matching_threshold(cfg: CfgNode, teacher: Detector, unlabeled: Sequence[Sample], boxes_per_image: float) -> float:
    """Returns the score above which `teacher` finds `boxes_per_image` in a few of the `unlabeled` images.

    It is 0 if the teacher does not find so many at any score.
    """
    scores: list[float] = []
    image_count = 0
    for _, image in readable(spread(unlabeled, _PROBED_IMAGES)):
        tensor, _ = prepare_image(cfg, image)
        features = teacher.features(teacher.run_stem([tensor.to(teacher.device)]))
        (detections,) = teacher.detect(features, 0.0)
        scores += detections.scores.tolist()
        image_count += 1
    wanted_count = max(1, round(boxes_per_image * image_count))
    return sorted(scores)[-wanted_count] if len(scores) >= wanted_count else 0.0
