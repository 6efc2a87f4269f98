"""Joins the images and classes of a prediction file to those of a data set, or of other prediction files."""

import filecmp
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cst_d2.datasets.classes import class_positions
from cst_d2.datasets.labels import id_text
from cst_d2.datasets.listing import Listing, as_id
from cst_d2.datasets.paths import folded, parts
from cst_d2.datasets.split_names import innermost_split
from cst_d2.ensemble.prediction_files import ImagePredictions, Predictions
from cst_d2.structures.boxes import overlapping_pairs
from cst_d2.structures.dataset import Dataset, Sample, as_arrays
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


def place(predictions: Predictions, listing: Listing) -> list[Detections]:
    """The detections in each image of `listing`, in its pixels and with its classes."""
    source, data = predictions.source, listing.dataset.name
    positions, samples = _image_positions(predictions, listing), listing.dataset.samples
    if strangers := [image for image, at in zip(predictions.images, positions, strict=True) if at is None]:
        example = strangers[0].name or f"the image_id {strangers[0].id}"
        if len(strangers) == len(positions):
            raise UserError(f"None of the images of {source}, such as {example}, is in {data}.")
        logger.warning(
            "Left out: %d images of %s that are not in %s, such as %s.", len(strangers), source, data, example
        )
    if predictions.format == "labels" and (unseen := len(listing.names) - len(positions) + len(strangers)):
        logger.warning("%s does not list %d images of %s. It counts as finding nothing there.", source, unseen, data)
    joined = {at: image for image, at in zip(predictions.images, positions, strict=True) if at is not None}
    pairs = [(image, samples[at]) for at, image in joined.items()]
    _check_origins(source, pairs)
    found = _in_pixels(source, pairs)
    predictions = _counted_as_the_data(predictions, listing.dataset, [sample for _, sample in pairs], found)
    classes, placed = _class_positions(predictions, listing.dataset), [Detections.empty()] * len(samples)
    for at, own in zip(joined, found, strict=True):
        placed[at] = Detections(own.boxes, own.scores, classes[own.classes], own.masks)
    return [own[own.classes >= 0] for own in placed] if (classes < 0).any() else placed


def _hits(samples: Sequence[Sample], found: Sequence[Detections], classes: np.ndarray | None = None) -> int:
    """How many boxes lie on an object. With `classes`, which maps the boxes' classes, it must be of their class."""
    hits = 0
    for sample, own in zip(samples, found, strict=True):
        boxes, truths = as_arrays(sample.objects)
        rows, columns, _ = overlapping_pairs(own.boxes, boxes, 0.5)
        hits += len(rows) if classes is None else int((classes[own.classes[rows]] == truths[columns]).sum())
    return hits


def _in_pixels(source: Path, pairs: Sequence[tuple[ImagePredictions, Sample]]) -> list[Detections]:
    """The boxes of each image, scaled to the size of its sample."""
    for image, sample in pairs:
        if image.size == (sample.height, sample.width) != (sample.width, sample.height):
            raise UserError(
                f"{source} states {image.name} as {sample.height} × {sample.width}, but it is {sample.width} × "
                f"{sample.height}. Its boxes seem to be for the image turned on its side."
            )
    found = [image.found.rescaled(image.size, (sample.width, sample.height)) for image, sample in pairs]
    if any(sample.stated_size and not all(image.size) for image, sample in pairs):
        # The file states no sizes, and could be for the images as they were labelled or as they now are on disk.
        samples = [sample for _, sample in pairs]
        scaled = [
            own if all(image.size) else own.rescaled(sample.stated_size, (sample.width, sample.height))
            for own, (image, sample) in zip(found, pairs, strict=True)
        ]
        as_labelled = _hits(samples, scaled) >= _hits(samples, found)
        which = "that the label file states" if as_labelled else "of the resized images on disk"
        logger.warning("%s states no image sizes. Its boxes are taken to be for the sizes %s.", source, which)
        return scaled if as_labelled else found
    if resized := sum(own is not image.found for own, (image, _) in zip(found, pairs, strict=True)):
        logger.info("%s states other sizes for %d images, so their boxes are scaled.", source, resized)
    return found


def _counted_as_the_data(
    predictions: Predictions, dataset: Dataset, samples: Sequence[Sample], found: Sequence[Detections]
) -> Predictions:
    """With each category id lowered by one, if only then the boxes have the classes of the objects under them.

    ultralytics numbers classes from 1 in its results, and from 0 in its labels.
    """
    ids, known = predictions.category_ids, dataset.class_ids
    lowered = [str(int(key) - 1) if key.isdecimal() else "" for key in ids]
    if predictions.class_names or "0" not in known or not set(lowered) <= known.keys():
        return predictions
    positions = {key: dataset.classes.index(name) for key, name in known.items() if name in dataset.classes}
    as_written, from_one = (
        _hits(samples, found, np.array([positions.get(key, -1) for key in keys])) for keys in (ids, lowered)
    )
    if from_one <= 2 * as_written:
        return predictions
    logger.warning(
        "The category ids of %s seem to count from 1, and those of %s from 0, so each is lowered by one.",
        predictions.source,
        dataset.name,
    )
    return replace(predictions, category_ids=lowered)


def _check_origins(source: Path, pairs: Sequence[tuple[ImagePredictions, Sample]]) -> None:
    """`predict` leaves folders out of its names, but its links still lead to the images that it was given."""
    for image, sample in pairs if (source.parent / "images").is_dir() and pairs and pairs[0][0].name else ():
        link, file = source.parent / "images" / str(image.name), Path(sample.file)
        if os.path.islink(link) and link.is_file() and file.is_file() and not filecmp.cmp(link, file):  # noqa: PTH114
            _join_across_folders(source, str(link.resolve()), sample.file)
            return


def _join_across_folders(source: Path, name: str, known: str) -> None:
    """Refuses to take an image for its namesake in another split, and warns if the folders differ otherwise."""
    splits = [innermost_split(parts(path)[-4:-1]) for path in (name, known)]
    if None not in splits and splits[0] != splits[1]:
        raise UserError(f"{source} is about {name}, which has the name of {known} but is in another split.")
    logger.warning("The images of %s are joined across differing folders: %s is taken for %s.", source, name, known)


def _class_positions(predictions: Predictions, dataset: Dataset) -> np.ndarray:
    """By name if the file has names, and otherwise by the data's own ids. -1 for a class that the data lacks."""
    source, ids, names = predictions.source, predictions.category_ids, predictions.class_names
    if names is None:
        if unknown := [key for key in ids if key not in dataset.class_ids]:
            known = (
                f"has the ids {', '.join(dataset.class_ids)}" if dataset.class_ids else "does not number its classes"
            )
            raise UserError(
                f"{source} has the category_id {unknown[0]} and no class names, and {dataset.name} {known}."
            )
        names = [dataset.class_ids[key] for key in ids]
    positions = class_positions(names, dataset.classes)
    used = set(
        np.unique(np.concatenate([np.zeros(0, int), *(each.found.classes for each in predictions.images)])).tolist()
    )
    if unknown := [names[category] for category in sorted(used - positions.keys())]:
        if len(unknown) == len(used):
            raise UserError(f"{source} has the classes {unknown}, but {dataset.name} has {dataset.classes}.")
        logger.warning("Left out: the boxes of %s in %s, classes that %s lacks.", unknown, source, dataset.name)
    return np.array([positions.get(at, -1) for at in range(len(names))], dtype=np.int64)


def _image_positions(predictions: Predictions, listing: Listing) -> list[int | None]:
    names = [image.name for image in predictions.images]
    if None not in names and None not in listing.names:
        return _by_name(predictions.source, list(map(str, names)), listing)
    known = [as_id(id_text(each)) for each in listing.image_ids]
    if repeated := [key for key, count in Counter(known).items() if count > 1]:
        raise UserError(f"{predictions.source} has no file names, and several images answer to the id {repeated[0]}.")
    positions = {key: at for at, key in enumerate(known)}
    return [positions.get(as_id(id_text(image.id))) for image in predictions.images]


def _by_name(source: Path, names: list[str], listing: Listing) -> list[int | None]:
    """Paths are compared from their ends. `a/1.jpg` is taken for `b/1.jpg` only if no path ends in another."""
    endings: dict[tuple[str, ...], list[int]] = defaultdict(list)
    whole: dict[tuple[str, ...], list[int]] = defaultdict(list)
    exact = {name: at for at, name in enumerate(listing.names)}
    known = [sample.file for sample in listing.dataset.samples]
    for at, name in enumerate(known):
        steps = tuple(parts(folded(name)))
        whole[steps].append(at)
        for start in range(len(steps)):
            endings[steps[start:]].append(at)

    def longest(name: str, table: dict[tuple[str, ...], list[int]]) -> tuple[list[int], float]:
        """What `table` has for the longest end of `name`, and how good a match that is."""
        steps = tuple(parts(folded(name)))
        return next(((table[steps[at:]], len(steps) - at) for at in range(len(steps)) if steps[at:] in table), ([], 0))

    def nested(name: str) -> tuple[list[int], float]:
        """The known paths that are `name`, end in it or are its end."""
        if name in exact:
            return [exact[name]], np.inf
        steps = tuple(parts(folded(name)))
        return (found, len(steps)) if (found := whole.get(steps) or endings.get(steps)) else longest(name, whole)

    matches = list(map(nested, names))
    if not any(found for found, _ in matches):
        matches = [longest(name, endings) for name in names]
        if pair := next(((name, at[0]) for name, (at, _) in zip(names, matches, strict=True) if len(at) == 1), None):
            _join_across_folders(source, pair[0], known[pair[1]])
    claims: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for index, (found, quality) in enumerate(matches):
        if len(found) > 1:
            raise UserError(f"The image {names[index]} of {source} could be {known[found[0]]} or {known[found[1]]}.")
        if found:
            claims[found[0]].append((quality, index))
    positions: list[int | None] = [None] * len(names)
    for at, rivals in claims.items():
        (quality, index), *others = sorted(rivals, reverse=True)
        if others and others[0][0] == quality:
            raise UserError(f"{names[others[0][1]]} and {names[index]} of {source} could both be {known[at]}.")
        positions[index] = at
    return positions


def joint_listing(members: Sequence[Predictions]) -> Listing:
    """Every image and class of the `members`, under the name and id that the first to have it gives it."""
    telling = [member for member in members if member.images]
    for what, has in (
        ("images", lambda m: m.images[0].name is not None),
        ("classes", lambda m: m.class_names is not None),
    ):
        named, numbered = ([member.source for member in telling if has(member) == want] for want in (True, False))
        if named and numbered:
            raise UserError(f"{named[0]} names its {what}, and {numbered[0]} only numbers them. Join them with --data.")
    dataset = Dataset("the other predictions", [], [])
    listing = Listing(dataset, [], [], is_data=False)
    for member in telling:
        positions = _image_positions(member, listing)
        new = [image for image, at in zip(member.images, positions, strict=True) if at is None]
        if listing.names and len(new) == len(positions):
            logger.warning("%s has no image in common with the predictions before it.", member.source)
        dataset.samples += [Sample(image.name or "", int(image.size[0]), int(image.size[1])) for image in new]
        listing.names += [image.name for image in new]
        listing.image_ids += [image.id for image in new]

        names = member.class_names or member.category_ids
        shared = class_positions(names, dataset.classes)
        for at, (key, name) in enumerate(zip(member.category_ids, names, strict=True)):
            if at not in shared and name not in dataset.classes:
                dataset.classes.append(name)
                dataset.class_ids.setdefault(key, name)
    return listing
