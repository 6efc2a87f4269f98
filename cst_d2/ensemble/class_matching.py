"""Finds which class of a data set each class of a prediction file is."""

import logging
from collections.abc import Sequence

import numpy as np

from cst_d2.datasets.classes import class_positions
from cst_d2.ensemble.prediction_files import Predictions
from cst_d2.structures.boxes import overlapping_pairs
from cst_d2.structures.dataset import Dataset, Sample, as_arrays
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


def match_classes(
    predictions: Predictions, dataset: Dataset, samples: Sequence[Sample], detections: Sequence[Detections]
) -> np.ndarray:
    """Matches classes by name if the prediction file has names, and otherwise by the data set's own ids.

    Args:
        predictions: The prediction file, with K classes.
        dataset: The data set.
        samples: Those of its images that the file has.
        detections: The file's detections in each of these, which show whether its ids count from 0 or from 1.

    Returns:
        (K,): the position of each class in `dataset.classes`, or -1 if it is not there.

    Raises:
        UserError: If an id is unknown, or if no box has a class of the data set.
    """
    source = predictions.source
    names = predictions.class_names
    if names is None:
        category_ids = _ids_as_the_data_counts(predictions, dataset, samples, detections)
        names = _names_of_ids(predictions, category_ids, dataset)
    positions = class_positions(names, dataset.classes)

    classes_of_boxes = np.concatenate([np.zeros(0, int), *(image.detections.classes for image in predictions.images)])
    used_classes = np.unique(classes_of_boxes).tolist()
    unknown = [names[category] for category in used_classes if category not in positions]
    if unknown and len(unknown) == len(used_classes):
        raise UserError(f"{source} has the classes {unknown}, but {dataset.name} has {dataset.classes}.")
    if unknown:
        logger.warning("Left out: the boxes of %s in %s, classes that %s lacks.", unknown, source, dataset.name)
    return np.array([positions.get(category, -1) for category in range(len(names))], dtype=np.int64)


def count_hits(samples: Sequence[Sample], detections: Sequence[Detections], classes: np.ndarray | None = None) -> int:
    """Counts the pairs of a detection and a labelled object that overlap with an IoU of at least 0.5.

    Args:
        samples: The labelled images.
        detections: Those in each image.
        classes: Maps the detections' classes to those of the labels. If it is given, a pair must agree in class.
    """
    hits = 0
    for sample, image_detections in zip(samples, detections, strict=True):
        true_boxes, true_classes = as_arrays(sample.objects)
        detected, labelled, _ = overlapping_pairs(image_detections.boxes, true_boxes, 0.5)
        if classes is None:
            hits += len(detected)
        else:
            hits += int((classes[image_detections.classes[detected]] == true_classes[labelled]).sum())
    return hits


def _ids_as_the_data_counts(
    predictions: Predictions, dataset: Dataset, samples: Sequence[Sample], detections: Sequence[Detections]
) -> list[str]:
    """Returns the file's category ids, each lowered by one if only then the boxes have their objects' classes.

    ultralytics numbers classes from 1 in its results, and from 0 in its labels.
    """
    written_ids = predictions.category_ids
    lowered_ids = [str(int(key) - 1) if key.isdecimal() else "" for key in written_ids]
    if "0" not in dataset.class_ids or not set(lowered_ids) <= dataset.class_ids.keys():
        return written_ids
    position_of = {
        key: dataset.classes.index(name) for key, name in dataset.class_ids.items() if name in dataset.classes
    }

    def hits_with(category_ids: list[str]) -> int:
        return count_hits(samples, detections, np.array([position_of.get(key, -1) for key in category_ids]))

    if hits_with(lowered_ids) <= 2 * hits_with(written_ids):
        return written_ids
    message = "The category ids of %s seem to count from 1, and those of %s from 0, so each is lowered by one."
    logger.warning(message, predictions.source, dataset.name)
    return lowered_ids


def _names_of_ids(predictions: Predictions, category_ids: list[str], dataset: Dataset) -> list[str]:
    for key in category_ids:
        if key not in dataset.class_ids:
            known_ids = ", ".join(dataset.class_ids)
            numbering = f"has the ids {known_ids}" if known_ids else "does not number its classes"
            raise UserError(
                f"{predictions.source} has the category_id {key} and no class names, and {dataset.name} {numbering}."
            )
    return [dataset.class_ids[key] for key in category_ids]
