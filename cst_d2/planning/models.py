"""The detectors that `--model` names."""

from typing import Any

from detectron2.config import CfgNode

from cst_d2.config.files import load_config
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.cost import gflops, trainable_parameters
from cst_d2.utils.dotted import as_pairs
from cst_d2.utils.resources import CONFIGS

DENSE = ("GFL", "TOOD")
# A dense detector's score is also its box's expected IoU, so it is lower than a softmax's.
_LOWER_THRESHOLD = {"SEMISUPNET.BBOX_THRESHOLD": 0.3}
_CASCADE = {"MODEL.DETECTOR": "CascadeRCNN"}
HEADS: dict[str, dict[str, Any]] = {  # on the backbone of the preset
    "faster_rcnn": {},
    "gfl": {"MODEL.DETECTOR": "GFL"} | _LOWER_THRESHOLD,
    "tood": {"MODEL.DETECTOR": "TOOD"} | _LOWER_THRESHOLD,
    "cascade": _CASCADE,
    "cascade_mask": _CASCADE | {"MODEL.MASK_ON": True},
    "htc": _CASCADE | {"MODEL.MASK_ON": True, "MODEL.ROI_BOX_CASCADE_HEAD.HYBRID": True},
}
FULL_SIZE = {  # the networks of configs/eggs, each with its kind of head
    "gfl_r101": "gfl",
    "tood_r101": "tood",
    "cascade_hrnet": "cascade",
    "cascade_mask_hrnet": "cascade_mask",
    "htc_hrnet": "htc",
    "htc_x101": "htc",
}
_EGG_CLASSES = 11


def model_config(name: str, preset: str) -> CfgNode:
    """The preset's recipe with this model's network."""
    settings = HEADS[FULL_SIZE.get(name, name)]
    cfg = load_config(CONFIGS / "custom" / f"{preset}.yaml", as_pairs(settings))
    if name in FULL_SIZE:
        egg = load_config(CONFIGS / "eggs" / f"{name}.yaml")
        cfg.MODEL, cfg.INPUT.FORMAT = egg.MODEL, egg.INPUT.FORMAT
        cfg.SOLVER.BACKBONE_LR_FACTOR = load_config(CONFIGS / "custom" / "base.yaml").SOLVER.BACKBONE_LR_FACTOR
    return cfg


def describe_model(name: str) -> dict[str, Any]:
    """Parameters and GFLOPs with the egg data's 11 classes; for a name that leaves the size open, of `small`."""
    cfg = model_config(name, "small")
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = _EGG_CLASSES
    detector = build_detector(cfg, fast=False)
    figures = {"parameters": trainable_parameters(detector), "gflops": round(gflops(detector), 2)}
    return figures | {"masks": detector.has_masks, "size": "full" if name in FULL_SIZE else "small preset"}
