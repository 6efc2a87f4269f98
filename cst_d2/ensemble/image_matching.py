"""Finds which image of a data set each image of a prediction file is, and refuses mere namesakes."""

import filecmp
import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from cst_d2.datasets.listing import Listing, as_id
from cst_d2.datasets.parsers import id_text
from cst_d2.datasets.path_index import Match, PathIndex
from cst_d2.datasets.paths import parts
from cst_d2.datasets.split_names import innermost_split
from cst_d2.ensemble.prediction_files import Predictions
from cst_d2.utils.errors import UserError
from cst_d2.utils.output_folders import IMAGES

logger = logging.getLogger(__name__)
_EXACT = sys.maxsize  # as `Match.shared`: a name that the label file has too beats any other
_COMPARED_FILES = 50  # pairs of images whose bytes are compared. A wrong join is wrong for nearly all of them


class ImageOrigin(NamedTuple):
    """What is known of an image beyond the end of its path."""

    name: str  # for messages
    split: str | None
    file: str | None  # where its bytes may be found


def match_images(predictions: Predictions, listing: Listing) -> list[int | None]:
    """Returns the position in `listing` of each image of `predictions`, or None for an image that it lacks.

    Images are matched by name if both sides have names, and otherwise by id.

    Raises:
        UserError: If a name or id fits several images.
    """
    names = [image.name for image in predictions.images if image.name is not None]
    if len(names) == len(predictions.images) and None not in listing.names:
        return _match_names(predictions.source, names, listing)

    known_ids = [as_id(id_text(image_id)) for image_id in listing.image_ids]
    repeated = [image_id for image_id, count in Counter(known_ids).items() if count > 1]
    if repeated:
        raise UserError(f"{predictions.source} has no file names, and several images answer to the id {repeated[0]}.")
    position_of = {image_id: position for position, image_id in enumerate(known_ids)}
    return [position_of.get(as_id(id_text(image.id))) for image in predictions.images]


def _match_names(source: Path, names: list[str], listing: Listing) -> list[int | None]:
    """Matches paths by their ends. `a/1.jpg` is taken for `b/1.jpg` only if no path at all is the end of another."""
    files = [sample.file for sample in listing.dataset.samples]
    exact = {name: position for position, name in enumerate(listing.names)}
    index = PathIndex([] if exact.keys() >= set(names) else files)
    matches = [Match([exact[name]], _EXACT, nested=True) if name in exact else index.closest(name) for name in names]
    across_folders = not any(match.nested for match in matches)

    claims: dict[int, list[int]] = defaultdict(list)  # from a position in the listing to those in `names`
    for claimant, match in enumerate(matches):
        if not match.positions or not (match.nested or across_folders):
            continue
        if len(match.positions) > 1:
            first, second = match.positions[:2]
            raise UserError(f"The image {names[claimant]} of {source} could be {files[first]} or {files[second]}.")
        claims[match.positions[0]].append(claimant)

    positions: list[int | None] = [None] * len(names)
    for position, claimants in claims.items():
        best, *rivals = sorted(claimants, key=lambda claimant: matches[claimant].shared, reverse=True)
        if rivals and matches[rivals[0]].shared == matches[best].shared:
            raise UserError(f"{names[best]} and {names[rivals[0]]} of {source} could both be {files[position]}.")
        positions[best] = position

    if across_folders and claims:
        position, claimants = next(iter(claims.items()))
        message = "The images of %s are joined across differing folders: %s is taken for %s."
        logger.warning(message, source, names[claimants[0]], files[position])
    return positions


def split_of_file(file: str | Path) -> str | None:
    """Returns the split that one of the three folders nearest to an image is named after, if any is."""
    folder, _, _ = str(file).replace("\\", "/").rpartition("/")
    return _split_of_folder(folder)


def common_split(files: Iterable[str | Path]) -> str | None:
    """Returns the split that all the image `files` lie in, if there is one. Several splits show in their names."""
    splits = set(map(split_of_file, files))
    return splits.pop() if len(splits) == 1 else None


@lru_cache(maxsize=1024)
def _split_of_folder(folder: str) -> str | None:
    return innermost_split(parts(folder)[-3:])


def predicted_origin(predictions: Predictions, name: str) -> ImageOrigin:
    """Describes an image of a prediction file. `predict` states the split, and leaves a copy beside the file."""
    copy = f"{predictions.source.parent}/{IMAGES}/{name}" if predictions.format == "labels" else None
    return ImageOrigin(name, split_of_file(name) or predictions.split, copy)


def labelled_origin(file: str) -> ImageOrigin:
    """Describes an image of a data set."""
    return ImageOrigin(file, split_of_file(file), file)


def require_same_images(source: Path, pairs: Sequence[tuple[ImageOrigin, ImageOrigin]]) -> None:
    """Checks images that were matched by name against what else is known of them.

    Images in different splits are refused, unless their bytes are the same. Other images whose bytes differ get a
    warning, because they may be resized or corrupted versions that are meant to be scored.

    Args:
        source: The prediction file, for messages.
        pairs: Each of its images, with the image that it is taken for.
    """
    for predicted, known in pairs:
        in_two_splits = predicted.split and known.split and predicted.split != known.split
        if in_two_splits and not _same_bytes(predicted, known):
            raise UserError(
                f"{source} is about {predicted.name} of the {predicted.split} split, which has the name of "
                f"{known.name} but is in another split."
            )
    step = max(1, len(pairs) // _COMPARED_FILES)
    for predicted, known in pairs[::step]:
        if _same_bytes(predicted, known) is False:
            message = "%s may be about other images: %s is taken for %s, but the two files differ."
            logger.warning(message, source, predicted.file, known.file)
            return


def _same_bytes(first: ImageOrigin, second: ImageOrigin) -> bool | None:
    """Compares two images' files. The result is None if one of them cannot be read."""
    if not (first.file and second.file):
        return None
    try:
        return filecmp.cmp(first.file, second.file, shallow=False)
    except OSError, ValueError:
        return None
