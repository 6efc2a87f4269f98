"""Chooses the side of the tiles that each training image is cut into. An image that stays whole has its long side."""

import math
from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
from detectron2.config import CfgNode

from cst_d2.media.images import read_image, resize, scaled_size
from cst_d2.structures.boxes import areas
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.tiling.geometry import LEAST_TILES, Tiling, windows
from cst_d2.utils.errors import UserError

# Contrast is measured on so many images, on so many tiles of each, shrunk to this side.
_MEASURED_IMAGES, _MEASURED_TILES, _MEASURED_SIDE = 24, 4, 256
_CLEARLY_BUSIER = 0.35  # in log contrast; a 4×4 mosaic has 0.55 to 1.4 more than its photos


def long_side(sample: Sample) -> int:
    """Returns the greater of an image's width and height."""
    return max(sample.width, sample.height)


def object_sizes(sample: Sample) -> np.ndarray:
    """Returns the √area of each object in an image, in its pixels."""
    boxes, _ = as_arrays(sample.objects)
    return np.sqrt(areas(boxes))


def usual_object_sizes(samples: Sequence[Sample], learned: int) -> tuple[float, ...]:
    """Returns the value for INPUT.TILES.OBJECT_SIZES: the tenth percentile and the median of the objects' √area.

    Args:
        samples: Labelled images.
        learned: The side of a tile, or 0 for none. Sizes are parts of it, or of an image that needs no tiles.
    """
    relative_sizes = []
    for sample in samples:
        is_cut = learned and long_side(sample) > LEAST_TILES * learned
        relative_sizes.append(object_sizes(sample) / (learned if is_cut else long_side(sample)))
    quantiles = np.quantile(np.concatenate(relative_sizes), [0.1, 0.5])
    return tuple(quantiles.clip(min=1e-4).round(4).tolist())


def labeled_sides(cfg: CfgNode, samples: Sequence[Sample]) -> list[int]:
    """Returns the tile side for each labelled image.

    An image stays whole unless most of its objects are then unusually small. Its tiles give them the usual size.
    """
    tiling = Tiling.from_config(cfg)
    return [_labeled_side(tiling, sample) for sample in samples]


def _labeled_side(tiling: Tiling, sample: Sample) -> int:
    sides = tiling.sides(long_side(sample))
    if len(sides) == 1 or not sample.objects:
        return sides[-1]
    small_size, usual_size = tiling.object_sizes
    median_pixels = float(np.median(object_sizes(sample)))
    if median_pixels >= small_size * long_side(sample):
        return long_side(sample)
    return min(sides, key=lambda side: abs(math.log(median_pixels / side / usual_size)))


def unlabeled_sides(cfg: CfgNode, samples: Sequence[Sample], labeled: Sequence[tuple[Sample, int]]) -> list[int]:
    """Returns the tile side for each unlabelled image.

    Images of about one size are cut alike, as the labelled ones of that size are. Without those, a wide scene must be
    told from a close-up with more pixels before there is a detector. Images that are clearly busier than the labelled
    ones, once both are shrunk, get the tiles that are most like those.

    Args:
        cfg: The run's config.
        samples: The unlabelled images.
        labeled: Each labelled image with its tile side.
    """
    tiling = Tiling.from_config(cfg)
    large_by_size = defaultdict(list)
    for sample in samples:
        if len(tiling.sides(long_side(sample))) > 1:
            large_by_size[_size_class(sample)].append(sample)

    # A choice is a position in `tiling.sides`: how often the image's side is halved.
    labeled_choices = defaultdict(list)
    for sample, side in labeled:
        if _size_class(sample) in large_by_size:
            labeled_choices[_size_class(sample)].append(tiling.sides(long_side(sample)).index(side))
    choices = {size_class: round(float(np.median(made))) for size_class, made in labeled_choices.items()}

    undecided = large_by_size.keys() - choices.keys()
    if undecided:
        labeled_contrast = _log_contrasts([(sample, [side]) for sample, side in labeled])[0]
        for size_class in undecided:
            group = large_by_size[size_class]
            contrasts = _log_contrasts([(sample, tiling.sides(long_side(sample))) for sample in group])
            if contrasts[0] > labeled_contrast + _CLEARLY_BUSIER:
                choices[size_class] = int(np.abs(contrasts - labeled_contrast).argmin())

    chosen_sides = []
    for sample in samples:
        sides = tiling.sides(long_side(sample))
        choice = choices.get(_size_class(sample), 0)
        chosen_sides.append(sides[min(choice, len(sides) - 1)])
    return chosen_sides


def _size_class(sample: Sample) -> int:
    """Images share a class if their long sides are within about a factor of √2."""
    return round(2 * math.log2(long_side(sample)))


def _log_contrasts(images: Sequence[tuple[Sample, list[int]]]) -> np.ndarray:
    """Measures a few tiles of a few images, each of which comes with a list of tile sides.

    Returns:
        For each position that all the lists have, the log of the images' median contrast at that side.
    """
    rng = np.random.default_rng(0)
    by_image = []
    for position in rng.permutation(len(images))[:_MEASURED_IMAGES]:
        sample, sides = images[position]
        try:
            grey = cv2.cvtColor(read_image(sample.file), cv2.COLOR_RGB2GRAY)
        except UserError:  # training names such a file
            continue
        by_side = []
        for side in sides:
            tiles = rng.permutation(windows(grey.shape[1], grey.shape[0], side))[:_MEASURED_TILES]
            by_side.append(np.mean([_contrast(grey[y1:y2, x1:x2]) for x1, y1, x2, y2 in tiles]))
        by_image.append(by_side)
    by_position = list(zip(*by_image, strict=False)) or [(0,)]
    return np.log(np.median(by_position, axis=1) + 1e-3)


def _contrast(grey_tile: np.ndarray) -> float:
    """Returns the contrast over a few pixels of the shrunk tile. It rises as more of a scene is squeezed into it."""
    size = scaled_size(grey_tile.shape[0], grey_tile.shape[1], _MEASURED_SIDE, _MEASURED_SIDE)
    pixels = resize(grey_tile, *size).astype(np.float32)
    details = cv2.GaussianBlur(pixels, (0, 0), 1) - cv2.GaussianBlur(pixels, (0, 0), 2)
    return float(np.abs(details).mean())
