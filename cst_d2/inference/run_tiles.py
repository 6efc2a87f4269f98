"""What the labels in a run's folder say about the scale that it was trained at."""

import math
from collections import defaultdict

import numpy as np
from detectron2.config import CfgNode

from cst_d2.runs.folder import RunFolder
from cst_d2.structures.dataset import Annotation, Sample
from cst_d2.tiling.geometry import LEAST_TILES, Tiling
from cst_d2.tiling.sizes import long_side, usual_object_sizes
from cst_d2.utils.files import load_json


def learn_scale_from_labels(cfg: CfgNode, folder: RunFolder) -> None:
    """Completes INPUT.TILES for a stored run of `cst-d2 train` whose config does not record its scale.

    Such a run was validated on whole images, so images as large as those stay whole. Other runs are left as they are.
    """
    tiles = cfg.INPUT.TILES
    if tiles.SIZE >= 0 or tiles.LEARNED or not folder.request.exists():
        return
    labeled = _stored_samples(folder, "labeled")
    if not any(sample.objects for sample in labeled):
        return
    longest_validated = max(map(long_side, _stored_samples(folder, "val")), default=0)
    tiles.LEARNED = max(_median_long_side(labeled), math.ceil(longest_validated / LEAST_TILES))
    tiles.OBJECT_SIZES = usual_object_sizes(labeled, learned=0)


def trained_tile(cfg: CfgNode, folder: RunFolder) -> int:
    """Returns the side of a run's tiles in the images' own pixels, or 0 if its usual labelled image was seen whole."""
    labeled = _stored_samples(folder, "labeled")
    if not labeled:
        return max(cfg.INPUT.TILES.SIZE, 0)
    usual_side = _median_long_side(labeled)
    tile_side = Tiling.from_config(cfg).sides(usual_side)[-1]
    return tile_side if tile_side < usual_side else 0


def _median_long_side(samples: list[Sample]) -> int:
    return round(float(np.median([long_side(sample) for sample in samples])))


def _stored_samples(folder: RunFolder, role: str) -> list[Sample]:
    """Reads only sizes and boxes from a run's data folder. The usual reader needs the images, which may be gone."""
    coco = load_json(folder.image_list(role))
    labels_by_image = defaultdict(list)
    for entry in coco.get("annotations", ()):
        x, y, width, height = entry["bbox"]
        label = Annotation((x, y, x + width, y + height), category=0, crowd=bool(entry["iscrowd"]))
        labels_by_image[entry["image_id"]].append(label)
    return [
        Sample("", image["width"], image["height"], tuple(labels_by_image[image["id"]]))
        for image in coco.get("images", ())
    ]
