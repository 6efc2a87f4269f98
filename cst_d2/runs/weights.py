"""Loads weights into detectors. Every layer is either loaded or logged as new; any other mismatch is an error."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from torch import Tensor

from cst_d2.datasets.classes import class_positions
from cst_d2.modeling.backbone.body import detectron2_resnet_key
from cst_d2.modeling.backbone.frozen_vit import DETAIL
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.sharing import share_frozen
from cst_d2.runs import mmdetection
from cst_d2.runs.pretrained import pixel_normalization
from cst_d2.runs.weight_files import BACKBONE, MASK_HEADS, State, Weights, read_weights
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)

# A file may hold these although the detector has no use for them. The first three follow from the config.
_UNUSED_PREFIXES = (
    "pixel_mean",
    "pixel_std",
    "proposal_generator.anchor_generator.",
    "roi_heads.mask_head.",
    "roi_heads.keypoint_head.",
)
# A file may lack these, as Caffe2's do, which fold the statistics of a batch norm into its scale and shift.
_STATISTICS_SUFFIXES = (".running_mean", ".running_var", ".num_batches_tracked")
# A detector with these heads may start from one without them, and the reverse.
_OPTIONAL_HEADS = (MASK_HEADS, "refiner.")


def load_teachers(cfg: CfgNode, weights: Weights) -> list[Detector]:
    """Builds a detector for each network in `weights`, on MODEL.DEVICE and in eval mode.

    The detectors hold equal frozen parts only once.
    """
    if weights.is_backbone:
        raise UserError(f"{weights.source} holds a backbone alone. Set MODEL.WEIGHTS to a trained detector.")
    if weights.has_semantic_branch:
        raise UserError(
            f"{weights.source} holds an HTC with a semantic branch, which the egg paper's lacks. Its boxes would "
            "differ without that, so it can start a run but cannot be scored."
        )
    _require_mmdetection_input(cfg, weights)
    teachers = []
    for state in weights.networks:
        teacher = build_detector(cfg)
        _load(teacher, state, list(teacher.state_dict()), weights.source)
        teachers.append(teacher.to(cfg.MODEL.DEVICE).requires_grad_(False).eval())
    share_frozen(teachers)
    return teachers


def initialize(cfg: CfgNode, students: Sequence[Detector], weights: Weights, classes: list[str]) -> None:
    """Loads a pretrained backbone, or a whole detector, into the students of a new run.

    Args:
        cfg: The config that the students were built from.
        students: The detectors to load into. They take the networks in `weights` in turn.
        weights: What to start from. It may have been trained on other classes.
        classes: The run's class names. A class that `weights` has too keeps what was learned of it.
    """
    networks = weights.best_networks
    states = [networks[index % len(networks)] for index in range(len(students))]
    new_keys: list[str] = []
    if weights.is_backbone:
        if weights.timm_config:
            _require_timm_input(cfg, weights.source, weights.timm_config)
        detail_state = _read_detail_weights(cfg)
        for student, state in zip(students, states, strict=True):
            _load_backbone(cfg, student, state, detail_state, weights)
    else:
        _require_mmdetection_input(cfg, weights)
        for student, state in zip(students, states, strict=True):
            new_keys = _load_detector(student, state, weights, classes)
    share_frozen(students)

    logger.info("Starting from the %s in %s.", "backbone" if weights.is_backbone else "detector", weights.source)
    if weights.has_semantic_branch:
        logger.info("Its semantic branch is left out, as in the egg paper.")
    known_positions = class_positions(classes, weights.classes or [])
    new_classes = [name for position, name in enumerate(classes) if position not in known_positions]
    if known_positions and new_classes:
        logger.info("These classes are new to it: %s", _first_few(new_classes))
    if new_keys:
        logger.info(
            "It was trained on other classes or with other heads, so these layers start anew: %s", _first_few(new_keys)
        )


def _first_few(names: Sequence[str]) -> str:
    """Returns the first four names for a message, and how many more there are."""
    rest = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(names[:4]) + rest


def _load(detector: Detector, state: State, wanted_keys: list[str], source: str) -> None:
    """Loads some keys into a detector. `state` must have all of them, and no key that the detector lacks."""
    own_state = detector.state_dict()
    unused_prefixes = _UNUSED_PREFIXES if detector.has_masks else (*_UNUSED_PREFIXES, MASK_HEADS)
    present_keys = [key for key in wanted_keys if key in state]
    faults = {
        "missing from the file": [
            key for key in wanted_keys if key not in state and not key.endswith(_STATISTICS_SUFFIXES)
        ],
        "not in the model": [key for key in state if key not in own_state and not key.startswith(unused_prefixes)],
        "of another shape": [
            f"{key} {tuple(state[key].shape)} instead of {tuple(own_state[key].shape)}"
            for key in present_keys
            if state[key].shape != own_state[key].shape
        ],
    }
    lines = [f"{fault}: {_first_few(keys)}" for fault, keys in faults.items() if keys]
    if lines:
        raise UserError("\n  ".join([f"The weights in {source} do not fit this model:", *lines]))
    own_state.update({key: state[key] for key in present_keys})
    detector.load_state_dict(own_state)


def _load_detector(student: Detector, state: State, weights: Weights, classes: list[str]) -> list[str]:
    """Loads a trained detector into a student, and returns the keys that keep their random values."""
    own_state = student.state_dict()
    surplus_heads = (*_OPTIONAL_HEADS, mmdetection.SEMANTIC_HEAD)
    state = {key: value for key, value in state.items() if key in own_state or not key.startswith(surplus_heads)}
    class_keys = [key for key in own_state if key.startswith(student.class_layers)]
    is_resized = any(key in state and state[key].shape != own_state[key].shape for key in class_keys)

    new_keys = []
    if is_resized or weights.classes not in (None, classes):
        for key in class_keys:
            layer = None
            if key in state:
                layer = _carry_classes_over(key, state[key], weights.classes or [], own_state[key], classes)
            if layer is None:
                new_keys.append(key)
            else:
                state[key] = layer
    new_keys += [key for key in own_state if key.startswith(_OPTIONAL_HEADS) and key not in (*state, *new_keys)]
    _load(student, state, [key for key in own_state if key not in new_keys], weights.source)
    return new_keys


def _carry_classes_over(
    key: str, learned: Tensor, learned_classes: list[str], fresh: Tensor, classes: list[str]
) -> Tensor | None:
    """Returns a class layer's `fresh` tensor with the `learned` rows of the classes that both have.

    A layer has a row for each class, or four in a box regressor. One more, at the end, is the background's. The result
    is None if no class or no row can be matched.
    """
    rows_per_class = 4 if ".bbox_pred." in key else 1
    learned_positions = class_positions(classes, learned_classes)
    if not learned_positions or fresh.dim() == 0 or learned.shape[1:] != fresh.shape[1:]:
        return None
    if len(learned) == len(fresh) == rows_per_class:  # all classes share it
        return learned
    background_rows = len(fresh) - rows_per_class * len(classes)
    if background_rows not in (0, 1) or len(learned) != rows_per_class * len(learned_classes) + background_rows:
        return None

    def rows_of(position: int) -> slice:
        return slice(rows_per_class * position, rows_per_class * (position + 1))

    merged = fresh.clone()
    background = {len(classes): len(learned_classes)}
    for position, learned_position in (learned_positions | background).items():
        merged[rows_of(position)] = learned[rows_of(learned_position)]
    return merged


def _read_detail_weights(cfg: CfgNode) -> State:
    """Returns the ResNet that runs beside a frozen ViT, under a detector's keys. It is empty for other backbones."""
    source = cfg.MODEL.BACKBONE.DETAIL_WEIGHTS
    state = read_weights(source).networks[0] if source else {}
    return {key.replace(BACKBONE, f"{DETAIL}model."): value for key, value in state.items()}


def _load_backbone(cfg: CfgNode, student: Detector, state: State, detail_state: State, weights: Weights) -> None:
    """Loads a pretrained backbone into a student, whose neck and heads keep their random values."""

    def stage_of(key: str) -> str:
        return key.removeprefix(BACKBONE).split(".")[0]

    own_state = student.state_dict()
    if weights.timm_config:
        state = _from_timm(state, own_state, cfg.MODEL.BACKBONE.BODY)
    wanted_keys = [key for key in own_state if key.startswith(BACKBONE)]
    stages = set(map(stage_of, wanted_keys))  # the model may stop before the last stage
    state = {key: value for key, value in state.items() if stage_of(key) in stages}
    state |= _deformable_entries(state, own_state, cfg.MODEL.RESNETS.DEFORM_MODULATED)
    if detail_state:
        state |= {key: value for key, value in detail_state.items() if key in own_state}
        wanted_keys += [key for key in own_state if key.startswith(DETAIL)]
    _load(student, state, wanted_keys, weights.source)


def _deformable_entries(plain_state: State, own_state: State, modulated: bool) -> State:
    """Returns the entries with which a detector's deformable convolutions start out equal to pretrained plain ones."""
    offsets = {key: value for key, value in own_state.items() if ".conv2_offset." in key and key not in plain_state}
    if not modulated:
        return offsets
    # A new modulation gate is ½, so the weights behind it are doubled.
    gated_keys = [key.replace("_offset.", ".") for key in offsets if key.endswith("weight")]
    return offsets | {key: 2 * plain_state[key] for key in gated_keys if key in plain_state}


def _require_timm_input(cfg: CfgNode, source: str, timm_config: dict[str, Any]) -> None:
    """Refuses a config whose body, or whose pixel normalisation, is not the one that timm's weights were trained in."""
    architecture = timm_config["architecture"]
    body = cfg.MODEL.BACKBONE.BODY.split(".")[0]
    if body != "resnet" and body.removesuffix("_ssld") != architecture.removesuffix("_ssld"):
        raise UserError(f"{source} needs MODEL.BACKBONE.BODY {architecture}, not {body}.")
    mean, std = pixel_normalization(timm_config["mean"], timm_config["std"])
    _require_torchvision_input(cfg, source, mean, std)


def _require_mmdetection_input(cfg: CfgNode, weights: Weights) -> None:
    """Refuses a config in which weights from mmdetection would load, but would see other pixels than they learned."""
    if weights.mmdetection_model:
        _require_torchvision_input(cfg, weights.source, mmdetection.PIXEL_MEAN, mmdetection.PIXEL_STD)


def _require_torchvision_input(cfg: CfgNode, source: str, mean: list[float], std: list[float]) -> None:
    """Refuses a config without RGB pixels of this `mean` and `std`, or whose ResNet strides unlike torchvision's."""
    model = cfg.MODEL
    if cfg.INPUT.FORMAT != "RGB" or not np.allclose([model.PIXEL_MEAN, model.PIXEL_STD], [mean, std], rtol=0.03):
        raise UserError(f"{source} needs INPUT.FORMAT RGB, MODEL.PIXEL_MEAN {mean} and MODEL.PIXEL_STD {std}.")
    if model.BACKBONE.BODY == "resnet" and model.RESNETS.DEPTH >= 50 and model.RESNETS.STRIDE_IN_1X1:
        raise UserError(f"{source} needs MODEL.RESNETS.STRIDE_IN_1X1 False.")


def _from_timm(timm_state: State, own_state: State, body: str) -> State:
    """Returns timm's weights under a detector's own keys."""
    if body == "resnet":
        return {
            BACKBONE + detectron2_resnet_key(key.removeprefix(BACKBONE)): value for key, value in timm_state.items()
        }

    def unwrapped(key: str) -> str:  # timm's feature extractors wrap a model, or flatten `stages.0` to `stages_0`
        return re.sub(r"^(model|body)\.", "", key.removeprefix(BACKBONE)).replace("_", ".")

    values = {unwrapped(key): value for key, value in timm_state.items()}
    return {key: values[unwrapped(key)] for key in own_state if key.startswith(BACKBONE) and unwrapped(key) in values}
