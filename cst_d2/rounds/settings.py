"""The config of `cst-d2 rounds`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cst_d2.config.files import load_config, read_config_file
from cst_d2.config.models import MODELS, preset_for
from cst_d2.ensemble.ensemble import Ensemble
from cst_d2.planning.models import apply_overrides, model_config
from cst_d2.planning.plan import METHODS, default_preset
from cst_d2.pseudo_masks.segmenters import DEFAULT_MODEL, ELLIPSE
from cst_d2.utils.dotted import as_pairs, flatten
from cst_d2.utils.errors import UserError

_RESERVED = ("ensemble", "fused", "masks", "predictions")
_ENCODER = ("MODEL.BACKBONE.NAME", "MODEL.BACKBONE.BODY")  # a frozen ViT's weights follow from these


@dataclass
class Data:
    labeled: Any = ""  # these two: a path, or a list of paths
    unlabeled: Any = ""
    val: str = ""
    images: str = ""
    hold_out: float = 0.15
    labeled_count: int = 0
    unlabeled_count: int = 0
    empty_is_background: bool = False


@dataclass
class Member:
    model: str = ""  # as for `cst-d2 train`, which plans its settings
    preset: str = ""
    config: str = ""  # or a file of train_net.py's
    method: str = ""
    weight: float = 1.0
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class FineTune:
    length: float = 0.5
    labeled_share: float = 0.25
    with_validation: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Fusion:
    iou: float = Ensemble.iou
    min_score: float = 0.0
    abstain_below: float = 0.0
    threshold: float = 0.0  # 0: each round's best F1 in validation
    prune_iou: float = 1.0
    fill_empty: bool = False
    fallback: str = ""


@dataclass
class Settings:
    rounds: int = 3  # of pseudo-labelling, after round 0
    seed: int = 0
    mask_model: str = DEFAULT_MODEL
    corners: bool = False  # move the pseudo-boxes towards that model's masks, for the classes where that helps
    data: Data = field(default_factory=Data)
    members: dict[str, Member] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # for every member
    fine_tune: FineTune = field(default_factory=FineTune)
    fusion: Fusion = field(default_factory=Fusion)

    def member_value(self, name: str, key: str) -> Any:
        """A config key's value for one member, before anything is planned from the data."""
        member = self.members[name]
        given = {k: v for k, v in (self.settings | member.settings).items() if k == key or k in _ENCODER}
        if member.config:
            cfg = load_config(member.config, as_pairs(given))
        else:
            apply_overrides(cfg := model_config(member.model, member.preset), as_pairs(given))
        return dict(flatten(cfg))[key]

    def ensemble(self) -> Ensemble:
        fallback = list(self.members).index(self.fusion.fallback) if self.fusion.fallback else None
        own: dict[str, Any] = vars(self.fusion) | {
            "fallback": fallback,
            "fill_empty": self.fusion.fill_empty or fallback is not None,
        }
        return Ensemble(weights=[member.weight for member in self.members.values()], **own)


def load_settings(file: Path, overrides: Sequence[str] = (), preset: str | None = None) -> Settings:
    """The defaults, then `file`, then KEY VALUE pairs. A KEY that is not this config's own goes to every member.

    `preset` is for the members that name none; by default it follows this machine's device.
    """
    content = read_config_file(file)
    if len(overrides) % 2:
        raise UserError(f"Settings come in KEY VALUE pairs, after all options, but got: {list(overrides)}")
    try:
        if not isinstance(content.get("MEMBERS"), dict) or not content["MEMBERS"]:
            raise ValueError("it lists no MEMBERS")
        typed = OmegaConf.structured(Settings(members={str(name): Member() for name in content["MEMBERS"]}))
        for key, value in flatten(content):
            _merge(typed, key, value)
    except ValueError as error:
        raise UserError(f"{file} is not a valid config for rounds: {error}") from error
    try:
        for key, text in zip(overrides[::2], overrides[1::2], strict=True):
            _merge(typed, key if key.split(".")[0].swapcase() in typed else f"SETTINGS.{key}", text)
        _complete(settings := cast(Settings, OmegaConf.to_object(typed)), file.parent, preset or default_preset())
    except (ValueError, OmegaConfBaseException) as error:
        raise UserError(f"{str(error).splitlines()[0]}.") from error
    settings.ensemble().check(len(settings.members))
    return settings


def _merge(typed: DictConfig, key: str, value: Any) -> None:
    """Set a dotted, upper-case `key`. What follows SETTINGS stays one key, which the member's own config checks."""
    steps = key.split(".")
    depth = steps.index("SETTINGS") + 1 if "SETTINGS" in steps else len(steps)
    path = ".".join(step if parent == "MEMBERS" else step.swapcase() for parent, step in pairwise(["", *steps[:depth]]))
    current = OmegaConf.select(typed, path, throw_on_resolution_failure=False)
    if current is None:
        raise ValueError(f"There is no setting named {key}")
    value = str(value) if isinstance(value, date) else value  # YAML takes a folder named 2020-01-01 for one
    # OmegaConf would expand "${...}" in a path.
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
    try:
        if steps[depth:]:
            current[".".join(steps[depth:])] = literal
        elif value is not None:  # an empty entry keeps its default
            OmegaConf.update(typed, path, literal)
    except OmegaConfBaseException as error:
        wanted = "further keys" if isinstance(current, DictConfig) else f"a value like {current!r}"
        raise ValueError(f"{key} takes {wanted}, not {value!r}") from error


def _complete(settings: Settings, folder: Path, preset: str) -> None:
    """Check the values, and fill in what a member leaves open."""
    data, tune = settings.data, settings.fine_tune
    for holds, message in (
        (min(settings.rounds, settings.seed) >= 0, "ROUNDS and SEED cannot be negative"),
        (
            min(data.labeled_count, data.unlabeled_count) >= 0,
            "DATA.LABELED_COUNT and UNLABELED_COUNT cannot be negative",
        ),
        (not settings.corners or settings.mask_model != ELLIPSE, "CORNERS needs a SAM 2 model as MASK_MODEL"),
        (0 < data.hold_out < 1, "DATA.HOLD_OUT must lie between 0 and 1"),
        (0 < tune.length <= 100, "FINE_TUNE.LENGTH must be above 0, and at most 100"),
        (0 <= tune.labeled_share <= 0.9, "FINE_TUNE.LABELED_SHARE must be between 0 and 0.9"),
        (settings.fusion.fallback in ("", *settings.members), "FUSION.FALLBACK must name one of the MEMBERS"),
        (len({name.lower() for name in settings.members}) == len(settings.members), "Two MEMBERS have one name"),
    ):
        if not holds:
            raise ValueError(message)
    for name, member in settings.members.items():
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,60}", name) or name.lower() in _RESERVED:
            raise ValueError(
                f"A member cannot be called {name!r}: use letters and digits, and not {', '.join(_RESERVED)}"
            )
        if member.config:
            if member.model or member.preset:
                raise ValueError(f"MEMBERS.{name} has a CONFIG, which leaves no room for MODEL or PRESET")
            member.config = str(folder / member.config)
        else:
            member.model, member.method = member.model or name, member.method or "supervised"
            member.preset = member.preset or preset_for(member.model, preset)
        presets = MODELS[member.model].presets if member.model in MODELS else ()
        for key, choices in (("model", [*MODELS]), ("preset", presets), ("method", [*METHODS])):
            if (value := getattr(member, key)) and value not in choices:
                raise ValueError(f"MEMBERS.{name}.{key.upper()} must be one of {', '.join(choices)}, not {value}")
