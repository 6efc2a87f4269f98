"""The pretrained weights that a way to train needs, on this machine or on one with other devices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cst_d2.config.files import read_config_file
from cst_d2.config.models import default_model
from cst_d2.planning.models import apply_overrides, model_config
from cst_d2.rounds.settings import load_settings
from cst_d2.utils.dotted import flatten

_WEIGHT_KEYS = ("MODEL.WEIGHTS", "MODEL.BACKBONE.DETAIL_WEIGHTS")
_CORNERS_KEY = "SEMISUPNET.CORNERS.MODEL"
_DEFAULT_PRESETS = ("small", "medium")  # on a CPU and on a GPU


@dataclass
class Needs:
    """The files that a training downloads."""

    weights: set[str] = field(default_factory=set)  # values of MODEL.WEIGHTS
    mask_models: set[str] = field(default_factory=set)

    def add(self, settings: dict[str, Any]) -> None:
        """Adds the weights and the segmenter that `settings` name, by dotted key."""
        self.weights |= {str(settings[key]) for key in _WEIGHT_KEYS if settings.get(key)}
        if settings.get(_CORNERS_KEY):
            self.mask_models.add(str(settings[_CORNERS_KEY]))


def needs_of_train(model: str | None, preset: str | None, overrides: Sequence[str]) -> Needs:
    """Returns what `cst-d2 train` downloads with these options. Without a preset, that is for a CPU and for a GPU."""
    needs = Needs()
    for preset_name in [preset] if preset else _DEFAULT_PRESETS:
        cfg = model_config(model or default_model(preset), preset_name)
        apply_overrides(cfg, overrides)
        needs.add(dict(flatten(cfg)))
    return needs


def needs_of_config(file: Path, overrides: Sequence[str]) -> Needs:
    """Returns what a config of train_net.py or of `cst-d2 rounds` downloads. No data is read."""
    needs = Needs()
    content = read_config_file(file)
    if "MEMBERS" not in content:
        # The config is not loaded and checked, because it may have keys of the user's own.
        needs.add(dict(flatten(content)) | dict(zip(overrides[::2], overrides[1::2], strict=True)))
        return needs

    for preset in _DEFAULT_PRESETS:
        settings = load_settings(file, overrides, preset)
        for name, member in settings.members.items():
            keys = _WEIGHT_KEYS if member.method == "supervised" else (*_WEIGHT_KEYS, _CORNERS_KEY)
            needs.add({key: settings.member_value(name, key) for key in keys})
            if settings.corners or settings.member_value(name, "MODEL.MASK_ON"):
                needs.mask_models.add(settings.mask_model)
    return needs
