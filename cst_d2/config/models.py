"""The table of what `--model` names. It needs no Detectron2, so that the command line can show it."""

from dataclasses import dataclass, field
from typing import Any

from cst_d2.utils.errors import UserError


@dataclass(frozen=True)
class Model:
    settings: dict[str, Any] = field(default_factory=dict)  # on top of the preset's config
    full_size: bool = False  # its network is that of configs/eggs/NAME.yaml, whatever the preset
    presets: tuple[str, ...] = ("small", "medium", "paper")
    prefix: str = ""  # of its presets' files in configs/custom


# A dense detector's score is also its box's expected IoU, so it is lower than a softmax's.
_GFL = {"MODEL.DETECTOR": "GFL", "SEMISUPNET.BBOX_THRESHOLD": 0.3}
_TOOD = _GFL | {"MODEL.DETECTOR": "TOOD"}
_CASCADE = {"MODEL.DETECTOR": "CascadeRCNN"}
_CASCADE_MASK = _CASCADE | {"MODEL.MASK_ON": True}
_HTC = _CASCADE_MASK | {"MODEL.ROI_BOX_CASCADE_HEAD.HYBRID": True}

DEFAULT_MODEL = "frozen_vit"
MODELS = {
    DEFAULT_MODEL: Model(presets=("small", "medium", "large"), prefix="vit_"),
    "faster_rcnn": Model(),
    "gfl": Model(_GFL),
    "tood": Model(_TOOD),
    "cascade": Model(_CASCADE),
    "cascade_mask": Model(_CASCADE_MASK),
    "htc": Model(_HTC),
    "gfl_r101": Model(_GFL, full_size=True),
    "tood_r101": Model(_TOOD, full_size=True),
    "cascade_hrnet": Model(_CASCADE, full_size=True),
    "cascade_mask_hrnet": Model(_CASCADE_MASK, full_size=True),
    "htc_hrnet": Model(_HTC, full_size=True),
    "htc_x101": Model(_HTC, full_size=True),
}
PRESET_NAMES = ("small", "medium", "large", "paper")


def default_model(preset: str | None) -> str:
    """The `paper` preset is the CST paper's network."""
    return "faster_rcnn" if preset == "paper" else DEFAULT_MODEL


def preset_for(model: str, usual: str) -> str:
    """The preset of a model for which the user names none."""
    return "paper" if model in MODELS and MODELS[model].full_size else usual


def preset_file(model: str, preset: str) -> str:
    """Its name in configs/custom, without the suffix."""
    if model not in MODELS:
        raise UserError(f"The model must be one of {', '.join(MODELS)}, not {model!r}.")
    if preset not in MODELS[model].presets:
        raise UserError(f"The preset of {model} must be one of {', '.join(MODELS[model].presets)}, not {preset!r}.")
    return MODELS[model].prefix + preset
