"""The pretrained weights that a way to train needs, on this machine or on one with other devices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cst_d2.config.files import read_config_file
from cst_d2.config.models import default_model
from cst_d2.planning.models import apply_overrides, model_config
from cst_d2.rounds.settings import load_settings
from cst_d2.utils.dotted import flatten

_WEIGHTS = ("MODEL.WEIGHTS", "MODEL.BACKBONE.DETAIL_WEIGHTS")
_CORNERS = "SEMISUPNET.CORNERS.MODEL"
_DEFAULT_PRESETS = ("small", "medium")  # on a CPU and on a GPU


@dataclass
class Needs:
    weights: set[str] = field(default_factory=set)  # values of MODEL.WEIGHTS
    mask_models: set[str] = field(default_factory=set)


def needs_of_train(model: str | None, preset: str | None, overrides: Sequence[str]) -> Needs:
    needs = Needs()
    for name in [preset] if preset else _DEFAULT_PRESETS:
        apply_overrides(cfg := model_config(model or default_model(preset), name), overrides)
        needs.weights |= {cfg.MODEL.WEIGHTS, cfg.MODEL.BACKBONE.DETAIL_WEIGHTS} - {""}
        needs.mask_models |= {cfg.SEMISUPNET.CORNERS.MODEL} - {""}
    return needs


def needs_of_config(file: Path, overrides: Sequence[str]) -> Needs:
    """`file` is a config of train_net.py or of `cst-d2 rounds`. No data is read."""
    if "MEMBERS" not in (content := read_config_file(file)):  # unchecked, for it may have keys of the user's own
        given = dict(flatten(content)) | dict(zip(overrides[::2], overrides[1::2], strict=True))
        return Needs({str(given.get(key) or "") for key in _WEIGHTS} - {""}, {str(given.get(_CORNERS) or "")} - {""})
    needs = Needs()
    for preset in _DEFAULT_PRESETS:
        settings = load_settings(file, overrides, preset)
        needs.weights |= {settings.member_value(name, key) for name in settings.members for key in _WEIGHTS} - {""}
        cycling = [name for name, member in settings.members.items() if member.method != "supervised"]
        needs.mask_models |= {settings.member_value(name, _CORNERS) for name in cycling} - {""}
        if settings.corners or any(settings.member_value(name, "MODEL.MASK_ON") for name in settings.members):
            needs.mask_models.add(settings.mask_model)
    return needs
