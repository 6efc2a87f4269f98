"""The pretrained weights that a way to train needs, on this machine or on one with other devices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cst_d2.config.files import override_config, read_config_file
from cst_d2.planning.models import FULL_SIZE, HEADS, model_config
from cst_d2.planning.plan import PRESETS
from cst_d2.planning.request import DEFAULT_MODEL
from cst_d2.rounds.settings import load_settings
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError

_DEFAULT_PRESETS = ("small", "medium")  # on a CPU and on a GPU


@dataclass
class Needs:
    weights: set[str] = field(default_factory=set)  # values of MODEL.WEIGHTS
    mask_models: set[str] = field(default_factory=set)


def needs_of_train(model: str | None, preset: str | None, overrides: Sequence[str]) -> Needs:
    for option, value, choices in (("--model", model, HEADS | FULL_SIZE), ("--preset", preset, PRESETS)):
        if value and value not in choices:
            raise UserError(f"{option} must be one of {', '.join(choices)}, not {value}.")
    needs = Needs()
    for name in [preset] if preset else _DEFAULT_PRESETS:
        override_config(cfg := model_config(model or DEFAULT_MODEL, name), overrides)
        needs.weights.add(cfg.MODEL.WEIGHTS)
    return needs


def needs_of_config(file: Path, overrides: Sequence[str]) -> Needs:
    """`file` is a config of train_net.py or of `cst-d2 rounds`. No data is read."""
    if "MEMBERS" not in (content := read_config_file(file)):  # unchecked, for it may have keys of the user's own
        given = dict(flatten(content)) | dict(zip(overrides[::2], overrides[1::2], strict=True))
        return Needs({str(given.get("MODEL.WEIGHTS") or "")})
    needs = Needs()
    for preset in _DEFAULT_PRESETS:
        settings = load_settings(file, overrides, preset)
        needs.weights |= {settings.member_value(name, "MODEL.WEIGHTS") for name in settings.members}
        if any(settings.member_value(name, "MODEL.MASK_ON") for name in settings.members):
            needs.mask_models.add(settings.mask_model)
    return needs
