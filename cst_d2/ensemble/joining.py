"""Which image and class of a data set, or of another prediction file, a prediction is about."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cst_d2.data.classes import class_positions
from cst_d2.data.listing import Listing, as_id
from cst_d2.data.readers.labels import id_text
from cst_d2.data.readers.paths import folded, parts
from cst_d2.ensemble.prediction_files import Predictions
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


def place(predictions: Predictions, listing: Listing) -> list[Detections]:
    """The detections in each image of `listing`, with its classes."""
    source, data = predictions.source, listing.dataset.name
    positions, classes = _image_positions(predictions, listing), _class_positions(predictions, listing.dataset)
    if strangers := [image for image, at in zip(predictions.images, positions, strict=True) if at is None]:
        example = strangers[0].name or f"the image_id {strangers[0].id}"
        if len(strangers) == len(positions):
            raise UserError(f"None of the images of {source}, such as {example}, is in {data}.")
        logger.warning(
            "Left out: %d images of %s that are not in %s, such as %s.", len(strangers), source, data, example
        )
    if predictions.format == "labels" and (unseen := len(listing.names) - len(positions) + len(strangers)):
        logger.warning("%s does not list %d images of %s. It counts as finding nothing there.", source, unseen, data)
    placed = [Detections.empty()] * len(listing.names)
    for image, at in zip(predictions.images, positions, strict=True):
        if at is not None:
            found = replace(image.found, classes=classes[image.found.classes])
            placed[at] = found[found.classes >= 0]
    return placed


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
    used = {category for image in predictions.images for category in image.found.classes.tolist()}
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
