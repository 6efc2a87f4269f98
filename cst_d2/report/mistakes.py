"""A network's mistakes on the validation images: its confusions, its counting errors, and pictures of the worst."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cst_d2.data.samples import readable
from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.matching import FALSE_ALARM, IN_CROWD, match_objects
from cst_d2.media.drawing import draw
from cst_d2.report.thumbnails import as_base64_jpeg
from cst_d2.structures.boxes import areas, box_iou
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.structures.detections import Detections

_MOST_SHOWN, _MOST_SHOWN_PER_IMAGE = 12, 2  # of each kind of mistake
_CROP_SIDE = 200  # pixels
_MATCHING_IOU, _NEARBY_IOU = 0.5, 0.1


@dataclass(frozen=True)
class _Mistake:
    sample: Sample
    box: np.ndarray
    category: int
    severity: float  # a false positive's score, or a missed object's share of its image
    cause: str


def mistakes_of(network: str, evaluation: Evaluation, kept: Sequence[Detections] | None = None) -> dict[str, Any]:
    """Compares one network's detections with the labels.

    Args:
        network: Its name in `evaluation`.
        evaluation: The images, and all the network's detections in them.
        kept: For each image, the detections that count. By default they are those above the network's thresholds.

    Returns:
        Plain values for JSON, in which the background is the class K:
            fingerprint: Tells whether two runs were scored on the same labels.
            scores: The network's `AP`, `threshold` and number of `images`.
            confusion: Rows of a true class, a detected class and their count.
            counts: The error in counting objects, for each class and then for all together.
            false_positives, misses: The worst of each, with `file`, `class`, `cause` and `jpeg`.
    """
    samples, classes = evaluation.dataset.samples, evaluation.dataset.classes
    figures = evaluation.results[network]
    all_detections = evaluation.detections[network]
    kept = kept or evaluation.kept(network)

    confusion: Counter[tuple[int, int]] = Counter()
    false_positives: list[_Mistake] = []
    misses: list[_Mistake] = []
    true_counts = np.zeros((len(samples), len(classes)), int)
    detected_counts = np.zeros_like(true_counts)
    for position, (sample, detections) in enumerate(zip(samples, kept, strict=True)):
        matches = match_objects(detections, sample)
        np.add.at(true_counts[position], as_arrays(sample.objects)[1], 1)
        np.add.at(detected_counts[position], detections.classes[matches != IN_CROWD], 1)

        wrong = detections[matches == FALSE_ALARM]
        missed_labels = tuple(label for index, label in enumerate(sample.objects) if index not in matches)
        missed = replace(sample, annotations=missed_labels)
        confusion.update((category, category) for category in detections.classes[matches >= 0].tolist())
        confusion.update(_confusions(wrong, missed, background=len(classes)))
        false_positives += _explain_false_positives(wrong, sample, classes)
        misses += _explain_misses(missed, detections, all_detections[position], classes)

    counts = [_counting_error(*columns) for columns in zip(true_counts.T, detected_counts.T, strict=True)]
    counts.append(_counting_error(true_counts.sum(axis=1), detected_counts.sum(axis=1)))
    return {
        "fingerprint": _fingerprint(samples),
        "scores": {key: figures[key] for key in ("AP", "threshold", "images")},
        "confusion": sorted([truth, guess, count] for (truth, guess), count in confusion.items()),
        "counts": counts,
        "false_positives": _show_worst(false_positives),
        "misses": _show_worst(misses),
    }


def _fingerprint(samples: Sequence[Sample]) -> str:
    """Hashes the files' names and labels. Stored runs are compared by it, so its form must not change."""
    descriptions = []
    for sample in samples:
        labels = [(label.box, label.category) for label in sample.annotations]
        descriptions.append(repr((Path(sample.file).name, labels)))
    return hashlib.sha256("".join(sorted(descriptions)).encode()).hexdigest()


def _counting_error(true_counts: np.ndarray, detected_counts: np.ndarray) -> dict[str, float]:
    """Returns the totals of (N,) counts in each image, their mean absolute error, and the share without error."""
    errors = np.abs(detected_counts - true_counts)
    return {
        "labeled": int(true_counts.sum()),
        "counted": int(detected_counts.sum()),
        "MAE": float(errors.mean()),
        "exact": float((errors == 0).mean()),
    }


def _confusions(wrong: Detections, missed: Sample, background: int) -> Iterator[tuple[int, int]]:
    """Yields (true, detected) classes, from what is left once the right detections have taken their objects."""
    true_classes = [label.category for label in missed.annotations]
    matches = match_objects(wrong, missed, same_class=False).tolist()
    for match, detected_class in zip(matches, wrong.classes.tolist(), strict=True):
        yield true_classes[match] if match >= 0 else background, detected_class
    for index, true_class in enumerate(true_classes):
        if index not in matches:
            yield true_class, background


def _explain_false_positives(wrong: Detections, sample: Sample, classes: Sequence[str]) -> Iterator[_Mistake]:
    true_boxes, true_classes = as_arrays(sample.objects)
    all_ious = box_iou(wrong.boxes, true_boxes)
    for box, score, category, ious in zip(wrong.boxes, wrong.scores, wrong.classes, all_ious, strict=True):
        same_class_iou = ious[true_classes == category].max(initial=0)
        if same_class_iou >= _MATCHING_IOU:
            cause = "duplicate"
        elif ious.max(initial=0) >= _MATCHING_IOU:
            cause = f"labelled as {classes[true_classes[ious.argmax()]]}"
        elif same_class_iou >= _NEARBY_IOU:
            cause = f"misplaced, IoU\u00a0{min(same_class_iou, 0.49):.2f}"  # rounding must not make it 0.50
        else:
            cause = "no label here"
        yield _Mistake(sample, box, int(category), float(score), f"score {score:.2f}, {cause}")


def _explain_misses(
    missed: Sample, kept: Detections, all_detections: Detections, classes: Sequence[str]
) -> Iterator[_Mistake]:
    boxes, true_classes = as_arrays(missed.annotations)
    shares = areas(boxes) / max(1, missed.width * missed.height)
    overlaps_kept = box_iou(boxes, kept.boxes) >= _MATCHING_IOU
    overlaps_any = box_iou(boxes, all_detections.boxes) >= _MATCHING_IOU
    for index, true_class in enumerate(true_classes):
        covering = kept[overlaps_kept[index]]
        low_scores = all_detections.scores[overlaps_any[index] & (all_detections.classes == true_class)]
        if len(covering):
            detected_class = covering.classes[covering.scores.argmax()]
            is_same_class = detected_class == true_class
            cause = "merged with a neighbour" if is_same_class else f"detected as {classes[detected_class]}"
        elif len(low_scores):
            cause = f"scored only {low_scores.max():.2f}"
        else:
            cause = "not detected"
        yield _Mistake(missed, boxes[index], int(true_class), float(shares[index]), cause)


def _show_worst(mistakes: list[_Mistake]) -> list[dict[str, Any]]:
    shown: list[dict[str, Any]] = []
    mistakes_by_file: Counter[str] = Counter()
    for mistake in sorted(mistakes, key=lambda mistake: -mistake.severity):
        mistakes_by_file[mistake.sample.file] += 1
        if mistakes_by_file[mistake.sample.file] > _MOST_SHOWN_PER_IMAGE:
            continue
        for sample, image in readable([mistake.sample]):
            jpeg = as_base64_jpeg(_draw_crop(image, mistake))
            shown.append({"file": sample.file, "class": mistake.category, "cause": mistake.cause, "jpeg": jpeg})
        if len(shown) == _MOST_SHOWN:
            break
    return shown


def _draw_crop(image: np.ndarray, mistake: _Mistake) -> Image.Image:
    """Draws the mistake's box in a square of about twice its size, as far as the image allows."""
    top_left, bottom_right = mistake.box[:2], mistake.box[2:]
    image_size = np.array(image.shape[1::-1])
    side = max(64, round(2 * (bottom_right - top_left).max()))
    crop_size = np.minimum(image_size, side)
    corner = ((top_left + bottom_right - crop_size) / 2).clip(0, image_size - crop_size).astype(int)
    left, top = corner
    right, bottom = corner + crop_size
    box_in_crop = mistake.box - np.tile(corner, 2)
    detection = Detections(box_in_crop[None], np.ones(1), np.array([mistake.category]))
    return draw(image[top:bottom, left:right], detection, [""], long_side=_CROP_SIDE)
