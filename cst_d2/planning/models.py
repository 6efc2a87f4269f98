"""From a name in the model table to its config."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode

from cst_d2.config.files import load_config, override_config
from cst_d2.config.models import DEFAULT_MODEL, MODELS, preset_file
from cst_d2.utils.dotted import as_pairs
from cst_d2.utils.errors import UserError
from cst_d2.utils.resources import CONFIGS

NOT_FROZEN_VIT = ("MODEL.RESNETS.", "MODEL.RPN.", "MODEL.ANCHOR_", "MODEL.ROI_BOX_", "MODEL.BACKBONE.FREEZE_AT")


def model_config(name: str, preset: str) -> CfgNode:
    """The preset's recipe with this model's network."""
    cfg = load_config(CONFIGS / "custom" / f"{preset_file(name, preset)}.yaml", as_pairs(MODELS[name].settings))
    if MODELS[name].full_size:
        egg = load_config(CONFIGS / "eggs" / f"{name}.yaml")
        cfg.MODEL, cfg.INPUT.FORMAT = egg.MODEL, egg.INPUT.FORMAT
        cfg.SOLVER.BACKBONE_LR_FACTOR = load_config(CONFIGS / "custom" / "base.yaml").SOLVER.BACKBONE_LR_FACTOR
    return cfg


def apply_overrides(cfg: CfgNode, overrides: Sequence[Any]) -> None:
    """Apply a user's settings to a model's config. Another frozen encoder brings its weights with it."""
    override_config(cfg, overrides)
    if cfg.MODEL.BACKBONE.NAME != "build_frozen_vit":
        return
    if idle := [key for key in overrides[::2] if key.startswith(NOT_FROZEN_VIT)]:
        raise UserError(f"{idle[0]} has no effect on {DEFAULT_MODEL}. Choose another --model, such as faster_rcnn.")
    if "MODEL.BACKBONE.BODY" in overrides[::2]:
        override_config(cfg, [*as_pairs(_encoder_settings(cfg.MODEL.BACKBONE.BODY)), *overrides])


def _encoder_settings(name: str) -> dict[str, Any]:
    """The pretrained weights of timm's model `name`, and the pixel normalisation that they were trained in."""
    import timm  # which takes seconds

    try:
        pretrained: Any = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        raise UserError(f"MODEL.BACKBONE.BODY must name one of timm's ViTs, not {name}: {error}") from error
    mean, std = ([round(255 * each, 3) for each in values] for values in (pretrained.mean, pretrained.std))
    return {"MODEL.WEIGHTS": f"timm://{name}", "MODEL.PIXEL_MEAN": mean, "MODEL.PIXEL_STD": std}
