"""Caps on proposals and detections that follow the data."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from detectron2.config import CfgNode


def detection_cap(most_objects: int, at_least: int = 100) -> int:
    return max(at_least, 50 * math.ceil(1.5 * most_objects / 50))


def make_room(cfg: "CfgNode", most_objects: int) -> None:
    """Raise the caps of `cfg` where an image with `most_objects` objects would hit them."""
    cfg.TEST.DETECTIONS_PER_IMAGE = detection_cap(most_objects, cfg.TEST.DETECTIONS_PER_IMAGE)
    for stage, factor in (("PRE", 10), ("POST", 4)):
        for key in (f"{stage}_NMS_TOPK_TRAIN", f"{stage}_NMS_TOPK_TEST"):
            cfg.MODEL.RPN[key] = max(cfg.MODEL.RPN[key], factor * most_objects)
    cfg.MODEL.DENSE.TOPK_PER_LEVEL = max(cfg.MODEL.DENSE.TOPK_PER_LEVEL, 15 * most_objects)  # up to 13 cells find each
