"""Loads weights into detectors. Every layer is either loaded or logged as new; any other mismatch is an error."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from torch import Tensor

from cst_d2.datasets.classes import class_positions
from cst_d2.modeling.backbone.frozen_vit import DETAIL
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.sharing import share_frozen
from cst_d2.runs.weight_files import BACKBONE, MASK_HEADS, State, Weights, read_weights
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
# Older Detectron2 checkpoints store these, which follow from the config.
_DERIVED = ("pixel_mean", "pixel_std", "proposal_generator.anchor_generator.")
_OPTIONAL = (MASK_HEADS, "refiner.")  # a detector may start from one that lacks them, or the reverse
_OTHER_HEADS = ("roi_heads.mask_head.", "roi_heads.keypoint_head.")


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")


def _load(detector: Detector, state: State, wanted: list[str], source: str) -> None:
    """Loads the keys `wanted`. `state` must have all of them, and no key that the detector lacks."""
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
    """The entries that make the deformable convolutions in `own` start out equal to the `plain` ones."""
    added = {key: value for key, value in own.items() if ".conv2_offset." in key and key not in plain}
    gated = [key.replace("_offset.", ".") for key in added if key.endswith("weight") and modulated]
    return added | {key: 2 * plain[key] for key in gated if key in plain}  # a new gate is ½


def _require_timm_input(cfg: CfgNode, source: str, timm_config: dict[str, Any]) -> None:
    """Refuses a config whose body, or whose pixel normalisation, is not the one that timm's weights were trained in."""
    model, architecture = cfg.MODEL, timm_config["architecture"]
    body = model.BACKBONE.BODY.split(".")[0]
    if body != "resnet" and body.removesuffix("_ssld") != architecture.removesuffix("_ssld"):
        raise UserError(f"{source} needs MODEL.BACKBONE.BODY {architecture}, not {body}.")
    mean, std = ([round(255 * each, 3) for each in timm_config[name]] for name in ("mean", "std"))
    if cfg.INPUT.FORMAT != "RGB" or not np.allclose([model.PIXEL_MEAN, model.PIXEL_STD], [mean, std], rtol=0.03):
        raise UserError(f"{source} needs INPUT.FORMAT RGB, MODEL.PIXEL_MEAN {mean} and MODEL.PIXEL_STD {std}.")
    if body == "resnet" and model.RESNETS.DEPTH >= 50 and model.RESNETS.STRIDE_IN_1X1:
        raise UserError(f"{source} needs MODEL.RESNETS.STRIDE_IN_1X1 False.")


def _resnet_key(key: str) -> str:
    """The key in Detectron2's ResNet for a key of timm's, which is the same network."""
    key = key.removeprefix(BACKBONE)
    key = re.sub(r"^layer(\d)", lambda found: f"res{int(found[1]) + 1}", re.sub(r"^(conv1|bn1)", r"stem.\1", key))
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    return BACKBONE + key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")


def _from_timm(state: State, own: State, body: str) -> State:
    """timm's weights under the keys in `own`. Those of the classification head are dropped."""
    if body == "resnet":
        return {_resnet_key(key): value for key, value in state.items()}

    def plain(key: str) -> str:  # timm's feature extractors wrap a model, or flatten `stages.0` to `stages_0`
        return re.sub(r"^(model|body)\.", "", key.removeprefix(BACKBONE)).replace("_", ".")

    theirs = {plain(key): value for key, value in state.items()}
    return {key: theirs[plain(key)] for key in own if key.startswith(BACKBONE) and plain(key) in theirs}


def load_teachers(cfg: CfgNode, weights: Weights) -> list[Detector]:
    """The teachers in `weights`, on MODEL.DEVICE and in eval mode. Equal frozen parts are held once."""
    if weights.is_backbone:
        raise UserError(f"{weights.source} holds a backbone alone. Set MODEL.WEIGHTS to a trained detector.")
    teachers = [build_detector(cfg) for _ in weights.networks]
    for teacher, state in zip(teachers, weights.networks, strict=True):
        _load(teacher, state, list(teacher.state_dict()), weights.source)
        teacher.to(cfg.MODEL.DEVICE).requires_grad_(False).eval()
    share_frozen(teachers)
    return teachers


def _by_class(key: str, learned: Tensor, before: list[str], fresh: Tensor, classes: list[str]) -> Tensor | None:
    """`fresh` with the rows that `learned` has for the classes it knows. None if no class or no row can be matched.

    A layer has a row for each class, or four in a box regressor. One more, at the end, is the background's.
    """
    rows, known = 4 if ".bbox_pred." in key else 1, class_positions(classes, before)
    if not known or not fresh.dim() or learned.shape[1:] != fresh.shape[1:]:
        return None
    if len(learned) == len(fresh) == rows:  # all classes share it
        return learned
    if (extra := len(fresh) - rows * len(classes)) not in (0, 1) or len(learned) != rows * len(before) + extra:
        return None
    merged = fresh.clone()
    for new, old in (known | {len(classes): len(before)}).items():
        merged[rows * new : rows * (new + 1)] = learned[rows * old : rows * (old + 1)]
    return merged


def initialize(cfg: CfgNode, students: Sequence[Detector], weights: Weights, classes: list[str]) -> None:
    """Loads a backbone or a detector into the students. Classes keep their rows in the class layers, by name."""
    if weights.timm_config:
        _require_timm_input(cfg, weights.source, weights.timm_config)
    detail_source = cfg.MODEL.BACKBONE.DETAIL_WEIGHTS
    detail = read_weights(detail_source).networks[0] if weights.is_backbone and detail_source else {}
    detail = {key.replace(BACKBONE, f"{DETAIL}model."): value for key, value in detail.items()}
    new: list[str] = []
    for index, student in enumerate(students):
        state, own = weights.best_networks[index % len(weights.networks)], student.state_dict()
        if weights.timm_config:
            state = _from_timm(state, own, cfg.MODEL.BACKBONE.BODY)
        if weights.is_backbone:
            wanted = [key for key in own if key.startswith(BACKBONE)]
            stages = {key.split(".")[2] for key in wanted}  # the model may stop before the last stage
            state = {key: value for key, value in state.items() if key.split(".")[2] in stages}
            state |= _deformed(state, own, cfg.MODEL.RESNETS.DEFORM_MODULATED)
            state |= {key: value for key, value in detail.items() if key in own}
            wanted += [key for key in own if key.startswith(DETAIL) and detail]
        else:
            per_class = [key for key in own if key.startswith(student.class_layers)]
            resized = any(key in state and state[key].shape != own[key].shape for key in per_class)
            new = per_class if resized or weights.classes not in (None, classes) else []
            rows = {
                key: _by_class(key, state[key], weights.classes or [], own[key], classes) for key in new if key in state
            }
            carried = {key: value for key, value in rows.items() if value is not None}
            state, new = state | carried, [key for key in new if key not in carried]
            new += [key for key in own if key.startswith(_OPTIONAL) and key not in state and key not in new]
            state = {key: value for key, value in state.items() if key in own or not key.startswith(_OPTIONAL)}
            wanted = [key for key in own if key not in new]
        _load(student, state, wanted, weights.source)
    share_frozen(students)
    logger.info("Starting from the %s in %s.", "backbone" if weights.is_backbone else "detector", weights.source)
    known = class_positions(classes, weights.classes or [])
    if known and (added := [name for at, name in enumerate(classes) if at not in known]):
        logger.info("These classes are new to it: %s", _some(added))
    if new:
        logger.info("It was trained on other classes or with other heads, so these layers start anew: %s", _some(new))
