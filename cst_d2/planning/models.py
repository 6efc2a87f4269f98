"""Builds the config of a model and a preset, and applies planned settings and a user's own to it."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode

from cst_d2.config.files import load_config, override_config
from cst_d2.config.models import DEFAULT_MODEL, MODELS, preset_file
from cst_d2.runs.pretrained import TIMM, pixel_normalization, timm_pretrained_config
from cst_d2.utils.dotted import as_pairs
from cst_d2.utils.errors import UserError
from cst_d2.utils.resources import CONFIGS

NOT_FROZEN_VIT = ("MODEL.RESNETS.", "MODEL.RPN.", "MODEL.ANCHOR_", "MODEL.ROI_BOX_", "MODEL.BACKBONE.FREEZE_AT")
"""The prefixes of the keys that have no effect on the default detector."""


def model_config(name: str, preset: str) -> CfgNode:
    """Returns the config of the model `name` at one of its presets, before anything is planned from the data."""
    cfg = load_config(CONFIGS / "custom" / f"{preset_file(name, preset)}.yaml", as_pairs(MODELS[name].settings))
    if MODELS[name].full_size:
        egg_config = load_config(CONFIGS / "eggs" / f"{name}.yaml")
        cfg.MODEL = egg_config.MODEL
        cfg.INPUT.FORMAT = egg_config.INPUT.FORMAT
        cfg.SOLVER.BACKBONE_LR_FACTOR = load_config(CONFIGS / "custom" / "base.yaml").SOLVER.BACKBONE_LR_FACTOR
    return cfg


def propose(cfg: CfgNode, settings: dict[str, Any], overrides: Sequence[Any]) -> None:
    """Sets planned values in a config, except for the keys that the user's KEY VALUE pairs in `overrides` set."""
    override_config(cfg, [*as_pairs(settings), *overrides])


def apply_overrides(cfg: CfgNode, overrides: Sequence[Any]) -> None:
    """Applies a user's KEY VALUE pairs to a model's config. Another frozen encoder brings its weights with it."""
    override_config(cfg, overrides)
    if cfg.MODEL.BACKBONE.NAME != "build_frozen_vit":
        return
    stated_keys = overrides[::2]
    for key in stated_keys:
        if key.startswith(NOT_FROZEN_VIT):
            raise UserError(f"{key} has no effect on {DEFAULT_MODEL}. Choose another --model, such as faster_rcnn.")
    if "MODEL.BACKBONE.BODY" in stated_keys:
        propose(cfg, _encoder_settings(cfg.MODEL.BACKBONE.BODY), overrides)


def _encoder_settings(name: str) -> dict[str, Any]:
    """Returns the pretrained weights of timm's model `name`, and the pixel normalisation that they were trained in."""
    try:
        pretrained = timm_pretrained_config(name)
    except UserError as error:
        raise UserError(f"MODEL.BACKBONE.BODY must name one of timm's ViTs, but {error}") from error
    mean, std = pixel_normalization(pretrained.mean, pretrained.std)
    return {"MODEL.WEIGHTS": TIMM + name, "MODEL.PIXEL_MEAN": mean, "MODEL.PIXEL_STD": std}
