"""Tells from a label file whether a person, a model or nobody has labelled each image."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.parsers import looks_like
from cst_d2.datasets.seal import CVAT, FINE, has_seal
from cst_d2.structures.dataset import Annotation, Dataset, LabelState, Sample
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)

UNREVIEWED = "model-labelled"
"""The tag that each image of `cvat.zip` has until a person deletes it. CVAT's other formats list it as a class."""


class Reviewed(Record):
    """The labels of an image that the label file says a person has finished."""


def is_sealed(annotations: Sequence[Annotation], classes: Sequence[str]) -> bool:
    """Tells whether an image that comes back from CVAT has only the boxes that `cvat.zip` gave it, or none."""
    names = [classes[annotation.category] for annotation in annotations]
    return has_seal([annotation.box for annotation in annotations], names, CVAT)


def with_states(labels: Labels, images: Sequence[tuple[Record, Sample]]) -> list[Sample]:
    """Gives each image of a data set its `LabelState`.

    Args:
        labels: What the label files say.
        images: Each usable record, with the sample that was made of it.

    Returns:
        The samples, in the same order.
    """
    began_as_ours = UNREVIEWED in labels.classes
    is_model_labelled = [_has_model_boxes(record, sample, labels.classes, began_as_ours) for record, sample in images]
    has_model_labels = any(is_model_labelled)
    lists_unfinished_images = began_as_ours or _is_cvat_export(labels)
    images_per_file = Counter(record.source for record in labels.records)

    def state_without_boxes(record: Record) -> LabelState:
        if not record.has_label_file:
            return LabelState.UNFINISHED
        if record.annotations or record.problems:  # it shows objects, whose labels could not be used
            return LabelState.UNFINISHED
        if isinstance(record, Reviewed):
            return LabelState.FINISHED
        if has_model_labels:  # the model found nothing, which leaves no box to seal
            return LabelState.MODEL_LABELLED
        if lists_unfinished_images:
            return LabelState.UNFINISHED
        has_own_file = images_per_file[record.source] == 1
        return LabelState.FINISHED if has_own_file else LabelState.UNKNOWN

    samples = []
    for (record, sample), by_model in zip(images, is_model_labelled, strict=True):
        if by_model:
            sample = replace(sample, state=LabelState.MODEL_LABELLED)
        elif not sample.annotations:
            sample = replace(sample, state=state_without_boxes(record))
        samples.append(sample)
    return samples


def without_model_labels(dataset: Dataset, *, may_be_empty: bool = False) -> Dataset:
    """Returns the images of `dataset` that can be scored against, with a warning if a model labelled any.

    Raises:
        UserError: If a model labelled them all, unless the result `may_be_empty`.
    """
    kept = dataset.filter(lambda sample: not sample.is_model_labelled)
    left_out = len(dataset.samples) - len(kept.samples)
    if left_out and not kept.samples and not may_be_empty:
        raise UserError(
            f"The labels of {dataset.name} are model-labelled and unchanged, so a score against them would only "
            "measure agreement with that model. Give labels that a person has made or corrected."
        )
    if left_out:
        logger.warning("%d images of %s are model-labelled and unchanged, and are not scored.", left_out, dataset.name)
    return kept


def _has_model_boxes(record: Record, sample: Sample, classes: list[str], through_cvat: bool) -> bool:
    """Tests whether the boxes have a model's seal as they are written, before any is rounded, clipped or dropped."""
    if isinstance(record, Reviewed) or not record.annotations:
        return False
    names = [classes[annotation.category] for _, annotation in record.annotations]
    boxes = [annotation.box for _, annotation in record.annotations]
    if record.relative:
        width, height = sample.width, sample.height
        boxes = [(x1 * width, y1 * height, x2 * width, y2 * height) for x1, y1, x2, y2 in boxes]
    return has_seal(boxes, names, FINE) or (through_cvat and has_seal(boxes, names, CVAT))


def _is_cvat_export(labels: Labels) -> bool:
    """Tests whether CVAT wrote the labels. It exports every image of a task, even one that nobody has opened."""
    if not labels.records:
        return False
    label_file = labels.records[0].source
    is_yolo_export = any(re.fullmatch(r"obj_\w+_data", folder) for folder in label_file.parts)
    is_voc_export = looks_like(labels.path / "labelmap.txt", rb"label:color_rgb")
    is_coco_or_xml_export = looks_like(label_file, rb'"occluded"\s*:|<annotations[\s>]')
    return is_yolo_export or is_voc_export or is_coco_or_xml_export
