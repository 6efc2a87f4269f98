"""The table of what `--model` names. It needs no Detectron2, so that the command line can show it."""

from dataclasses import dataclass, field
from typing import Any

from cst_d2.utils.errors import UserError


@dataclass(frozen=True)
class Model:
    """Counting the sizes takes seconds, so they stand here, and tests/planning/test_models.py counts them anew."""

    parameters: int  # trainable ones, with the egg data's 11 classes; unless it is `full_size`, at the small preset
    gflops: float  # likewise, as `modeling.cost.gflops` counts them
    settings: dict[str, Any] = field(default_factory=dict)  # on top of the preset's config
    full_size: bool = False  # its network is that of configs/eggs/NAME.yaml, whatever the preset
    presets: tuple[str, ...] = ("small", "medium", "paper")
    prefix: str = ""  # of its presets' files in configs/custom

    def description(self) -> dict[str, Any]:
        """Its row in `cst-d2 models`."""
        masks, size = self.settings.get("MODEL.MASK_ON", False), "full" if self.full_size else "small preset"
        return {"parameters": self.parameters, "gflops": self.gflops, "masks": masks, "size": size}


# A dense detector's score is also its box's expected IoU, so it is lower than a softmax's.
_GFL = {"MODEL.DETECTOR": "GFL", "SEMISUPNET.BBOX_THRESHOLD": 0.3}
_TOOD = _GFL | {"MODEL.DETECTOR": "TOOD"}
_CASCADE = {"MODEL.DETECTOR": "CascadeRCNN"}
_CASCADE_MASK = _CASCADE | {"MODEL.MASK_ON": True}
_HTC = _CASCADE_MASK | {"MODEL.ROI_BOX_CASCADE_HEAD.HYBRID": True}

DEFAULT_MODEL = "frozen_vit"
MODELS = {
    DEFAULT_MODEL: Model(727_162, 113.51, presets=("small", "medium", "large"), prefix="vit_"),
    "faster_rcnn": Model(12_140_615, 44.85),
    "gfl": Model(11_413_011, 57.25, _GFL),
    "tood": Model(11_422_820, 54.93, _TOOD),
    "cascade": Model(13_876_287, 46.59, _CASCADE),
    "cascade_mask": Model(14_149_344, 47.95, _CASCADE_MASK),
    "htc": Model(14_157_664, 47.99, _HTC),
    "gfl_r101": Model(52_334_448, 215.84, _GFL, full_size=True),
    "tood_r101": Model(53_235_371, 179.81, _TOOD, full_size=True),
    "cascade_hrnet": Model(74_709_247, 312.56, _CASCADE, full_size=True),
    "cascade_mask_hrnet": Model(82_585_888, 467.37, _CASCADE_MASK, full_size=True),
    "htc_hrnet": Model(82_717_472, 469.94, _HTC, full_size=True),
    "htc_x101": Model(139_829_372, 628.38, _HTC, full_size=True),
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
