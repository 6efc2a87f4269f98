"""Keeps the images that no person has labelled from passing for labelled ones."""

import logging
from dataclasses import replace

from cst_d2.datasets.inputs import TrainingInputs
from cst_d2.datasets.review import without_model_labels
from cst_d2.splitting.identity import shared_images
from cst_d2.structures.dataset import Dataset, LabelState
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


def set_aside_unfinished(
    inputs: TrainingInputs, *, empty_is_background: bool = False, empty_is_unlabeled: bool = False
) -> TrainingInputs:
    """Moves the images that nobody has labelled, or only a model, from the labelled sets to the unlabelled ones.

    A model's labels are trained on only if there are no others, and are never validated on.

    Args:
        inputs: The data as it was read.
        empty_is_background: Trust that every image without boxes shows no object.
        empty_is_unlabeled: Take every image without boxes for one that is not labelled yet.

    Returns:
        New inputs, in which every labelled and validation image is to be used as it is.

    Raises:
        UserError: If most images of a data set have no box, and neither its labels nor the options say why.
    """
    if empty_is_background and empty_is_unlabeled:
        raise UserError("Pass either --empty-is-background or --empty-is-unlabeled, not both.")
    only_model_labels = inputs.only_model_labels
    if only_model_labels:
        logger.warning("All the labels are model-labelled and unchanged. They are trained on, but not validated on.")

    labeled, set_aside = [], []
    for dataset in inputs.labeled:
        unfinished = set() if only_model_labels else _with_model_boxes(dataset)
        if empty_is_unlabeled:
            unfinished |= {sample.file for sample in dataset.samples if not sample.annotations}
        elif not empty_is_background:
            unfinished |= _empty_but_not_background(dataset, inputs.unlabeled)
        finished = [sample for sample in dataset.samples if sample.file not in unfinished]
        labeled.append(replace(dataset, samples=finished))
        if unfinished:
            images = [sample.without_labels() for sample in dataset.samples if sample.file in unfinished]
            set_aside.append(replace(dataset, samples=images, problems=[]))

    validation = [sample for dataset in (*inputs.own_val, inputs.val) if dataset for sample in dataset.samples]
    unscored = [sample.file for sample in validation if sample.is_model_labelled]
    return replace(
        inputs,
        labeled=labeled,
        own_val=[dataset and without_model_labels(dataset, may_be_empty=True) for dataset in inputs.own_val],
        val=inputs.val and without_model_labels(inputs.val),
        unlabeled=set_aside + inputs.unlabeled,
        unused=inputs.unused | dict.fromkeys(unscored, "validation images are model-labelled"),
    )


def _with_model_boxes(dataset: Dataset) -> set[str]:
    files = {sample.file for sample in dataset.samples if sample.annotations and sample.is_model_labelled}
    if files:
        message = "%d images of %s are model-labelled and unchanged, so they count as unlabelled."
        logger.warning(message, len(files), dataset.name)
    return files


def _empty_but_not_background(dataset: Dataset, unlabeled: list[Dataset]) -> set[str]:
    """Returns the files of the images without boxes that may well show objects."""
    empty = dataset.filter(lambda sample: not sample.annotations and sample.state is not LabelState.FINISHED)
    unfinished = {sample.file for sample in empty.samples if sample.state is not LabelState.UNKNOWN}
    unknown = empty.filter(lambda sample: sample.state is LabelState.UNKNOWN)
    for pool in unlabeled if unknown.samples else ():
        unfinished.update(shared_images(pool, unknown))  # the user has called them unlabelled

    # A few empty images are usual in a finished data set. If most are empty, either guess could ruin the run.
    undecided = len(empty.samples) - len(unfinished)
    with_boxes = sum(bool(sample.annotations) for sample in dataset.samples)
    if undecided > with_boxes > 0:
        raise UserError(
            f"{undecided:,} of the {len(dataset.samples):,} images of {dataset.name} have no box, and the labels do "
            "not say why. Pass --empty-is-background if they show no object, or --empty-is-unlabeled if they are not "
            "labelled yet."
        )
    if unfinished:
        message = "%d images without boxes count as unlabelled. If they show no object, pass --empty-is-background."
        logger.warning(message, len(unfinished))
    return unfinished
