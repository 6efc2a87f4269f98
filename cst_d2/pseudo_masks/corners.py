"""Moves the sides of detected boxes towards those of their SAM 2 masks, as far as labelled boxes show that to help."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cst_d2.data.samples import readable
from cst_d2.pseudo_masks.margins import SAME_OBJECT_IOU, fit_margins, fitting_samples, grown, matched, pooled
from cst_d2.structures.boxes import box_iou
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections
from cst_d2.utils.progress import tracked

type MaskBoxes = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From an (H, W, 3) RGB image and (N, 4) XYXY prompts to the (N, 4) boxes of their masks."""

_SAME_PROMPT_IOU = 0.8  # boxes that overlap by more share one mask
_TRIED_WEIGHTS = np.linspace(0, 0.75, 7)
_LEAST_GAIN = 0.005  # in mean IoU


@dataclass(frozen=True)
class Corners:
    """The fitted correction of a detector's boxes by masks.

    Attributes:
        margins: For each class, how far its labels lie outside the boxes of its masks; see `margins.py`.
        weights: For each class, the share of the way that a box moves towards that. At 0 its boxes stay.
    """

    margins: list[list[float]]
    weights: list[float]

    @classmethod
    def fit(
        cls,
        samples: Sequence[Sample],
        detect: Callable[[Sample, np.ndarray], Detections],
        class_count: int,
        mask_boxes: MaskBoxes,
    ) -> Corners:
        """Fits the correction on a few labelled images.

        Args:
            samples: Labelled images. They should be new to the detector, which is more exact on those it has learned.
            detect: From a sample and its (H, W, 3) RGB pixels to the detections that are to be corrected.
            class_count: The number of classes.
            mask_boxes: The segmenter.
        """
        rows = [(np.zeros((0, 4)), np.zeros(0, int), np.zeros((0, 4)), np.zeros((0, 4)))]
        for sample, image in readable(fitting_samples(samples)):
            true_boxes, classes, boxes = matched(detect(sample, image), sample)
            if len(boxes):
                rows.append((true_boxes, classes, boxes, mask_boxes(image, boxes)))
        true_boxes, classes, boxes, outlines = map(np.concatenate, zip(*rows, strict=True))

        on_object = _paired_iou(boxes, outlines) > SAME_OBJECT_IOU
        margins = fit_margins(true_boxes[on_object], outlines[on_object], classes[on_object], class_count)
        if not on_object.any():
            return cls(margins.tolist(), [0.0] * class_count)

        targets = grown(outlines, margins[classes])
        trials = [_moved(boxes, targets, np.full(len(boxes), weight)) for weight in _TRIED_WEIGHTS]
        iou = np.column_stack([_paired_iou(moved, true_boxes) for moved in trials])
        gains = iou - iou[:, :1]
        weights = [_best_weight(pooled(np.mean, gains, classes == category)) for category in range(class_count)]
        return cls(margins.round(4).tolist(), weights)

    def snap(
        self, detections: Detections, image: np.ndarray, mask_boxes: MaskBoxes, least_score: float = 0
    ) -> Detections:
        """Returns the detections of one image with their boxes corrected. The segmenter runs only if one is to move.

        Args:
            detections: Those in `image`.
            image: (H, W, 3) RGB.
            mask_boxes: The segmenter.
            least_score: Boxes with a lower score stay as they are.
        """
        weights = np.take(self.weights, detections.classes) * (detections.scores >= least_score)
        rows = np.flatnonzero(weights)
        if not len(rows):
            return detections
        rows = rows[np.argsort(-detections.scores[rows], kind="stable")]
        moving = detections[rows]

        best_twin = (box_iou(moving.boxes, moving.boxes) > _SAME_PROMPT_IOU).argmax(axis=1)
        prompts, prompt_of_box = np.unique(best_twin, return_inverse=True)
        outlines = mask_boxes(image, moving.boxes[prompts])[prompt_of_box]
        targets = grown(outlines, np.take(self.margins, moving.classes, axis=0))

        boxes = detections.boxes.astype(np.float64)
        boxes[rows] = _moved(moving.boxes, targets, weights[rows])
        height, width = image.shape[:2]
        return replace(detections, boxes=boxes.clip(0, (width, height, width, height)))

    def snap_all(
        self, detections: Sequence[Detections], samples: Sequence[Sample], mask_boxes: MaskBoxes, least_score: float = 0
    ) -> list[Detections]:
        """Applies `snap` to the detections of each sample. Those of an image that cannot be read stay as they are."""
        snapped = list(detections)
        if not any(self.weights):
            return snapped
        for position, sample in enumerate(tracked(samples, "Correcting corners")):
            for _, image in readable([sample]):
                snapped[position] = self.snap(detections[position], image, mask_boxes, least_score)
        return snapped

    def describe(self, classes: Sequence[str]) -> str:
        """Says in one sentence which of the named `classes` are moved, and how far."""
        moved = [f"{name} ({weight:.0%})" for name, weight in zip(classes, self.weights, strict=True) if weight]
        if moved:
            return f"Boxes are moved towards their SAM 2 masks for {', '.join(moved)}."
        return "SAM 2's masks make the boxes of no class better, so they are not used."


def _paired_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the (N,) IoUs of the boxes in the same rows of two (N, 4) arrays."""
    return box_iou(first, second).diagonal()


def _moved(boxes: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Moves (N, 4) boxes by the (N,) `weights` towards their targets. A distant target is another object."""
    is_near = _paired_iou(boxes, targets) > SAME_OBJECT_IOU
    return boxes + (weights * is_near)[:, None] * (targets - boxes)


def _best_weight(gains: np.ndarray) -> float:
    """Returns the highest tried weight that keeps 3/4 of the best of their mean `gains` in IoU.

    That leans towards the mask, since a detector tends to be less exact on new images than on the fitted ones.
    """
    if gains.max() < _LEAST_GAIN:
        return 0.0
    return float(_TRIED_WEIGHTS[gains >= 0.75 * gains.max()].max())
