"""Caps on proposals and detections that follow the data."""

import math

from detectron2.config import CfgNode


def make_room(cfg: CfgNode, most_objects: int) -> None:
    """Raise the caps of `cfg` where an image with `most_objects` objects would hit them."""
    cfg.TEST.DETECTIONS_PER_IMAGE = max(cfg.TEST.DETECTIONS_PER_IMAGE, 50 * math.ceil(1.5 * most_objects / 50))
    for stage, factor in (("PRE", 10), ("POST", 4)):
        for key in (f"{stage}_NMS_TOPK_TRAIN", f"{stage}_NMS_TOPK_TEST"):
            cfg.MODEL.RPN[key] = max(cfg.MODEL.RPN[key], factor * most_objects)
    cfg.MODEL.DENSE.TOPK_PER_LEVEL = max(cfg.MODEL.DENSE.TOPK_PER_LEVEL, 15 * most_objects)  # up to 13 cells find each
