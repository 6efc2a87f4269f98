"""What a config may hold."""

import logging
import re
from functools import partial, reduce
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg

from cst_d2.utils.errors import UserError

_CHOICES = {
    "SEMISUPNET.PAIRS": (1, 2),
    "SEMISUPNET.DCR.MEASURE": ("l1", "js"),
    "SEMISUPNET.DCR.PARTNER": ("other_teacher", "own_student", "other_student"),
    "SEMISUPNET.NORMALIZER": ("pooled", "separate"),
    "MODEL.META_ARCHITECTURE": ("CycleSelfTraining",),
    "MODEL.RPN.BBOX_REG_LOSS_TYPE": ("smooth_l1", "giou"),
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
    # Detectron2 features that this trainer lacks: refused, so that none is ignored in silence.
    "MODEL.KEYPOINT_ON": (False,),
    "MODEL.LOAD_PROPOSALS": (False,),
    "INPUT.CROP.ENABLED": (False,),
    "DATALOADER.SAMPLER_TRAIN": ("TrainingSampler",),
    "TEST.AUG.ENABLED": (False,),
}
_RANGES = {  # the keys for each least and most value
    (0, 2**31): ("SEED",),
    (0, 1): (
        *("SEMISUPNET.BBOX_THRESHOLD", "SEMISUPNET.UNSURE_THRESHOLD", "SEMISUPNET.EMA_KEEP_RATE", "INPUT.BLEND_PROB"),
        *("INPUT.CACHE.TURN_PROB", "TEST.FUSION_IOU", "TEST.CROWDED_SCORE"),
    ),
    (0, None): (
        *("SEMISUPNET.CLASS_QUOTA", "SEMISUPNET.BURN_UP_STEP", "SEMISUPNET.UNSUP_LOSS_WEIGHT", "SOLVER.MAX_ITER"),
        *("SOLVER.EPOCHS", "SOLVER.BASE_LR", "SOLVER.WEIGHT_DECAY", "DATALOADER.NUM_WORKERS", "INPUT.CACHE.MEGABYTES"),
        *("INPUT.CACHE.VIEWS_PER_STEP", "TEST.CACHE_MEGABYTES", "DATALOADER.RANDOM_DATA_SEED"),
        "INPUT.TILES.LEARNED",
    ),
    (1, None): (
        *("SEMISUPNET.TEACHER_UPDATE_ITER", "MODEL.DENSE.NUM_CONVS", "MODEL.DENSE.TOPK_PER_LEVEL"),
        "INPUT.CACHE.UNLABELED_VIEWS",
        *("SOLVER.IMG_PER_BATCH_LABEL", "SOLVER.IMG_PER_BATCH_UNLABEL", "SOLVER.IMG_PER_PASS", "SOLVER.LOG_PERIOD"),
        *("SOLVER.MAX_SKIPPED_STEPS", "INPUT.CACHE.FIRST_VIEWS", "INPUT.MAX_SIZE_TRAIN", "INPUT.MAX_SIZE_TEST"),
        "TEST.DETECTIONS_PER_IMAGE",
    ),
    (0.01, 1): ("SOLVER.MOMENTUM",),
    (0, 100): (*("INPUT.PASTED_OBJECTS", "DATALOADER.SUP_PERCENT"),),
    (0, 0.9): ("DATALOADER.LABELED_SHARE",),
}
# Detectron2's, and without effect here. Only a new run is refused for them: a stored one must go on opening.
_WITHOUT_EFFECT = (
    *("SOLVER.REFERENCE_WORLD_SIZE", "TEST.PRECISE_BN.ENABLED", "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES"),
    *("MODEL.ROI_MASK_HEAD.NORM", "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK"),
)
_FASTER_RCNN_PARTS = {"MODEL.PROPOSAL_GENERATOR.NAME": "SampledRPN", "MODEL.ROI_HEADS.NAME": "WeightedROIHeads"}


def _value(cfg: CfgNode, key: str) -> Any:
    return reduce(getattr, key.split("."), cfg)


def _are_numbers(values: Any, count: int) -> bool:
    listed = isinstance(values, list | tuple) and len(values) == count
    return listed and all(isinstance(each, int | float) and each >= 0 for each in values)


def refuse_idle_settings(cfg: CfgNode) -> None:
    stock = get_cfg()
    for key in _WITHOUT_EFFECT:
        if _value(cfg, key) != _value(stock, key):
            raise UserError(f"{key} has no effect in this trainer. Leave it at {_value(stock, key)!r}.")
    if not cfg.INPUT.CACHE.MEGABYTES and (len(cfg.SEMISUPNET.VOTE_ZOOMS) > 1 or cfg.SEMISUPNET.CORNERS.MODEL):
        logging.getLogger(__name__).warning(
            "Without INPUT.CACHE, pseudo-labels get no votes and no corners, and so they are worse."
        )
    for key, own in _FASTER_RCNN_PARTS.items():
        if cfg.MODEL.DETECTOR in ("CascadeRCNN", "GFL", "TOOD", "LightGFL") and _value(cfg, key) != own:
            raise UserError(f"{key} has no effect on {cfg.MODEL.DETECTOR}, only on FasterRCNN. Leave it at {own}.")


def check_config(cfg: CfgNode) -> None:
    value = partial(_value, cfg)
    for key, choices in _CHOICES.items():
        if value(key) not in choices:
            raise UserError(f"{key} must be {' or '.join(map(repr, choices))}, not {value(key)!r}.")
    for (least, most), key in ((limits, key) for limits, keys in _RANGES.items() for key in keys):
        if not (value(key) >= least and (most is None or value(key) <= most)):
            limits = f"at least {least}" if most is None else f"between {least} and {most}"
            raise UserError(f"{key} must be {limits}, not {value(key)}.")
    if not (cfg.SOLVER.MAX_ITER or cfg.SOLVER.EPOCHS):
        raise UserError("SOLVER.MAX_ITER must be at least 1, unless SOLVER.EPOCHS gives the length.")
    pyramid = cfg.MODEL.BACKBONE
    plain = (pyramid.BODY, pyramid.NECK, pyramid.TRAIN_NORM_AFFINE) == ("resnet", "fpn", False)
    if not (plain or pyramid.NAME in ("build_pyramid", "build_frozen_vit")):
        raise UserError("MODEL.BACKBONE.BODY, NECK and TRAIN_NORM_AFFINE need MODEL.BACKBONE.NAME build_pyramid.")
    if cfg.MODEL.DENSE.REFINE and (cfg.MODEL.DETECTOR, pyramid.NAME) != ("LightGFL", "build_frozen_vit"):
        raise UserError("MODEL.DENSE.REFINE needs MODEL.DETECTOR LightGFL and MODEL.BACKBONE.NAME build_frozen_vit.")
    levels = list(cfg.MODEL.FPN.IN_FEATURES)
    if pyramid.NECK == "fpn" and levels and levels[-1] in ("res2", "res3", "res4"):
        raise UserError(f"MODEL.FPN.IN_FEATURES must end in res5, from which Detectron2 pools P6, but is {levels}.")
    if cfg.INPUT.CACHE.MEGABYTES:
        if (side := cfg.INPUT.CACHE.VIEW_SIZE) < 64 or side % 32:
            raise UserError(f"INPUT.CACHE.VIEW_SIZE must be a multiple of 32, and at least 64, not {side}.")
        for key in ("MODEL.MASK_ON", "INPUT.BLEND_PROB", "INPUT.PASTED_OBJECTS"):
            if value(key):
                raise UserError(f"{key} does not work on cached views. Turn it off, or set INPUT.CACHE.MEGABYTES 0.")
    semi = cfg.SEMISUPNET
    if semi.CORNERS.SIZE < 64 or semi.CORNERS.SIZE % 32:
        raise UserError(f"SEMISUPNET.CORNERS.SIZE must be a multiple of 32, and at least 64, not {semi.CORNERS.SIZE}.")
    if semi.PAIRS == 1 and semi.DCR.ENABLED and semi.DCR.PARTNER != "own_student":
        raise UserError("DCR compares two pairs. With SEMISUPNET.PAIRS 1, set SEMISUPNET.DCR.ENABLED False.")
    if cfg.SOLVER.IMS_PER_BATCH != get_cfg().SOLVER.IMS_PER_BATCH:
        raise UserError("SOLVER.IMS_PER_BATCH has no effect. Set SOLVER.IMG_PER_BATCH_LABEL and _UNLABEL instead.")
    for key in ("INPUT.MIN_SIZE_TRAIN", "INPUT.ZOOM", "SEMISUPNET.VOTE_ZOOMS"):
        if not (value(key) and all(isinstance(number, int | float) and number > 0 for number in value(key))):
            raise UserError(f"{key} must list numbers above 0, not {value(key)}.")
    if len(cfg.INPUT.ZOOM) != 2 or cfg.INPUT.ZOOM[0] > cfg.INPUT.ZOOM[1]:
        raise UserError(f"INPUT.ZOOM must be the least and the most zoom, not {cfg.INPUT.ZOOM}.")
    if (tile := cfg.INPUT.TILES.SIZE) not in (-1, 0) and tile < 32:
        raise UserError(f"A tile's size (--tile, INPUT.TILES.SIZE) must be at least 32, or 0 for none, not {tile}.")
    strong, cascade, sizes = cfg.INPUT.STRONG, cfg.MODEL.ROI_BOX_CASCADE_HEAD, cfg.INPUT.TILES.OBJECT_SIZES
    blurs = _are_numbers(strong.BLUR_SIGMA, 2) and min(strong.BLUR_SIGMA) > 0
    erases = all(_are_numbers(row, 5) and min(row[3:]) > 0 for row in strong.ERASINGS)
    for key, holds, wanted in (
        ("INPUT.STRONG.JITTER", _are_numbers(strong.JITTER, 4), "four numbers"),
        ("INPUT.STRONG.BLUR_SIGMA", blurs or not strong.BLUR_PROB, "two numbers above 0"),
        ("INPUT.STRONG.ERASINGS", erases, "rows of a probability, two areas and two aspect ratios"),
        ("INPUT.AFFINE.SCALE", _are_numbers(cfg.INPUT.AFFINE.SCALE, 2), "two numbers"),
        (
            "MODEL.ROI_BOX_CASCADE_HEAD.IOUS",
            len(cascade.IOUS) == len(cascade.BBOX_REG_WEIGHTS),
            "one IoU for each of the BBOX_REG_WEIGHTS",
        ),
        ("INPUT.TILES.OBJECT_SIZES", _are_numbers(sizes, 2) and min(sizes) > 0, "two numbers above 0"),
        ("MODEL.DENSE.IN_FEATURES", cfg.MODEL.DENSE.IN_FEATURES, "at least one level"),
    ):
        if not holds:
            raise UserError(f"{key} must list {wanted}, not {value(key)}.")
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", cfg.MODEL.DEVICE):
        raise UserError(f"MODEL.DEVICE must be cpu or cuda, or mps on an Apple GPU, not {cfg.MODEL.DEVICE}.")
    if cfg.MODEL.DEVICE.startswith("cuda") and not torch.cuda.is_available():
        raise UserError("MODEL.DEVICE asks for CUDA, but PyTorch finds no GPU.")
    if cfg.MODEL.DEVICE == "mps" and not torch.backends.mps.is_available():
        raise UserError("MODEL.DEVICE asks for mps, but PyTorch finds no Apple GPU.")
