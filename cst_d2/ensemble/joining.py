"""Joins a prediction file to a data set, or several prediction files to each other."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cst_d2.datasets.classes import class_positions
from cst_d2.datasets.listing import Listing
from cst_d2.ensemble.class_matching import count_hits, match_classes
from cst_d2.ensemble.image_matching import (
    ImageOrigin,
    labelled_origin,
    match_images,
    predicted_origin,
    require_same_images,
)
from cst_d2.ensemble.prediction_files import ImagePredictions, Predictions
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


def place(predictions: Predictions, listing: Listing) -> list[Detections]:
    """Puts the boxes of a prediction file on the images of a data set.

    Args:
        predictions: The content of the file.
        listing: The data set, with the names and ids by which a file may refer to its images and classes.

    Returns:
        The detections in each image of `listing`, in its pixels and with its classes. Boxes of other images or
        classes are left out with a warning.

    Raises:
        UserError: If the file does not fit the data set, or fits it in several ways.
    """
    dataset = listing.dataset
    positions = match_images(predictions, listing)
    _report_unmatched_images(predictions, positions, listing)
    matched = {
        position: image for image, position in zip(predictions.images, positions, strict=True) if position is not None
    }
    images = list(matched.values())
    samples = [dataset.samples[position] for position in matched]
    if listing.is_data:  # `joint_listing` has checked its own
        pairs = [
            (predicted_origin(predictions, image.name), labelled_origin(sample.file))
            for image, sample in zip(images, samples, strict=True)
            if image.name
        ]
        require_same_images(predictions.source, pairs)

    scaled = _in_pixels_of_samples(predictions.source, images, samples)
    classes = match_classes(predictions, dataset, samples, scaled)
    has_unknown_classes = (classes < 0).any()
    placed = [Detections.empty()] * len(dataset.samples)
    for position, detections in zip(matched, scaled, strict=True):
        renumbered = replace(detections, classes=classes[detections.classes])
        placed[position] = renumbered[renumbered.classes >= 0] if has_unknown_classes else renumbered
    return placed


def _report_unmatched_images(predictions: Predictions, positions: list[int | None], listing: Listing) -> None:
    source, data_name = predictions.source, listing.dataset.name
    unknown = [image for image, position in zip(predictions.images, positions, strict=True) if position is None]
    if unknown:
        example = unknown[0].name or f"the image_id {unknown[0].id}"
        if len(unknown) == len(positions):
            raise UserError(f"None of the images of {source}, such as {example}, is in {data_name}.")
        message = "Left out: %d images of %s that are not in %s, such as %s."
        logger.warning(message, len(unknown), source, data_name, example)

    unlisted_count = len(listing.names) - (len(positions) - len(unknown))
    if unlisted_count and predictions.format == "labels":  # the other formats cannot list an image without boxes
        message = "%s does not list %d images of %s. It counts as finding nothing there."
        logger.warning(message, source, unlisted_count, data_name)


def _in_pixels_of_samples(
    source: Path, images: Sequence[ImagePredictions], samples: Sequence[Sample]
) -> list[Detections]:
    """Returns the detections of each image, scaled to the size of its sample."""
    pairs = list(zip(images, samples, strict=True))
    for image, sample in pairs:
        if sample.width != sample.height and image.size == (sample.height, sample.width):
            raise UserError(
                f"{source} states {image.name} as {sample.height} × {sample.width}, but it is {sample.width} × "
                f"{sample.height}. Its boxes seem to be for the image turned on its side."
            )
    scaled = [image.detections.rescaled(image.size, (sample.width, sample.height)) for image, sample in pairs]

    if any(sample.stated_size and not all(image.size) for image, sample in pairs):
        # The images were resized after labelling, and the file does not say which of the two sizes it is for.
        scaled_from_labelled_size = [
            image.detections.rescaled(
                image.size if all(image.size) else sample.stated_size, (sample.width, sample.height)
            )
            for image, sample in pairs
        ]
        is_for_labelled_size = count_hits(samples, scaled_from_labelled_size) >= count_hits(samples, scaled)
        which = "that the label file states" if is_for_labelled_size else "of the resized images on disk"
        logger.warning("%s states no image sizes. Its boxes are taken to be for the sizes %s.", source, which)
        return scaled_from_labelled_size if is_for_labelled_size else scaled

    resized_count = sum(new is not image.detections for new, image in zip(scaled, images, strict=True))
    if resized_count:
        logger.info("%s states other sizes for %d images, so their boxes are scaled.", source, resized_count)
    return scaled


def joint_listing(members: Sequence[Predictions]) -> Listing:
    """Lists every image and class of several prediction files, for fusing them without a data set.

    Each has the name and id that the first file to have it gives it.

    Raises:
        UserError: If one file names its images or classes and another only numbers them.
    """
    members = [member for member in members if member.images]
    _require_all_or_none_named("images", {member.source: member.images[0].name is not None for member in members})
    _require_all_or_none_named("classes", {member.source: member.class_names is not None for member in members})

    listing = Listing(Dataset("the other predictions", [], []), [], [], is_data=False)
    origins: list[ImageOrigin] = []
    for member in members:
        _add_images(member, listing, origins)
        _add_classes(member, listing.dataset)
    return listing


def _require_all_or_none_named(what: str, has_names: dict[Path, bool]) -> None:
    named = [source for source in has_names if has_names[source]]
    numbered = [source for source in has_names if not has_names[source]]
    if named and numbered:
        raise UserError(f"{named[0]} names its {what}, and {numbered[0]} only numbers them. Join them with --data.")


def _add_images(member: Predictions, listing: Listing, origins: list[ImageOrigin]) -> None:
    """Appends the member's new images to `listing`, and their origins to `origins`."""
    had_images = bool(listing.names)
    shared_pairs = []
    for image, position in zip(member.images, match_images(member, listing), strict=True):
        origin = predicted_origin(member, image.name or "")
        if position is not None:
            shared_pairs.append((origin, origins[position]))
            continue
        listing.dataset.samples.append(Sample(image.name or "", int(image.size[0]), int(image.size[1])))
        listing.names.append(image.name)
        listing.image_ids.append(image.id)
        origins.append(origin)
    if had_images and not shared_pairs:
        logger.warning("%s has no image in common with the predictions before it.", member.source)
    require_same_images(member.source, shared_pairs)


def _add_classes(member: Predictions, dataset: Dataset) -> None:
    """Appends the member's new classes to `dataset`. Where it has no names, its ids stand in."""
    names = member.class_names or member.category_ids
    known = class_positions(names, dataset.classes)
    for category, (category_id, name) in enumerate(zip(member.category_ids, names, strict=True)):
        if category not in known and name not in dataset.classes:
            dataset.classes.append(name)
            dataset.class_ids.setdefault(category_id, name)
