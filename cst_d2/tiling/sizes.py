"""The side of the tiles that each training image is cut into. An image that is seen whole has its own long side."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import cv2
import numpy as np
from detectron2.config import CfgNode

from cst_d2.media.images import read_image, resize, scaled_size
from cst_d2.structures.boxes import areas
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.tiling.geometry import LEAST_TILES, candidate_sides, windows
from cst_d2.utils.errors import UserError

_MEASURED, _WINDOWS, _MEASURED_SIDE = 24, 4, 256  # images of a group, tiles of each, and their pixels
_BUSIER = 0.35  # in log contrast; a 4×4 mosaic has 0.55 to 1.4 more than its photos


def long_side(sample: Sample) -> int:
    return max(sample.width, sample.height)


def object_sizes(sample: Sample) -> np.ndarray:
    """√area of each object, in the image's pixels."""
    return np.sqrt(areas(as_arrays(sample.objects)[0]))


def sides_for(cfg: CfgNode, long: int) -> list[int]:
    """What INPUT.TILES leaves to choose from for an image with this `long` side, the largest first."""
    size = cfg.INPUT.TILES.SIZE
    return candidate_sides(long, cfg.INPUT.TILES.LEARNED) if size < 0 else [min(size or long, long)]


def usual_object_sizes(samples: Sequence[Sample], learned: int) -> tuple[float, ...]:
    """The tenth percentile and the median of the objects' √area, as parts of a tile or of an image that needs none."""
    sides = (learned if learned and long_side(each) > LEAST_TILES * learned else long_side(each) for each in samples)
    sizes = [object_sizes(each) / side for each, side in zip(samples, sides, strict=True)]
    return tuple(np.quantile(np.concatenate(sizes), [0.1, 0.5]).clip(min=1e-4).round(4).tolist())


def labeled_sides(cfg: CfgNode, samples: Sequence[Sample]) -> list[int]:
    """An image stays whole unless most of its objects are then unusually small. Its tiles give them the usual size."""
    small, usual = cfg.INPUT.TILES.OBJECT_SIZES

    def choose(sample: Sample, sides: list[int]) -> int:
        if len(sides) == 1 or not sample.objects:
            return sides[-1]
        own = float(np.median(object_sizes(sample)))
        return sides[0] if own >= small * sides[0] else min(sides, key=lambda side: abs(math.log(own / side / usual)))

    return [choose(sample, sides_for(cfg, long_side(sample))) for sample in samples]


def unlabeled_sides(cfg: CfgNode, samples: Sequence[Sample], labeled: Sequence[tuple[Sample, int]]) -> list[int]:
    """Images of about one size are cut alike: as the `labeled` ones of that size are, which come with their sides.

    Without those, a wide scene must be told from a close-up with more pixels, before there is a detector. Images that
    are clearly busier than the labelled ones, once both are shrunk, get the tiles that are most like those.
    """
    groups: dict[int, list[Sample]] = defaultdict(list)
    known: dict[int, list[int]] = defaultdict(list)
    for sample in samples:
        if len(sides_for(cfg, long_side(sample))) > 1:
            groups[_size_class(sample)].append(sample)
    for sample, side in labeled if groups else ():
        known[_size_class(sample)].append(sides_for(cfg, long_side(sample)).index(side))
    halvings = {key: round(float(np.median(known[key]))) for key in groups.keys() & known.keys()}
    if unknown := groups.keys() - known.keys():
        usual = _contrasts([(sample, [side]) for sample, side in labeled])
        for key in unknown:
            own = _contrasts([(sample, sides_for(cfg, long_side(sample))) for sample in groups[key]])
            halvings[key] = int(np.abs(own - usual).argmin()) if own[0] > usual[0] + _BUSIER else 0
    choices = ((sides_for(cfg, long_side(sample)), halvings.get(_size_class(sample), 0)) for sample in samples)
    return [sides[min(count, len(sides) - 1)] for sides, count in choices]


def _size_class(sample: Sample) -> int:
    return round(2 * math.log2(long_side(sample)))


def _contrasts(images: Sequence[tuple[Sample, list[int]]]) -> np.ndarray:
    """For each position in the images' lists of sides: the median log contrast of a few tiles of a few images."""
    rng, rows = np.random.default_rng(0), []
    for sample, sides in (images[at] for at in rng.permutation(len(images))[:_MEASURED]):
        with suppress(UserError):  # training names such a file
            grey = cv2.cvtColor(read_image(sample.file), cv2.COLOR_RGB2GRAY)
            places = (rng.permutation(windows(grey.shape[1], grey.shape[0], side))[:_WINDOWS] for side in sides)
            rows.append([np.mean([_contrast(grey[y1:y2, x1:x2]) for x1, y1, x2, y2 in each]) for each in places])
    return np.log(np.median(list(zip(*rows, strict=False)) or [(0,)], axis=1) + 1e-3)


def _contrast(tile: np.ndarray) -> float:
    """Over a few pixels, once the grey `tile` is shrunk. It rises as more of a scene is squeezed into one tile."""
    pixels = resize(tile, *scaled_size(tile.shape[0], tile.shape[1], _MEASURED_SIDE, _MEASURED_SIDE)).astype(np.float32)
    return float(np.abs(cv2.GaussianBlur(pixels, (0, 0), 1) - cv2.GaussianBlur(pixels, (0, 0), 2)).mean())
