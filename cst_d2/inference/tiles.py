"""Detects in a large image tile by tile, at the scale that the model learned."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from detectron2.config import CfgNode

from cst_d2.config.files import override_config
from cst_d2.data.mapper import to_tensor
from cst_d2.inference.montages import photo_windows
from cst_d2.inference.scales import ScaleSearch
from cst_d2.media.images import resize, scaled_size
from cst_d2.runs.folder import RunFolder
from cst_d2.structures.dataset import Annotation, Sample
from cst_d2.structures.detections import Detections
from cst_d2.tiling.geometry import LEAST_TILES, windows
from cst_d2.tiling.seams import join_tiles, merged, with_large_objects
from cst_d2.tiling.sizes import long_side, sides_for, usual_object_sizes
from cst_d2.utils.files import load_json

logger = logging.getLogger(__name__)
Scaled = tuple[torch.Tensor, tuple[int, int]]  # a (3, h, w) input, and the height and width to scale its boxes to
Found = dict[str, Detections]  # in one image, by network
_Detect = Callable[[list[Scaled]], list[Found]]
_AT_ONCE = 16  # tiles


def detect_large(cfg: CfgNode, image: np.ndarray, whole: Found, detect: _Detect) -> Found:
    """Each network's detections in an (H, W, 3) RGB `image`, given those in the `whole` of it. A small one keeps those.

    Each network has the tile size that its own detections speak for, so it gives the same alone as beside the others.
    """
    (height, width), tiles = image.shape[:2], cfg.INPUT.TILES
    if (sides := sides_for(cfg, max(height, width))) == [max(height, width)]:
        return whole
    if tiles.SIZE < 0 and len(photos := photo_windows(image, tiles.LEARNED // 2)) > 1:
        return _detect_in_photos(cfg, image, photos, detect)
    done: dict[tuple[int, ...], Found] = {}

    def look(network: str, places: np.ndarray, side: int) -> list[Detections]:
        keys = [(side, *place) for place in places.tolist()]
        new = [key for key in keys if key not in done]
        done.update(zip(new, _detect_in_windows(cfg, image, new, detect), strict=True))
        return [_moved(done[key][network], key[1:]) for key in keys]

    def result(network: str) -> Detections:
        search = ScaleSearch(image, whole[network], tiles.OBJECT_SIZES, partial(look, network))
        if (side := search.choose(sides)) == max(height, width):
            return whole[network]
        _mention_tiles()
        joined = join_tiles(look(network, windows(width, height, side), side), width, height, side)
        joined = with_large_objects(joined, whole[network], side)
        return joined if tiles.SIZE > 0 or search.is_better(joined, side) else whole[network]

    return {network: result(network) for network in whole}


@cache
def _mention_tiles() -> None:
    logger.info("Images whose objects would be lost by shrinking are searched in tiles, which takes longer.")


def _detect_in_photos(cfg: CfgNode, image: np.ndarray, photos: np.ndarray, detect: _Detect) -> Found:
    """Each photo of a montage is an image of its own: no object lies across a border."""
    keys = [(max(x2 - x1, y2 - y1), x1, y1, x2, y2) for x1, y1, x2, y2 in photos.tolist()]
    wholes = zip(keys, _detect_in_windows(cfg, image, keys, detect), strict=True)
    found = [detect_large(cfg, image[y1:y2, x1:x2], whole, detect) for (_, x1, y1, x2, y2), whole in wholes]
    return {name: merged([*map(_moved, (each[name] for each in found), photos, strict=False)]) for name in found[0]}


def _detect_in_windows(
    cfg: CfgNode, image: np.ndarray, keys: Sequence[tuple[int, ...]], detect: _Detect
) -> Iterator[Found]:
    """A key is a tile's side and a window's corners. The window is seen at the scale of such a tile."""

    def scaled(side: int, x1: int, y1: int, x2: int, y2: int) -> Scaled:
        scale = scaled_size(side, side, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)[0] / side
        pixels = resize(image[y1:y2, x1:x2], *(max(1, int(scale * each + 0.5)) for each in (y2 - y1, x2 - x1)))
        return to_tensor(np.ascontiguousarray(pixels), cfg.INPUT.FORMAT), (y2 - y1, x2 - x1)

    for start in range(0, len(keys), _AT_ONCE):
        yield from detect([scaled(*key) for key in keys[start : start + _AT_ONCE]])


def _moved(found: Detections, window: Sequence[int]) -> Detections:
    return replace(found, boxes=found.boxes + np.tile(window[:2], 2).astype(found.boxes.dtype))


def set_tiles(cfg: CfgNode, folder: RunFolder, size: int | None) -> None:
    """Put the user's tile `size`, if any, into a run's config.

    A stored run of `cst-d2 train` that planned no tiles has its scale read from its labels. It was validated on whole
    images, so images as large as those stay whole.
    """
    tiles = cfg.INPUT.TILES
    if size is not None:
        override_config(cfg, ["INPUT.TILES.SIZE", size])
    if tiles.SIZE >= 0 or tiles.LEARNED or not folder.request.exists():
        return
    labeled, val = (_stored_samples(folder, role) for role in ("labeled", "val"))
    if any(sample.objects for sample in labeled):
        usual = round(float(np.median([long_side(sample) for sample in labeled])))
        tiles.LEARNED = max([usual, *(math.ceil(long_side(sample) / LEAST_TILES) for sample in val)])
        tiles.OBJECT_SIZES = usual_object_sizes(labeled, 0)


def trained_tile(cfg: CfgNode, folder: RunFolder) -> int:
    """The side of a run's tiles, in the images' own pixels; 0 if its usual labelled image was seen whole."""
    if not (labeled := _stored_samples(folder, "labeled")):
        return max(cfg.INPUT.TILES.SIZE, 0)
    usual = round(float(np.median([long_side(sample) for sample in labeled])))
    return side if (side := sides_for(cfg, usual)[-1]) < usual else 0


def _stored_samples(folder: RunFolder, role: str) -> list[Sample]:
    """The sizes and boxes in a run's data folder, whose images may be long gone."""
    content = load_json(folder.data / f"{role}.json")
    labels = defaultdict(list)
    for entry in content.get("annotations", ()):
        x, y, width, height = entry["bbox"]
        labels[entry["image_id"]].append(Annotation((x, y, x + width, y + height), 0, bool(entry["iscrowd"])))
    return [Sample("", each["width"], each["height"], tuple(labels[each["id"]])) for each in content.get("images", ())]
