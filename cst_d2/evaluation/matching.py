"""Which detections are right, by COCO's rule, and the figures that follow at IoU 0.5: F1, a threshold, mean IoU."""

from collections.abc import Iterator, Sequence

import numpy as np

from cst_d2.structures.boxes import overlapping_pairs
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.structures.detections import Detections

FALSE_ALARM, IN_CROWD = -1, -2
_BATCH = 200_000  # the most pairs of a detection and a label, unless one image has more


class Batch:
    """The D detections and L labels of several images, as flat arrays, so that no step loops over images."""

    def __init__(self, samples: Sequence[Sample], detections: Sequence[Detections], *, same_class: bool = True) -> None:
        self.samples, self.detections = samples, detections
        self.labels = [label for sample in samples for label in sample.annotations]
        self.boxes, self.classes = as_arrays(self.labels)
        self.crowd = np.array([label.crowd for label in self.labels], dtype=bool)
        every = [Detections.empty(), *detections]  # which makes all values 64 bits wide
        self.found = Detections(
            *(np.concatenate([getattr(each, name) for each in every]) for name in ("boxes", "scores", "classes"))
        )
        images = np.arange(len(samples))
        # Only a detection and a label of one group can match.
        self.groups = (
            images.repeat([len(each) for each in detections]) + same_class * len(samples) * self.found.classes,
            images.repeat([len(each.annotations) for each in samples]) + same_class * len(samples) * self.classes,
        )

    def pairs(self, least: float, *, crowds: bool = True) -> tuple[np.ndarray, ...]:
        """Positions of detections and of labels, and their IoUs. Unless `crowds`, a crowd is a box like any other."""
        near = np.flatnonzero(np.isin(*self.groups))  # most detections are of a class that their image lacks
        groups, crowd = (self.groups[0][near], self.groups[1]), self.crowd if crowds else None
        rows, columns, iou = overlapping_pairs(self.found.boxes[near], self.boxes, least, groups, crowd)
        return near[rows], columns, iou

    def match(
        self, pairs: tuple[np.ndarray, ...], thresholds: np.ndarray, counted: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The N detections that occur in `pairs`, and the label that each takes or FALSE_ALARM, as (N, R, T).

        That is for each of T IoU `thresholds`, and for each of R choices of the labels that are `counted`, (L, R).
        The best score chooses first. It takes the free label with the highest IoU, a counted one before any other.
        A crowd region is always free.
        """
        rows, columns, iou = pairs
        involved, rows = np.unique(rows, return_inverse=True)
        groups = self.groups[0][involved]
        order = np.lexsort((-self.found.scores[involved], groups))
        turns = np.empty_like(order)  # the best detections of all groups choose at once, then the second best, ...
        turns[order] = np.arange(len(order)) - groups[order].searchsorted(groups[order])
        order = np.lexsort((columns, iou, rows, turns[rows]))
        matches = np.empty((len(involved), counted.shape[1], len(thresholds)), np.int32)
        free = np.ones((len(self.labels), *matches.shape[1:]), dtype=bool)
        for turn in np.split(order, np.flatnonzero(np.diff(turns[rows[order]], prepend=-1)))[1:]:
            labels, starts = columns[turn], np.flatnonzero(np.diff(rows[turn], prepend=-1))
            liking = np.arange(1, len(turn) + 1)[:, None] + len(turn) * counted[labels]
            possible = free[labels] & (iou[turn, None, None] >= thresholds)
            best = np.maximum.reduceat(liking.astype(np.int32)[:, :, None] * possible, starts)
            matches[rows[turn[starts]]] = chosen = np.concatenate([[FALSE_ALARM], labels, labels])[best]
            at = np.nonzero(best)
            free[chosen[at], at[1], at[2]] = self.crowd[chosen[at]]
        return involved, matches

    def matches(self) -> np.ndarray:
        """At IoU 0.5, for each detection its position among the labels that are no crowds, FALSE_ALARM or IN_CROWD."""
        involved, chosen = self.match(self.pairs(0.5), np.array([0.5]), ~self.crowd[:, None])
        positions = np.append(np.where(self.crowd, IN_CROWD, (~self.crowd).cumsum() - 1), FALSE_ALARM)
        matches = np.full(len(self.found), FALSE_ALARM)
        matches[involved] = positions[chosen.ravel()]
        return matches


def batches(samples: Sequence[Sample], detections: Sequence[Detections]) -> Iterator[Batch]:
    start = size = 0
    for at, (sample, found) in enumerate(zip(samples, detections, strict=True)):
        own = (1 + len(sample.annotations)) * (1 + len(found))
        if size and size + own > _BATCH:
            yield Batch(samples[start:at], detections[start:at])
            start, size = at, 0
        size += own
    yield Batch(samples[start:], detections[start:])


def match_objects(found: Detections, sample: Sample, *, same_class: bool = True) -> np.ndarray:
    """For each detection, its position in `sample.objects`, FALSE_ALARM or IN_CROWD."""
    return Batch([sample], [found], same_class=same_class).matches()


def _verdicts(samples: Sequence[Sample], detections: Sequence[Detections]) -> tuple[np.ndarray, ...]:
    """The score and class of each detection outside the crowds, and whether it is right; and each object's class."""
    parts = []
    for batch in batches(samples, detections):
        counted = (matches := batch.matches()) != IN_CROWD
        found = batch.found
        parts.append(
            (found.scores[counted], found.classes[counted], matches[counted] >= 0, batch.classes[~batch.crowd])
        )
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def best_f1(samples: Sequence[Sample], detections: Sequence[Detections]) -> tuple[float, float]:
    """The highest F1 over all classes together, and the score threshold that gives it (0.5 if nothing is right)."""
    scores, _, right, objects = _verdicts(samples, detections)
    if not right.any():
        return 0.0, 0.5
    order = np.argsort(-scores)
    f1 = 2 * right[order].cumsum() / (np.arange(1, len(order) + 1) + len(objects))
    scores = scores[order]
    f1[:-1][scores[:-1] == scores[1:]] = 0  # no threshold parts equal scores
    best = int(f1.argmax())
    # Half-way to the next score: the same detections, and a margin for rounding and for other images.
    return float(f1[best]), float(scores[best : best + 2].mean())


def precision_recall_f1(samples: Sequence[Sample], detections: Sequence[Detections]) -> dict[str, float]:
    """Over all classes together, from 0 to 1. Every detection counts, whatever its score."""
    _, _, verdicts, labels = _verdicts(samples, detections)
    right, found, objects = int(verdicts.sum()), len(verdicts), len(labels)
    return {"precision": right / max(found, 1), "recall": right / objects, "F1": 2 * right / (found + objects)}


def macro_f1(samples: Sequence[Sample], detections: Sequence[Detections], classes: int) -> float:
    """The mean F1 of the classes that have an object or a detection. Every detection counts, whatever its score."""
    _, found, right, objects = _verdicts(samples, detections)
    hits, both = (np.bincount(each, minlength=classes) for each in (found[right], np.append(found, objects)))
    return float((2 * hits[both > 0] / both[both > 0]).mean())


def mean_iou(samples: Sequence[Sample], detections: Sequence[Detections]) -> float:
    """Over all objects, the highest IoU with a detection of the same class; 0 for an object that has none."""
    parts = []
    for batch in batches(samples, detections):
        _, columns, iou = batch.pairs(1e-9)
        np.maximum.at(best := np.zeros(len(batch.labels)), columns, iou)
        parts.append(best[~batch.crowd])
    return float(np.concatenate(parts).mean())
