"""Checks a config's values, so that a wrong one is refused by name before any data is read."""

import logging
import math
import re
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg

from cst_d2.config.recipe import uses_cached_views
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)

_CHOICES = {
    "SEMISUPNET.PAIRS": (1, 2),
    "SEMISUPNET.DCR.MEASURE": ("l1", "js"),
    "SEMISUPNET.DCR.PARTNER": ("other_teacher", "own_student", "other_student"),
    "SEMISUPNET.NORMALIZER": ("pooled", "separate"),
    "MODEL.META_ARCHITECTURE": ("CycleSelfTraining",),
    "MODEL.RPN.BBOX_REG_LOSS_TYPE": ("smooth_l1", "giou"),
    "MODEL.RPN.MATCHING": ("detectron2", "mmdetection"),
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": ("smooth_l1", "giou"),
    "INPUT.FORMAT": ("BGR", "RGB"),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": ("choice", "range"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "both", "none"),
    "MODEL.BACKBONE.NECK": ("fpn", "fpn_p7", "hrfpn"),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ("full_model",),
    "SOLVER.OPTIMIZER": ("sgd", "adamw", "muon"),
    "SOLVER.LR_SCHEDULER_NAME": ("WarmupMultiStepLR", "WarmupCosineLR"),
    "SOLVER.WARMUP_METHOD": ("linear", "constant"),
    "TEST.RESULT": ("last", "best"),
    # Live batch statistics would differ between processes and micro-batches.
    "MODEL.RESNETS.NORM": ("FrozenBN", "GN"),
    "MODEL.FPN.NORM": ("", "GN"),
    "MODEL.ROI_BOX_HEAD.NORM": ("", "GN"),
    # Detectron2's features that this trainer lacks are refused, so that none is ignored in silence.
    "MODEL.KEYPOINT_ON": (False,),
    "MODEL.LOAD_PROPOSALS": (False,),
    "INPUT.CROP.ENABLED": (False,),
    "DATALOADER.SAMPLER_TRAIN": ("TrainingSampler",),
    "TEST.AUG.ENABLED": (False,),
}
# The keys that share each least and most value.
_RANGES = {
    (0, 2**31): ["SEED"],
    (0, 0.9): ["DATALOADER.LABELED_SHARE"],
    (0.01, 1): ["SOLVER.MOMENTUM"],
    (0, 100): ["DATALOADER.SUP_PERCENT", "INPUT.PASTED_OBJECTS"],
    (0, 1): [
        "INPUT.BLEND_PROB",
        "INPUT.CACHE.TURN_PROB",
        "SEMISUPNET.BBOX_THRESHOLD",
        "SEMISUPNET.EMA_KEEP_RATE",
        "SEMISUPNET.UNSURE_THRESHOLD",
        "TEST.CROWDED_SCORE",
        "TEST.FUSION_IOU",
    ],
    (0, math.inf): [
        "DATALOADER.NUM_WORKERS",
        "DATALOADER.RANDOM_DATA_SEED",
        "INPUT.CACHE.MEGABYTES",
        "INPUT.CACHE.VIEWS_PER_STEP",
        "INPUT.TILES.LEARNED",
        "SEMISUPNET.BURN_UP_STEP",
        "SEMISUPNET.CLASS_QUOTA",
        "SEMISUPNET.UNSUP_LOSS_WEIGHT",
        "SOLVER.BASE_LR",
        "SOLVER.EPOCHS",
        "SOLVER.MAX_ITER",
        "SOLVER.WEIGHT_DECAY",
        "TEST.CACHE_MEGABYTES",
    ],
    (1, math.inf): [
        "INPUT.CACHE.FIRST_VIEWS",
        "INPUT.CACHE.UNLABELED_VIEWS",
        "INPUT.MAX_SIZE_TEST",
        "INPUT.MAX_SIZE_TRAIN",
        "MODEL.DENSE.NUM_CONVS",
        "MODEL.DENSE.TOPK_PER_LEVEL",
        "SEMISUPNET.TEACHER_UPDATE_ITER",
        "SOLVER.IMG_PER_BATCH_LABEL",
        "SOLVER.IMG_PER_BATCH_UNLABEL",
        "SOLVER.IMG_PER_PASS",
        "SOLVER.LOG_PERIOD",
        "SOLVER.MAX_SKIPPED_STEPS",
        "TEST.DETECTIONS_PER_IMAGE",
    ],
}
_STOCK_KEYS_WITHOUT_EFFECT = (
    "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES",
    "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK",
    "MODEL.ROI_MASK_HEAD.NORM",
    "SOLVER.REFERENCE_WORLD_SIZE",
    "TEST.PRECISE_BN.ENABLED",
)
_FASTER_RCNN_PARTS = {"MODEL.PROPOSAL_GENERATOR.NAME": "SampledRPN", "MODEL.ROI_HEADS.NAME": "WeightedROIHeads"}


def config_value(cfg: CfgNode, key: str) -> Any:
    """Returns the value of a dotted key, such as SOLVER.MAX_ITER. An unknown key raises AttributeError."""
    value = cfg
    for name in key.split("."):
        value = getattr(value, name)
    return value


def check_config(cfg: CfgNode) -> None:
    """Raises a `UserError` that names the first setting which is out of range or contradicts another."""
    _check_choices_and_ranges(cfg)
    _check_lists(cfg)
    _check_network(cfg)
    _check_training(cfg)
    _check_device(cfg.MODEL.DEVICE)


def refuse_idle_settings(cfg: CfgNode) -> None:
    """Raises a `UserError` if a setting was changed that would have no effect.

    Only a new run is checked for these, because a stored one must go on opening.
    """
    stock = get_cfg()
    for key in _STOCK_KEYS_WITHOUT_EFFECT:
        stock_value = config_value(stock, key)
        if config_value(cfg, key) != stock_value:
            raise UserError(f"{key} has no effect in this trainer. Leave it at {stock_value!r}.")
    detector = cfg.MODEL.DETECTOR
    for key, part_name in _FASTER_RCNN_PARTS.items():
        if detector in ("CascadeRCNN", "GFL", "TOOD", "LightGFL") and config_value(cfg, key) != part_name:
            raise UserError(f"{key} has no effect on {detector}, only on FasterRCNN. Leave it at {part_name}.")
    asks_for_votes = len(cfg.SEMISUPNET.VOTE_ZOOMS) > 1 or cfg.SEMISUPNET.CORNERS.MODEL
    if asks_for_votes and not uses_cached_views(cfg):
        logger.warning("Without INPUT.CACHE, pseudo-labels get no votes and no corners, and so they are worse.")


def _check_choices_and_ranges(cfg: CfgNode) -> None:
    for key, choices in _CHOICES.items():
        value = config_value(cfg, key)
        if value not in choices:
            raise UserError(f"{key} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    for (least, most), keys in _RANGES.items():
        for key in keys:
            value = config_value(cfg, key)
            if not least <= value <= most:
                limits = f"at least {least}" if most == math.inf else f"between {least} and {most}"
                raise UserError(f"{key} must be {limits}, not {value}.")

    tile_size = cfg.INPUT.TILES.SIZE
    if tile_size not in (-1, 0) and tile_size < 32:
        raise UserError(
            f"A tile's size (--tile, INPUT.TILES.SIZE) must be at least 32, or 0 for none, not {tile_size}."
        )
    _require_square_side(cfg, "SEMISUPNET.CORNERS.SIZE")


def _require_square_side(cfg: CfgNode, key: str) -> None:
    side = config_value(cfg, key)
    if side < 64 or side % 32:
        raise UserError(f"{key} must be a multiple of 32, and at least 64, not {side}.")


def _are_numbers(values: Any, count: int) -> bool:
    """Says whether `values` is a list of `count` numbers, none of them negative."""
    if not isinstance(values, list | tuple) or len(values) != count:
        return False
    return all(isinstance(value, int | float) and value >= 0 for value in values)


def _are_positive(values: Any, count: int) -> bool:
    """Says whether `values` is a list of `count` numbers above 0, and is not empty."""
    return count > 0 and _are_numbers(values, count) and min(values) > 0


def _check_lists(cfg: CfgNode) -> None:
    def require(key: str, holds: bool, description: str) -> None:
        if not holds:
            raise UserError(f"{key} must list {description}, not {config_value(cfg, key)}.")

    for key in ("INPUT.MIN_SIZE_TRAIN", "INPUT.ZOOM", "SEMISUPNET.VOTE_ZOOMS"):
        values = config_value(cfg, key)
        require(key, _are_positive(values, len(values)), "numbers above 0")
    zoom = cfg.INPUT.ZOOM
    require("INPUT.ZOOM", len(zoom) == 2 and zoom[0] <= zoom[1], "the least and the most zoom")
    require("INPUT.AFFINE.SCALE", _are_numbers(cfg.INPUT.AFFINE.SCALE, 2), "two numbers")
    require("INPUT.TILES.OBJECT_SIZES", _are_positive(cfg.INPUT.TILES.OBJECT_SIZES, 2), "two numbers above 0")

    strong = cfg.INPUT.STRONG
    require("INPUT.STRONG.JITTER", _are_numbers(strong.JITTER, 4), "four numbers")
    if strong.BLUR_PROB:
        require("INPUT.STRONG.BLUR_SIGMA", _are_positive(strong.BLUR_SIGMA, 2), "two numbers above 0")
    for row in strong.ERASINGS:
        is_sound = _are_numbers(row, 5) and min(row[3:]) > 0
        require("INPUT.STRONG.ERASINGS", is_sound, "rows of a probability, two areas and two aspect ratios")

    cascade = cfg.MODEL.ROI_BOX_CASCADE_HEAD
    has_all_stages = len(cascade.IOUS) == len(cascade.BBOX_REG_WEIGHTS)
    require("MODEL.ROI_BOX_CASCADE_HEAD.IOUS", has_all_stages, "one IoU for each of the BBOX_REG_WEIGHTS")
    require("MODEL.DENSE.IN_FEATURES", len(cfg.MODEL.DENSE.IN_FEATURES) > 0, "at least one level")


def _check_network(cfg: CfgNode) -> None:
    backbone = cfg.MODEL.BACKBONE
    is_stock_backbone = (backbone.BODY, backbone.NECK, backbone.TRAIN_NORM_AFFINE) == ("resnet", "fpn", False)
    if not is_stock_backbone and backbone.NAME not in ("build_pyramid", "build_frozen_vit"):
        raise UserError("MODEL.BACKBONE.BODY, NECK and TRAIN_NORM_AFFINE need MODEL.BACKBONE.NAME build_pyramid.")
    if cfg.MODEL.DENSE.REFINE and (cfg.MODEL.DETECTOR, backbone.NAME) != ("LightGFL", "build_frozen_vit"):
        raise UserError("MODEL.DENSE.REFINE needs MODEL.DETECTOR LightGFL and MODEL.BACKBONE.NAME build_frozen_vit.")
    levels = list(cfg.MODEL.FPN.IN_FEATURES)
    if backbone.NECK == "fpn" and levels and levels[-1] in ("res2", "res3", "res4"):
        raise UserError(f"MODEL.FPN.IN_FEATURES must end in res5, from which Detectron2 pools P6, but is {levels}.")


def _check_training(cfg: CfgNode) -> None:
    if not (cfg.SOLVER.MAX_ITER or cfg.SOLVER.EPOCHS):
        raise UserError("SOLVER.MAX_ITER must be at least 1, unless SOLVER.EPOCHS gives the length.")
    if cfg.SOLVER.IMS_PER_BATCH != get_cfg().SOLVER.IMS_PER_BATCH:
        raise UserError("SOLVER.IMS_PER_BATCH has no effect. Set SOLVER.IMG_PER_BATCH_LABEL and _UNLABEL instead.")
    semi = cfg.SEMISUPNET
    if semi.PAIRS == 1 and semi.DCR.ENABLED and semi.DCR.PARTNER != "own_student":
        raise UserError("DCR compares two pairs. With SEMISUPNET.PAIRS 1, set SEMISUPNET.DCR.ENABLED False.")
    if uses_cached_views(cfg):
        _require_square_side(cfg, "INPUT.CACHE.VIEW_SIZE")
        for key in ("MODEL.MASK_ON", "INPUT.BLEND_PROB", "INPUT.PASTED_OBJECTS"):
            if config_value(cfg, key):
                raise UserError(f"{key} does not work on cached views. Turn it off, or set INPUT.CACHE.MEGABYTES 0.")


def _check_device(device: str) -> None:
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", device):
        raise UserError(f"MODEL.DEVICE must be cpu or cuda, or mps on an Apple GPU, not {device}.")
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise UserError("MODEL.DEVICE asks for CUDA, but PyTorch finds no GPU.")
    if device == "mps" and not torch.backends.mps.is_available():
        raise UserError("MODEL.DEVICE asks for mps, but PyTorch finds no Apple GPU.")
