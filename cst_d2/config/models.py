"""The detectors that `--model` names. This needs no Detectron2, so that the command line can show them at once."""

from dataclasses import dataclass, field
from typing import Any

from cst_d2.utils.spelling import require_one_of


@dataclass(frozen=True)
class Model:
    """One detector that `--model` names.

    Counting its size takes seconds, so the counts stand here, and tests/planning/test_models.py checks them.

    Attributes:
        parameters: The trainable ones with 11 classes, as the egg data has; at the preset `small` unless `full_size`.
        gflops: Those of the same network, as `cst_d2.modeling.cost.gflops` counts them.
        settings: Values by dotted key, which apply on top of the preset's config.
        full_size: Whether its network is that of configs/eggs/NAME.yaml, whatever the preset.
        presets: The presets that it has.
        prefix: What comes before a preset's name in the name of its file in configs/custom.
    """

    parameters: int
    gflops: float
    settings: dict[str, Any] = field(default_factory=dict)
    full_size: bool = False
    presets: tuple[str, ...] = ("small", "medium", "paper")
    prefix: str = ""

    def description(self) -> dict[str, Any]:
        """Returns the model's row in `cst-d2 models`."""
        return {
            "parameters": self.parameters,
            "gflops": self.gflops,
            "masks": self.settings.get("MODEL.MASK_ON", False),
            "size": "full" if self.full_size else "small preset",
        }


# A dense detector's score is also its box's expected IoU, so it is lower than a softmax's.
_GFL = {"MODEL.DETECTOR": "GFL", "SEMISUPNET.BBOX_THRESHOLD": 0.3}
_TOOD = _GFL | {"MODEL.DETECTOR": "TOOD"}
_CASCADE = {"MODEL.DETECTOR": "CascadeRCNN"}
_CASCADE_MASK = _CASCADE | {"MODEL.MASK_ON": True}
_HTC = _CASCADE_MASK | {"MODEL.ROI_BOX_CASCADE_HEAD.HYBRID": True}

DEFAULT_MODEL = "frozen_vit"
MODELS = {
    DEFAULT_MODEL: Model(727_162, 113.51, presets=("small", "medium", "large", "accurate"), prefix="vit_"),
    "faster_rcnn": Model(12_140_615, 44.85),
    "gfl": Model(11_413_011, 57.25, _GFL),
    "tood": Model(11_422_820, 54.93, _TOOD),
    "cascade": Model(13_876_287, 46.59, _CASCADE),
    "cascade_mask": Model(14_149_344, 47.95, _CASCADE_MASK),
    "htc": Model(14_157_664, 47.99, _HTC),
    "gfl_r101": Model(52_334_448, 215.84, _GFL, full_size=True),
    "tood_r101": Model(53_235_371, 179.81, _TOOD, full_size=True),
    "cascade_hrnet": Model(74_709_247, 312.45, _CASCADE, full_size=True),
    "cascade_mask_hrnet": Model(82_585_888, 467.25, _CASCADE_MASK, full_size=True),
    "htc_hrnet": Model(82_717_472, 469.82, _HTC, full_size=True),
    "htc_x101": Model(139_829_372, 628.38, _HTC, full_size=True),
}
PRESET_NAMES = ("small", "medium", "large", "accurate", "paper")
METHOD_NAMES = ("cst", "ut", "supervised")


def default_model(preset: str | None) -> str:
    """Returns the model to train if the user names none. For the preset `paper`, that is the CST paper's."""
    return "faster_rcnn" if preset == "paper" else DEFAULT_MODEL


def preset_for(model: str, usual: str) -> str:
    """Returns a model's preset if the user names none: `usual`, or `paper` for a full-size model."""
    return "paper" if model in MODELS and MODELS[model].full_size else usual


def preset_file(model: str, preset: str) -> str:
    """Returns the name of a model's preset in configs/custom, without the suffix."""
    require_one_of("The model", model, MODELS)
    require_one_of(f"The preset of {model}", preset, MODELS[model].presets)
    return MODELS[model].prefix + preset
