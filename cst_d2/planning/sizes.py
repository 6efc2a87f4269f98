"""Plans the image size, the tiles and the anchors from the sizes of the labelled objects."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from cst_d2.planning.models import propose
from cst_d2.planning.presets import Preset
from cst_d2.semisup.cached.orientation import Orientation, Symmetries
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.tiling.sizes import labeled_sides, long_side, usual_object_sizes

_SMALL_QUANTILE = 0.1  # of the objects' sizes; "small objects" are those of this size
_LARGE_QUANTILE = 0.98
_LARGE_OBJECT_SHARE = 0.5  # of a tile's side, which a large object may span
_MOST_VOTE_ZOOM = 1.33  # which is still well within the zooms of training
_LEAST_TILES_ACROSS = 2  # an image is cut up only if it is this many tiles long


def plan_image_size(cfg: CfgNode, samples: Sequence[Sample], preset: Preset, overrides: Sequence[Any]) -> None:
    """Sets an image size at which the small objects can be found, and tiles where the preset's largest is too small.

    Args:
        cfg: The config to change. The user's settings must have been applied to it.
        samples: The labelled images.
        preset: The range of sizes.
        overrides: The user's KEY VALUE pairs. A size among them stands.
    """
    stated_side = _stated_long_side(cfg, samples, overrides)
    file_side = round(float(np.median([long_side(sample) for sample in samples])))
    tile_side = cfg.INPUT.TILES.SIZE
    if tile_side < 0:
        tile_side = _choose_tile_side(samples, file_side, preset, stated_side)
    propose(cfg, {"INPUT.TILES.LEARNED": min(tile_side or file_side, file_side)}, overrides)
    learned_side = cfg.INPUT.TILES.LEARNED or file_side
    propose(cfg, {"INPUT.TILES.OBJECT_SIZES": usual_object_sizes(samples, learned_side)}, overrides)

    needed_side = cfg.INPUT.MAX_SIZE_TEST * preset.object_side / small_object_side(cfg, samples)
    allowed_side = np.clip(min(needed_side, preset.enlargement * learned_side), *preset.long_side)
    propose(cfg, {"INPUT.MAX_SIZE_TEST": stated_side or 32 * round(float(allowed_side) / 32)}, overrides)
    side = cfg.INPUT.MAX_SIZE_TEST
    sizes = {"INPUT.MIN_SIZE_TEST": side, "INPUT.MIN_SIZE_TRAIN": (side,), "INPUT.MAX_SIZE_TRAIN": side}
    propose(cfg, sizes, overrides)


def plan_votes(cfg: CfgNode, samples: Sequence[Sample], preset: Preset, overrides: Sequence[Any]) -> None:
    """Enlarges the first view of a vote if the preset's largest image leaves the small objects too small.

    That finds more of them. Where they are large enough already, an enlarged view only makes the vote worse. If the
    second view may be neither flipped nor turned, it is shrunk, or it would only repeat the first.
    """
    wanted_zoom = preset.object_side / small_object_side(cfg, samples)
    first_zoom = round(float(np.clip(wanted_zoom, 1, _MOST_VOTE_ZOOM)), 2)
    stays_upright = Symmetries.from_config(cfg).for_vote(1) == Orientation()
    second_zoom = round(first_zoom / _MOST_VOTE_ZOOM, 2) if stays_upright else 1.0
    propose(cfg, {"SEMISUPNET.VOTE_ZOOMS": (first_zoom, second_zoom)}, overrides)


def plan_anchors(cfg: CfgNode, samples: Sequence[Sample], overrides: Sequence[Any]) -> None:
    """Sets anchors that fit the small objects on the finest level, double at each level, and span the boxes' shapes."""
    finest_size = round(float(np.clip(small_object_side(cfg, samples), 8, 32)))
    widths, heights = np.concatenate([_box_sides(sample) for sample in samples]).T
    flat, usual, tall = np.quantile(heights / widths, [0.05, 0.5, 0.95]).clip(1 / 8, 8).tolist()
    aspect_ratios = [min(flat, usual / 1.5), usual, max(tall, usual * 1.5)]
    anchors = {
        "MODEL.ANCHOR_GENERATOR.SIZES": [[finest_size * 2**level] for level in range(5)],
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[round(ratio, 2) for ratio in aspect_ratios]],
    }
    propose(cfg, anchors, overrides)


def small_object_side(cfg: CfgNode, samples: Sequence[Sample]) -> float:
    """Returns the tenth percentile of the objects' √area, in the pixels in which the network sees them."""
    tile_sides = labeled_sides(cfg, samples)
    shares = np.concatenate([_box_sides(sample) / side for sample, side in zip(samples, tile_sides, strict=True)])
    return float(np.quantile(np.sqrt(shares.prod(axis=1)), _SMALL_QUANTILE)) * cfg.INPUT.MAX_SIZE_TEST


def mean_aspect(samples: Sequence[Sample]) -> float:
    """Returns the mean of the images' short side over their long side."""
    return float(np.mean([min(sample.width, sample.height) / long_side(sample) for sample in samples]))


def _box_sides(sample: Sample) -> np.ndarray:
    """Returns the (N, 2) width and height of an image's objects, in its file's pixels."""
    boxes, _ = as_arrays(sample.objects)
    return boxes[:, 2:] - boxes[:, :2]


def _stated_long_side(cfg: CfgNode, samples: Sequence[Sample], overrides: Sequence[Any]) -> int:
    """Returns the long side that the user has set, or that follows from a short side they have set, or else 0."""
    long_sides = {"INPUT.MAX_SIZE_TRAIN": cfg.INPUT.MAX_SIZE_TRAIN, "INPUT.MAX_SIZE_TEST": cfg.INPUT.MAX_SIZE_TEST}
    short_sides = {
        "INPUT.MIN_SIZE_TRAIN": max(cfg.INPUT.MIN_SIZE_TRAIN),
        "INPUT.MIN_SIZE_TEST": cfg.INPUT.MIN_SIZE_TEST,
    }
    stated_keys = overrides[::2]
    stated_long = [side for key, side in long_sides.items() if key in stated_keys]
    implied_long = [math.ceil(side / mean_aspect(samples)) for key, side in short_sides.items() if key in stated_keys]
    return max(stated_long or implied_long, default=0)


def _choose_tile_side(samples: Sequence[Sample], file_side: int, preset: Preset, stated_side: int) -> int:
    """Returns the side of a tile in the files' pixels, or 0 if the images are best seen whole.

    Args:
        samples: The labelled images.
        file_side: Their usual long side.
        preset: The range of sizes.
        stated_side: The long side of the network's input, if the user has set it, or else 0.
    """
    largest_input = stated_side or preset.long_side[1]
    box_sides = np.concatenate([_box_sides(sample) for sample in samples])
    small_object = float(np.quantile(np.sqrt(box_sides.prod(axis=1)), _SMALL_QUANTILE))
    large_object = float(np.quantile(box_sides.max(axis=1), _LARGE_QUANTILE))

    zoom = min(preset.object_side / small_object, preset.enlargement)
    narrowest_tile = large_object / _LARGE_OBJECT_SHARE
    widest_tile = max(largest_input / zoom, narrowest_tile)
    if file_side <= largest_input or file_side < _LEAST_TILES_ACROSS * widest_tile:
        return 0
    if stated_side:
        return round(widest_tile)
    return round(max(widest_tile / 2, narrowest_tile))  # a smaller input trains faster
