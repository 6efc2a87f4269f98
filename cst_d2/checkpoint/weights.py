"""Puts weights into detectors. A layer is loaded, or listed as new, or the load is an error."""

import logging
from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode

from cst_d2.checkpoint.weight_files import BACKBONE, MASK_HEADS, TIMM, State, Weights
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Detector
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
# Older Detectron2 checkpoints store these, which follow from the config.
_DERIVED = ("pixel_mean", "pixel_std", "proposal_generator.anchor_generator.")
_TIMM_MEAN, _TIMM_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
_OTHER_HEADS = ("roi_heads.mask_head.", "roi_heads.keypoint_head.")


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")


def _load(detector: Detector, state: State, wanted: list[str], source: str) -> None:
    """Load the keys `wanted`, all of which the file must have, and with nothing to spare."""
    own = detector.state_dict()
    # Caffe2's files fold the statistics of a batch norm into its scale and shift.
    optional = (".running_mean", ".running_var", ".num_batches_tracked")
    spare = _DERIVED + _OTHER_HEADS + (() if detector.has_masks else (MASK_HEADS,))
    faults = {
        "missing from the file": [key for key in wanted if key not in state and not key.endswith(optional)],
        "not in the model": [key for key in state if key not in own and not key.startswith(spare)],
        "of another shape": [
            f"{key} {tuple(state[key].shape)} instead of {tuple(own[key].shape)}"
            for key in wanted
            if key in state and state[key].shape != own[key].shape
        ],
    }
    if any(faults.values()):
        lines = [f"{fault}: {_some(keys)}" for fault, keys in faults.items() if keys]
        raise UserError("\n  ".join([f"The weights in {source} do not fit this model:", *lines]))
    own.update({key: state[key] for key in wanted if key in state})
    detector.load_state_dict(own)


def _deformed(plain: State, own: State, modulated: bool) -> State:
    """What makes the deformable convolutions in `own` start as the `plain` ones: no offsets, and gates made up for."""
    added = {key: value for key, value in own.items() if ".conv2_offset." in key and key not in plain}
    gated = [key.replace("_offset.", ".") for key in added if key.endswith("weight") and modulated]
    return added | {key: 2 * plain[key] for key in gated if key in plain}  # a new gate is ½


def load_teachers(cfg: CfgNode, weights: Weights) -> list[Detector]:
    """Every teacher of `weights`, whole, and ready to predict."""
    if weights.is_backbone:
        raise UserError(f"{weights.source} holds a backbone alone. Set MODEL.WEIGHTS to a trained detector.")
    teachers = [build_detector(cfg) for _ in weights.networks]
    for teacher, state in zip(teachers, weights.networks, strict=True):
        _load(teacher, state, list(teacher.state_dict()), weights.source)
    return [teacher.to(cfg.MODEL.DEVICE).requires_grad_(False).eval() for teacher in teachers]


def initialize(cfg: CfgNode, students: Sequence[Detector], weights: Weights, classes: list[str]) -> None:
    """Start from a backbone, or from a detector, whose class layers are left new if it was for other classes."""
    resnets = cfg.MODEL.RESNETS
    if weights.source.startswith(TIMM) and (
        cfg.INPUT.FORMAT != "RGB"
        or not np.allclose([cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD], [_TIMM_MEAN, _TIMM_STD], rtol=0.03)
        or (cfg.MODEL.BACKBONE.BODY == "resnet" and resnets.DEPTH >= 50 and resnets.STRIDE_IN_1X1)
    ):
        raise UserError(
            f"{weights.source} needs INPUT.FORMAT RGB, MODEL.RESNETS.STRIDE_IN_1X1 False, "
            f"MODEL.PIXEL_MEAN {_TIMM_MEAN} and MODEL.PIXEL_STD {_TIMM_STD}."
        )
    new: list[str] = []
    for index, student in enumerate(students):
        state, own = weights.networks[index % len(weights.networks)], student.state_dict()
        if weights.is_backbone:
            wanted = [key for key in own if key.startswith(BACKBONE)]
            stages = {key.split(".")[2] for key in wanted}  # the model may stop before the last stage
            state = {key: value for key, value in state.items() if key.split(".")[2] in stages}
            state |= _deformed(state, own, resnets.DEFORM_MODULATED)
        else:
            per_class = [key for key in own if key.startswith(student.class_layers)]
            resized = any(key in state and state[key].shape != own[key].shape for key in per_class)
            new = per_class if resized or weights.classes not in (None, classes) else []
            new += [key for key in own if key.startswith(MASK_HEADS) and key not in state and key not in new]
            state = {key: value for key, value in state.items() if key in own or not key.startswith(MASK_HEADS)}
            wanted = [key for key in own if key not in new]
        _load(student, state, wanted, weights.source)
    logger.info("Starting from the %s in %s.", "backbone" if weights.is_backbone else "detector", weights.source)
    if new:
        logger.info(
            "It was trained on other classes or with other mask heads, so these layers start anew: %s", _some(new)
        )
