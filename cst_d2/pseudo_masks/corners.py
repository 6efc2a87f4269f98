"""Moves the sides of detected boxes towards those of their SAM 2 masks, as far as labelled boxes show that to help."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cst_d2.data.samples import readable
from cst_d2.pseudo_masks.margins import LEAST_IOU, fit_margins, fitting_samples, grown, matched, pooled
from cst_d2.structures.boxes import box_iou
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections

MaskBoxes = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From an (H, W, 3) RGB image and (N, 4) XYXY prompts to the (N, 4) boxes of their masks."""

_SAME_PROMPT = 0.8  # the IoU from which boxes share one mask
_WEIGHTS = np.linspace(0, 0.75, 7)
_LEAST_GAIN = 0.005  # in mean IoU


def _paired_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return box_iou(first, second).diagonal()


def _moved(boxes: np.ndarray, masks: np.ndarray, margins: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """All are (N, 4), but `weights` (N,). A mask that is far from its box has found something else, and is not used."""
    goals = grown(masks, margins)
    return boxes + (weights * (_paired_iou(boxes, goals) > LEAST_IOU))[:, None] * (goals - boxes)


@dataclass(frozen=True)
class Corners:
    """For each class: how far its labels lie outside its masks, and how far to move a box towards that."""

    margins: list[list[float]]  # left, top, right and bottom, as shares of the mask's width or height
    weights: list[float]  # 0 leaves the boxes of a class alone

    @classmethod
    def fit(
        cls,
        samples: Sequence[Sample],
        detect: Callable[[Sample, np.ndarray], Detections],
        classes: int,
        mask_boxes: MaskBoxes,
    ) -> Corners:
        """From a few of the labelled `samples`. `detect` gives the boxes that are to be moved, for one and its image.

        A network is more exact on images that it has learned than on others, so a class gets the highest weight that
        keeps three quarters of the best gain.
        """
        rows = [(np.zeros((0, 4)), np.zeros(0, int), np.zeros((0, 4)), np.zeros((0, 4)))]
        for sample, image in readable(fitting_samples(samples)):
            truth, own, boxes = matched(detect(sample, image), sample)
            rows += [(truth, own, boxes, mask_boxes(image, boxes))] if len(boxes) else []
        truth, own, boxes, masks = map(np.concatenate, zip(*rows, strict=True))
        margins, weights = np.zeros((classes, 4)), np.zeros(classes)
        if (near := _paired_iou(boxes, masks) > LEAST_IOU).any():
            margins = fit_margins(truth[near], masks[near], own[near], classes)
            tried = (_moved(boxes, masks, margins[own], np.full(len(own), weight)) for weight in _WEIGHTS)
            iou = np.column_stack([_paired_iou(moved, truth) for moved in tried])
            for each in range(classes):
                gains = pooled(np.mean, iou - iou[:, :1], own == each)
                if gains.max() >= _LEAST_GAIN:
                    weights[each] = _WEIGHTS[gains >= 0.75 * gains.max()].max()
        return cls(margins.round(4).tolist(), weights.tolist())

    def snap(self, found: Detections, image: np.ndarray, mask_boxes: MaskBoxes, least_score: float = 0) -> Detections:
        """`found` with its boxes moved, but for those under `least_score`. SAM 2 runs only if one is to be moved."""
        weights = np.take(self.weights, found.classes) * (found.scores >= least_score)
        rows = np.flatnonzero(weights)
        if not len(rows := rows[np.argsort(-found.scores[rows], kind="stable")]):
            return found
        boxes, own = found.boxes.astype(np.float64), found[rows]
        prompts, prompt = np.unique((box_iou(own.boxes, own.boxes) > _SAME_PROMPT).argmax(axis=1), return_inverse=True)
        masks = mask_boxes(image, own.boxes[prompts])[prompt]
        boxes[rows] = _moved(own.boxes, masks, np.take(self.margins, own.classes, axis=0), weights[rows])
        return replace(found, boxes=boxes.clip(0, image.shape[1::-1] * 2))

    def snap_all(
        self, found: Sequence[Detections], samples: Sequence[Sample], mask_boxes: MaskBoxes, least_score: float = 0
    ) -> list[Detections]:
        """`snap` for each sample's image. The boxes of one that cannot be read stay as they are."""
        snapped = list(found)
        for position, sample in enumerate(samples if any(self.weights) else ()):
            for _, image in readable([sample]):
                snapped[position] = self.snap(found[position], image, mask_boxes, least_score)
        return snapped

    def describe(self, classes: Sequence[str]) -> str:
        if moved := [f"{name} ({weight:.0%})" for name, weight in zip(classes, self.weights, strict=True) if weight]:
            return f"Boxes are moved towards their SAM 2 masks for {', '.join(moved)}."
        return "SAM 2's masks make the boxes of no class better, so they are not used."
