"""Finds the images that show a common region, whatever they are called.

An index of local features names a few candidates for each image, and `registration` tests each of those pairs.
"""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np

from cst_d2.splitting.features import FeatureIndex, Features, find_features, working_picture
from cst_d2.splitting.identity import Identity, is_in_place
from cst_d2.splitting.registration import Likeness, compare_pixels, fit_affine
from cst_d2.utils.hardware import usable_cores
from cst_d2.utils.progress import tracked

MOST_INDEXED = 5_000  # images in one index, which then takes under 1 GB
_CANDIDATES = 10  # that are tested for each image: a tile has eight neighbours


def find_overlaps(known: Sequence[Identity], images: Sequence[Identity], least: Likeness) -> dict[str, str]:
    """Finds the images that show a region of a known one. Files that are gone or were replaced are passed over.

    Only the known images are indexed, `MOST_INDEXED` at a time. Each of `images` is looked up in each index.

    Args:
        known: The images of one side, such as the validation set.
        images: The images of the other side.
        least: How much two images must have in common to count.

    Returns:
        From the file of each such image to the file of a known image that it overlaps.
    """
    overlaps: dict[str, str] = {}
    queries = list(filter(is_in_place, images)) if known else []
    readable = list(filter(is_in_place, known)) if queries else []
    for start in range(0, len(readable), MOST_INDEXED):
        block = readable[start : start + MOST_INDEXED]
        index = FeatureIndex(_in_threads(_features, block))
        partners = _in_threads(partial(_first_overlap, block, index, least), queries)
        overlaps |= {image.file: partner.file for image, partner in zip(queries, partners, strict=True) if partner}
    return overlaps


def _first_overlap(known: Sequence[Identity], index: FeatureIndex, least: Likeness, image: Identity) -> Identity | None:
    """Returns a known image that has the likeness `least` or more to `image`, if the index of `known` names one."""
    candidates = (known[position] for position in index.nearest(_features(image), _CANDIDATES))
    return next((other for other in candidates if _likeness(image, other) >= least), None)


def find_links(images: Sequence[Identity], search_from: int) -> dict[tuple[int, int], Likeness]:
    """Links images to their nearest neighbours, spreading out from the first ones for as long as there are links.

    Args:
        images: The images to link. Those after the first `MOST_INDEXED` get no links.
        search_from: How many of the first images to start from.

    Returns:
        From pairs of positions in `images`, the lower one first, to what the two have in common.
    """
    positions = [position for position, image in enumerate(images[:MOST_INDEXED]) if is_in_place(image)]
    frontier = [position for position in positions if position < search_from]
    if not frontier:
        return {}
    index = FeatureIndex(_in_threads(_features, [images[position] for position in positions]))

    def links_of(position: int) -> dict[tuple[int, int], Likeness]:
        nearest = {positions[row] for row in index.nearest(_features(images[position]), 1 + _CANDIDATES)}
        pairs = [(min(position, other), max(position, other)) for other in sorted(nearest - {position})]
        return {(first, second): _likeness(images[first], images[second]) for first, second in pairs}

    links: dict[tuple[int, int], Likeness] = {}
    visited: set[int] = set()
    while frontier:
        visited.update(frontier)
        tested = _in_threads(links_of, frontier)
        new_links = {pair: likeness for pairs in tested for pair, likeness in pairs.items() if likeness}
        links |= new_links
        frontier = sorted({position for pair in new_links for position in pair} - visited)
    return links


def forget_features() -> None:
    """Frees the features and pictures that the searches have kept for each other, which may take 200 MB."""
    for function in (_features, _picture, _ordered_likeness):
        function.cache_clear()


@lru_cache(maxsize=MOST_INDEXED)
def _features(image: Identity) -> Features:
    return find_features(_picture(image))


@lru_cache(maxsize=256)
def _picture(image: Identity) -> np.ndarray:
    return working_picture(image.file)


def _likeness(first: Identity, second: Identity) -> Likeness:
    """Returns what two images have in common, which is the same for either order of the two."""
    return _ordered_likeness(*sorted((first, second)))


@lru_cache(maxsize=10 * MOST_INDEXED)
def _ordered_likeness(first: Identity, second: Identity) -> Likeness:
    affine = fit_affine(_features(first), _features(second))
    if affine is None:
        return Likeness.UNRELATED
    return compare_pixels(_picture(first), _picture(second), affine)


def _in_threads[Item, Result](work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Maps on all cores. OpenCV releases the interpreter's lock, and threads share the index and the caches."""
    # Reading an image swaps the process's filters of warnings, which threads would restore in the wrong order.
    with warnings.catch_warnings(), ThreadPoolExecutor(min(usable_cores(), 16)) as threads:
        return list(tracked(threads.map(work, items), "Searching for copies and overlaps", len(items)))
