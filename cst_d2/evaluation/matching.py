"""Decides which detections are right, by COCO's rule, for many images at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cst_d2.structures.boxes import overlapping_pairs
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.structures.detections import Detections

FALSE_ALARM, IN_CROWD = -1, -2  # in place of a label's position
_BATCH_PAIRS = 200_000  # the most pairs of a detection and a label in a batch, unless one image has more


class Pairs(NamedTuple):
    """P pairs of a detection and a label that overlap, as (P,) arrays."""

    detections: np.ndarray  # positions in the batch
    labels: np.ndarray
    iou: np.ndarray


class ImageBatch:
    """The D detections and L labels of several images, as flat arrays, so that no step loops over images.

    Args:
        samples: The labelled images.
        by_image: The detections in each.
        same_class: Whether a detection can only match a label of its own class.
    """

    def __init__(self, samples: Sequence[Sample], by_image: Sequence[Detections], *, same_class: bool = True) -> None:
        self.samples = samples
        self.by_image = by_image
        self.labels = [label for sample in samples for label in sample.annotations]
        self.label_boxes, self.label_classes = as_arrays(self.labels)
        self.is_crowd = np.array([label.crowd for label in self.labels], dtype=bool)
        parts = [Detections.empty(), *by_image]  # the empty one makes all values 64 bits wide
        self.detections = Detections(
            boxes=np.concatenate([part.boxes for part in parts]),
            scores=np.concatenate([part.scores for part in parts]),
            classes=np.concatenate([part.classes for part in parts]),
        )
        # Only a detection and a label of one group can match. A group is an image, or one class in an image.
        images = np.arange(len(samples))
        self._detection_groups = images.repeat([len(detections) for detections in by_image])
        self._label_groups = images.repeat([len(sample.annotations) for sample in samples])
        if same_class:
            self._detection_groups += len(samples) * self.detections.classes
            self._label_groups += len(samples) * self.label_classes

    def pairs(self, least_iou: float, *, crowds: bool = True) -> Pairs:
        """Returns the pairs whose boxes reach `least_iou`. Unless `crowds`, a crowd is a box like any other."""
        # Most detections are of a class that their image lacks.
        candidates = np.flatnonzero(np.isin(self._detection_groups, self._label_groups))
        groups = self._detection_groups[candidates], self._label_groups
        rows, labels, iou = overlapping_pairs(
            self.detections.boxes[candidates], self.label_boxes, least_iou, groups, self.is_crowd if crowds else None
        )
        return Pairs(candidates[rows], labels, iou)

    def match(self, pairs: Pairs, thresholds: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lets each detection take a label, the best score first.

        A detection takes the free label with the highest IoU, and a counted one before any other. A crowd region is
        always free.

        Args:
            pairs: The candidates.
            thresholds: (T,) IoUs that a match must reach. Each is a matching of its own.
            counted: (L, R): R choices of the labels that count, such as COCO's size ranges. Each is matched apart too.

        Returns:
            The (N,) positions of the detections that occur in `pairs`, and for each the position of the label that it
            takes or `FALSE_ALARM`, as (N, R, T).
        """
        involved, row_of_pair = np.unique(pairs.detections, return_inverse=True)
        # Groups do not compete. So the best detections of all groups choose in one turn, then the second best, ...
        turn_of_pair = self._ranks_in_group(involved)[row_of_pair]
        pair_order = np.lexsort((pairs.labels, pairs.iou, row_of_pair, turn_of_pair))
        turns = np.split(pair_order, _run_starts(turn_of_pair[pair_order]))[1:]

        matches = np.empty((len(involved), counted.shape[1], len(thresholds)), np.int32)
        is_free = np.ones((len(self.labels), *matches.shape[1:]), dtype=bool)
        for turn in turns:
            labels = pairs.labels[turn]
            first_pairs = _run_starts(row_of_pair[turn])  # of each detection, whose pairs come by rising IoU
            # A pair's preference is its number in the turn, from 1. A counted label adds the length of the turn.
            preferences = np.arange(1, len(turn) + 1)[:, None] + len(turn) * counted[labels]
            is_possible = is_free[labels] & (pairs.iou[turn, None, None] >= thresholds)
            best = np.maximum.reduceat(preferences.astype(np.int32)[:, :, None] * is_possible, first_pairs)
            label_by_preference = np.concatenate([[FALSE_ALARM], labels, labels])
            chosen = label_by_preference[best]
            matches[row_of_pair[turn[first_pairs]]] = chosen

            choosers, ranges, levels = np.nonzero(best)
            taken = chosen[choosers, ranges, levels]
            is_free[taken, ranges, levels] = self.is_crowd[taken]
        return involved, matches

    def matched_objects(self) -> np.ndarray:
        """Matches the detections to the labels at IoU 0.5.

        Returns:
            (D,): each detection's position among the labels that are no crowds, `FALSE_ALARM` or `IN_CROWD`.
        """
        is_object = ~self.is_crowd
        involved, labels = self.match(self.pairs(0.5), np.array([0.5]), is_object[:, None])
        result_by_label = np.where(is_object, is_object.cumsum() - 1, IN_CROWD)
        result_by_label = np.append(result_by_label, FALSE_ALARM)  # which is what the position -1 then gives
        results = np.full(len(self.detections), FALSE_ALARM)
        results[involved] = result_by_label[labels.ravel()]
        return results

    def _ranks_in_group(self, positions: np.ndarray) -> np.ndarray:
        """Ranks the detections at `positions` within their groups: 0 for the best score, 1 for the next, and so on."""
        groups = self._detection_groups[positions]
        order = np.lexsort((-self.detections.scores[positions], groups))
        group_starts = groups[order].searchsorted(groups[order])
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order)) - group_starts
        return ranks


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Returns the positions at which a run of equal values begins. The values must not be negative."""
    return np.flatnonzero(np.diff(values, prepend=-1))


def image_batches(samples: Sequence[Sample], by_image: Sequence[Detections]) -> Iterator[ImageBatch]:
    """Divides images and their detections into batches of bounded memory."""
    start, batch_pairs = 0, 0
    for position, (sample, detections) in enumerate(zip(samples, by_image, strict=True)):
        image_pairs = (1 + len(sample.annotations)) * (1 + len(detections))
        if batch_pairs and batch_pairs + image_pairs > _BATCH_PAIRS:
            yield ImageBatch(samples[start:position], by_image[start:position])
            start, batch_pairs = position, 0
        batch_pairs += image_pairs
    yield ImageBatch(samples[start:], by_image[start:])


def match_objects(detections: Detections, sample: Sample, *, same_class: bool = True) -> np.ndarray:
    """Matches the detections in one image to its labels, at IoU 0.5.

    Returns:
        For each detection its position in `sample.objects`, `FALSE_ALARM` or `IN_CROWD`.
    """
    return ImageBatch([sample], [detections], same_class=same_class).matched_objects()


@dataclass(frozen=True)
class Verdicts:
    """What the matching at IoU 0.5 made of several images: their D detections that lie in no crowd, and L objects."""

    scores: np.ndarray  # (D,)
    classes: np.ndarray  # (D,)
    is_right: np.ndarray  # (D,)
    images: np.ndarray  # (D,) positions among the images
    object_classes: np.ndarray  # (L,)
    object_images: np.ndarray  # (L,)

    @classmethod
    def of(cls, samples: Sequence[Sample], by_image: Sequence[Detections]) -> Verdicts:
        """Matches the detections in each labelled image to its labels."""
        by_batch = []
        for batch in image_batches(samples, by_image):
            detections, object_classes = batch.detections, batch.label_classes[~batch.is_crowd]
            by_batch.append((detections.scores, detections.classes, batch.matched_objects(), object_classes))
        scores, classes, matches, object_classes = map(np.concatenate, zip(*by_batch, strict=True))
        positions = np.arange(len(samples))
        images = positions.repeat([len(detections) for detections in by_image])
        object_images = positions.repeat([len(sample.objects) for sample in samples])
        return cls(scores, classes, matches >= 0, images, object_classes, object_images).keeping(matches != IN_CROWD)

    def keeping(self, is_kept: np.ndarray) -> Verdicts:
        """Returns all objects, and the detections that (D,) booleans select."""
        return replace(
            self,
            scores=self.scores[is_kept],
            classes=self.classes[is_kept],
            is_right=self.is_right[is_kept],
            images=self.images[is_kept],
        )

    def in_images(self, is_chosen: np.ndarray) -> Verdicts:
        """Returns the detections and objects of the images that booleans select. Each image keeps its position."""
        chosen_objects = is_chosen[self.object_images]
        return replace(
            self.keeping(is_chosen[self.images]),
            object_classes=self.object_classes[chosen_objects],
            object_images=self.object_images[chosen_objects],
        )

    def precision_recall_f1(self) -> dict[str, float]:
        """Returns the figures over all classes together, from 0 to 1. Every detection counts."""
        hits = int(self.is_right.sum())
        detected = len(self.is_right)
        objects = len(self.object_classes)
        return {"precision": hits / max(detected, 1), "recall": hits / objects, "F1": 2 * hits / (detected + objects)}


def best_f1(samples: Sequence[Sample], by_image: Sequence[Detections]) -> tuple[float, float]:
    """Returns the highest F1 at IoU 0.5 over all classes together, and the score threshold that gives it.

    If no detection is right, they are 0 and 0.5.
    """
    verdicts = Verdicts.of(samples, by_image)
    if not verdicts.is_right.any():
        return 0.0, 0.5
    order = np.argsort(-verdicts.scores)
    scores = verdicts.scores[order]
    hits = verdicts.is_right[order].cumsum()
    f1 = 2 * hits / (np.arange(1, len(order) + 1) + len(verdicts.object_classes))
    f1[:-1][scores[:-1] == scores[1:]] = 0  # no threshold parts equal scores
    best = int(f1.argmax())
    # Half-way to the next score gives the same detections, with a margin for rounding and for other images.
    return float(f1[best]), float(scores[best : best + 2].mean())


def macro_f1(samples: Sequence[Sample], by_image: Sequence[Detections], class_count: int) -> float:
    """Returns the mean F1 at IoU 0.5 of the classes that have an object or a detection. Every detection counts."""
    verdicts = Verdicts.of(samples, by_image)
    hits = np.bincount(verdicts.classes[verdicts.is_right], minlength=class_count)
    detected_and_objects = np.bincount(np.append(verdicts.classes, verdicts.object_classes), minlength=class_count)
    occurs = detected_and_objects > 0
    return float((2 * hits[occurs] / detected_and_objects[occurs]).mean())


def mean_iou(samples: Sequence[Sample], by_image: Sequence[Detections]) -> float:
    """Returns the mean, over all objects, of the highest IoU with a detection of the same class, or 0 without one."""
    parts = []
    for batch in image_batches(samples, by_image):
        pairs = batch.pairs(1e-9)
        best_iou = np.zeros(len(batch.labels))
        np.maximum.at(best_iou, pairs.labels, pairs.iou)
        parts.append(best_iou[~batch.is_crowd])
    return float(np.concatenate(parts).mean())
