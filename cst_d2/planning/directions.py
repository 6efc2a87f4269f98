"""Finds classes that differ by direction, such as left and right arrows or 6 and 9, and keeps flips away from them.

A flip or turn swaps two classes if it makes the objects of each look more like the other class than like their own.
Both directions must hold. An upside-down penguin looks like nothing that was labelled, and so perhaps like a fish, but
an upside-down fish then does not look like a penguin. docs/training.md has the measured error rates.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

import cv2
import numpy as np
from detectron2.config import CfgNode

from cst_d2.media.images import read_image
from cst_d2.semisup.cached.orientation import Orientation
from cst_d2.structures.dataset import Annotation, Dataset, Sample
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)

_CROP_SIDE = 32  # pixels
_CROP_CONTEXT = 0.1  # on each side of a box, as a share of its size
_GRID_SIDE = 8  # cells of a descriptor
_MOST_OBJECTS_OF_CLASS = 40
_MOST_OBJECTS_OF_CLASS_IN_IMAGE = 8
_MOST_OBJECTS = 3000  # over all classes
_NOISE = 0.25  # of one object's margin; it is taken off as a standard error, so that few objects prove little
_LEAST_MARGIN = 0.02
_LEAST_TRANSPOSED_MARGIN = 0.3  # higher, because transposing makes anything tall look somewhat like anything wide

_ORIENTATIONS = [
    Orientation(mirror_x=mirror_x, mirror_y=mirror_y, transposed=transposed)
    for transposed, mirror_y, mirror_x in product((False, True), repeat=3)
]
_UPRIGHT = _ORIENTATIONS.index(Orientation())
# For each value of INPUT.RANDOM_FLIP, the orientations that can lie between two views of one image. The value
# with the most comes first.
_FLIPS = {
    "both": {Orientation(mirror_x=True), Orientation(mirror_y=True), Orientation(mirror_x=True, mirror_y=True)},
    "horizontal": {Orientation(mirror_x=True)},
    "vertical": {Orientation(mirror_y=True)},
    "none": set(),
}


def keep_safe_flips(cfg: CfgNode, labeled: Dataset) -> None:
    """Takes those flips and turns out of a config that would change the class of a labelled object.

    It lowers INPUT.RANDOM_FLIP and INPUT.CACHE.TURN_PROB, and never adds a flip. Apply a user's settings after it.

    Args:
        cfg: The config to change.
        labeled: The labelled training images. A few dozen objects of each class are looked at.
    """
    planned_flips = _FLIPS[cfg.INPUT.RANDOM_FLIP]
    if not (planned_flips or cfg.INPUT.CACHE.TURN_PROB):
        return
    unsafe = _unsafe_orientations(tuple(labeled.samples), tuple(labeled.classes))
    if unsafe:
        cfg.INPUT.CACHE.TURN_PROB = 0.0
    safe_flips = planned_flips - unsafe
    cfg.INPUT.RANDOM_FLIP = next(name for name, flips in _FLIPS.items() if flips <= safe_flips)


@lru_cache(maxsize=1)  # a run, and each member of an ensemble, is planned several times
def _unsafe_orientations(samples: tuple[Sample, ...], class_names: tuple[str, ...]) -> frozenset[Orientation]:
    """Returns the orientations that swap two classes, and logs one such pair."""
    swaps = find_swapped_classes(samples)
    if swaps:
        first, second = (class_names[category] for category in next(iter(swaps.values())))
        logger.info("A flip or turn makes %s look like %s, so the plan leaves such flips and turns out.", first, second)
    return frozenset(swaps)


def find_swapped_classes(samples: Sequence[Sample]) -> dict[Orientation, tuple[int, int]]:
    """Returns each orientation that turns one class into another, with the clearest such pair of classes."""
    descriptors, image_numbers = _describe_objects(samples)
    categories = list(descriptors)
    if len(categories) < 2:
        return {}
    margins = _swap_margins(list(descriptors.values()), list(image_numbers.values()))

    swaps = {}
    for orientation, forward in zip(_ORIENTATIONS, margins, strict=True):
        backward = margins[_ORIENTATIONS.index(_inverse(orientation))]
        both_ways = np.minimum(forward, backward.T)
        least_margin = _LEAST_TRANSPOSED_MARGIN if orientation.transposed else _LEAST_MARGIN
        if both_ways.max() > least_margin:
            first, second = np.unravel_index(both_ways.argmax(), both_ways.shape)
            swaps[orientation] = (categories[first], categories[second])
    return swaps


def _inverse(orientation: Orientation) -> Orientation:
    """Returns the orientation that undoes another. Only the two quarter turns do not undo themselves."""
    if not orientation.transposed:
        return orientation
    return Orientation(mirror_x=orientation.mirror_y, mirror_y=orientation.mirror_x, transposed=True)


def _swap_margins(descriptors: list[np.ndarray], image_numbers: list[np.ndarray]) -> np.ndarray:
    """Measures how clearly each orientation moves the objects of one class over to another class.

    Args:
        descriptors: For each of K classes, the (N, 8, D) descriptors of its N objects in the eight orientations.
        image_numbers: For each class, (N,) numbers that say which of its objects share an image.

    Returns:
        (8, K, K) margins in cosine similarity. Entry [s, a, b] is positive if upright objects of a are nearer to a than
        to b, and those in the orientation s are nearer to b than to a.
    """
    upright = np.concatenate([objects[:, _UPRIGHT] for objects in descriptors])
    class_starts = np.cumsum([0, *map(len, descriptors[:-1])])
    margins = []
    for position, (objects, images) in enumerate(zip(descriptors, image_numbers, strict=True)):
        count = len(objects)
        similarity = objects.swapaxes(0, 1) @ upright.T  # (8, N, all objects)

        # An object is not compared with itself, nor with the others in its image if there are other images.
        is_related = images[:, None] == images if len(set(images)) > 1 else np.eye(count, dtype=bool)
        own_class = slice(class_starts[position], class_starts[position] + count)
        similarity[:, :, own_class][:, is_related] = -1

        nearest_by_class = np.maximum.reduceat(similarity, class_starts, axis=2).mean(axis=1)  # (8, K)
        lead_over_own = nearest_by_class - nearest_by_class[:, position, None]
        margin = np.minimum(lead_over_own, -lead_over_own[_UPRIGHT])
        margins.append(margin - _NOISE / math.sqrt(count))
    return np.stack(margins, axis=1)


def _describe_objects(samples: Sequence[Sample]) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
    """Describes a few objects of each class that has at least two.

    Returns:
        By class, the (N, 8, D) descriptors of its objects in the eight orientations. Then, by class, the (N,) number of
        each object's image.
    """
    descriptors = defaultdict(list)
    image_numbers = defaultdict(list)
    for image_number, (sample, objects) in enumerate(_choose_objects(samples)):
        boxes = [label.box for label in objects]
        smallest_object_side = min(max(x2 - x1, y2 - y1, 1) for x1, y1, x2, y2 in boxes)
        needed_side = math.ceil(min(sample.width, sample.height) * _CROP_SIDE / smallest_object_side)
        try:
            image = read_image(sample.file, at_least=needed_side)
        except UserError:  # training names such a file
            continue
        scale = image.shape[1] / sample.width
        for label in objects:
            crop = _square_crop(image, scale * np.array(label.box))
            descriptors[label.category].append([_describe(orientation.apply(crop)) for orientation in _ORIENTATIONS])
            image_numbers[label.category].append(image_number)
    categories = sorted(category for category, objects in descriptors.items() if len(objects) >= 2)
    return (
        {category: np.array(descriptors[category]) for category in categories},
        {category: np.array(image_numbers[category]) for category in categories},
    )


def _choose_objects(samples: Sequence[Sample]) -> Iterator[tuple[Sample, list[Annotation]]]:
    """Yields images in a fixed random order, each with those of its objects whose class still needs examples."""
    class_count = len({label.category for sample in samples for label in sample.objects})
    if class_count < 2:
        return
    most_of_class = min(_MOST_OBJECTS_OF_CLASS, max(4, _MOST_OBJECTS // class_count))
    taken: Counter[int] = Counter()
    for index in np.random.default_rng(0).permutation(len(samples)):
        taken_here: Counter[int] = Counter()
        objects = []
        for label in samples[index].objects:
            if taken[label.category] < most_of_class and taken_here[label.category] < _MOST_OBJECTS_OF_CLASS_IN_IMAGE:
                taken[label.category] += 1
                taken_here[label.category] += 1
                objects.append(label)
        if objects:
            yield samples[index], objects


def _square_crop(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Returns the pixels in and near an (x1, y1, x2, y2) box, in their own proportions and padded to a small square."""
    context = _CROP_CONTEXT * (box[2:] - box[:2])
    last_pixel = (image.shape[1] - 1, image.shape[0] - 1)
    left, top = (box[:2] - context).round().clip(0, last_pixel).astype(int)
    right, bottom = (box[2:] + context).round().clip((left, top), last_pixel).astype(int)
    crop = image[top : bottom + 1, left : right + 1]

    scale = _CROP_SIDE / max(crop.shape[:2])
    height, width = (2 * max(1, round(scale * side / 2)) for side in crop.shape[:2])  # even, so that it is centred
    crop = cv2.resize(crop, (width, height), interpolation=cv2.INTER_AREA)
    pad_y = (_CROP_SIDE - height) // 2
    pad_x = (_CROP_SIDE - width) // 2
    return cv2.copyMakeBorder(crop, pad_y, pad_y, pad_x, pad_x, cv2.BORDER_REPLICATE).astype(np.float32)


def _describe(crop: np.ndarray) -> np.ndarray:
    """Returns a unit vector that says where a crop has edges and how they run, whatever their colours are."""
    gradient_x = cv2.Sobel(crop, -1, 1, 0)
    gradient_y = cv2.Sobel(crop, -1, 0, 1)
    # The structure tensor, summed over the colour channels.
    xx = (gradient_x * gradient_x).sum(axis=2)
    yy = (gradient_y * gradient_y).sum(axis=2)
    xy = (gradient_x * gradient_y).sum(axis=2)
    strength = np.sqrt(xx + yy) + 1e-6
    edges = np.dstack([strength, (xx - yy) / strength, 2 * xy / strength])

    edges = cv2.GaussianBlur(edges, (0, 0), 1.5)
    grid: np.ndarray = cv2.resize(edges, (_GRID_SIDE, _GRID_SIDE), interpolation=cv2.INTER_AREA)
    grid[..., 0] -= grid[..., 0].mean()
    return grid.ravel() / (np.linalg.norm(grid) + 1e-6)
