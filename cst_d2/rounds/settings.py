"""The config of `cst-d2 rounds`. docs/rounds.md explains each key, which is a field here in upper case."""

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
    """DATA: the images, named as for `cst-d2 train`."""

    labeled: Any = ""  # these two: a path, or a list of paths
    unlabeled: Any = ""
    val: str = ""
    images: str = ""
    hold_out: float = 0.15
    labeled_count: int = 0
    unlabeled_count: int = 0
    empty_is_background: bool = False
    empty_is_unlabeled: bool = False
    group: str = ""


@dataclass
class Member:
    """An entry of MEMBERS: one detector of the ensemble."""

    model: str = ""  # as for `cst-d2 train`, which plans its settings
    preset: str = ""
    config: str = ""  # or a file of train_net.py's
    method: str = ""
    weight: float = 1.0
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class FineTune:
    """FINE_TUNE: how the rounds after round 0 train."""

    length: float = 0.5
    labeled_share: float = 0.25
    with_validation: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Fusion:
    """FUSION: how the members' boxes are fused, as for `cst-d2 fuse`."""

    iou: float = Ensemble.iou
    min_score: float = 0.0
    abstain_below: float = 0.0
    threshold: float = 0.0  # 0: each round's best F1 in validation
    prune_iou: float = 1.0
    fill_empty: bool = False
    fallback: str = ""


@dataclass
class Settings:
    """The whole config."""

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
        """Returns a config key's value for the member `name`, before anything is planned from the data."""
        member = self.members[name]
        stated = self.settings | member.settings
        overrides = as_pairs({other: value for other, value in stated.items() if other in (key, *_ENCODER)})
        if member.config:
            cfg = load_config(member.config, overrides)
        else:
            cfg = model_config(member.model, member.preset)
            apply_overrides(cfg, overrides)
        return dict(flatten(cfg))[key]

    def ensemble(self) -> Ensemble:
        """Returns the ensemble that FUSION and the members' weights describe."""
        options: dict[str, Any] = vars(self.fusion) | {"fallback": None}
        if self.fusion.fallback:
            options |= {"fallback": list(self.members).index(self.fusion.fallback), "fill_empty": True}
        return Ensemble(weights=[member.weight for member in self.members.values()], **options)


def load_settings(file: Path, overrides: Sequence[str] = (), preset: str | None = None) -> Settings:
    """Reads and checks a config of rounds.

    Args:
        file: The YAML file, whose values replace the defaults.
        overrides: KEY VALUE pairs, which replace the file's. A KEY that is not this config's own goes to every member.
        preset: The preset of the members that name none. By default it follows this machine's device.
    """
    content = read_config_file(file)
    if len(overrides) % 2:
        raise UserError(f"Settings come in KEY VALUE pairs, after all options, but got: {list(overrides)}")
    try:
        if not isinstance(content.get("MEMBERS"), dict) or not content["MEMBERS"]:
            raise ValueError("it lists no MEMBERS")
        typed_config = OmegaConf.structured(Settings(members={str(name): Member() for name in content["MEMBERS"]}))
        for key, value in flatten(content):
            _set(typed_config, key, value)
    except ValueError as error:
        raise UserError(f"{file} is not a valid config for rounds: {error}") from error

    try:
        for key, text in zip(overrides[::2], overrides[1::2], strict=True):
            is_own_key = key.split(".")[0].swapcase() in typed_config
            _set(typed_config, key if is_own_key else f"SETTINGS.{key}", text)
        settings = cast(Settings, OmegaConf.to_object(typed_config))
        _check_values(settings)
        for name, member in settings.members.items():
            _complete_member(name, member, file.parent, preset or default_preset())
    except (ValueError, OmegaConfBaseException) as error:
        raise UserError(f"{str(error).splitlines()[0]}.") from error
    settings.ensemble().check(len(settings.members))
    return settings


def _set(typed_config: DictConfig, key: str, value: Any) -> None:
    """Sets a dotted, upper-case `key`. What follows SETTINGS stays one key, which the member's own config checks."""
    parts = key.split(".")
    depth = parts.index("SETTINGS") + 1 if "SETTINGS" in parts else len(parts)
    member_key = ".".join(parts[depth:])
    # Fields are in lower case, but a member's name stays as it is.
    fields = [part if parent == "MEMBERS" else part.swapcase() for parent, part in pairwise(["", *parts[:depth]])]
    path = ".".join(fields)
    current = OmegaConf.select(typed_config, path, throw_on_resolution_failure=False)
    if current is None:
        raise ValueError(f"There is no setting named {key}")

    if isinstance(value, date):  # YAML takes a folder named 2020-01-01 for one
        value = str(value)
    # OmegaConf would expand "${...}" in a path.
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
    try:
        if member_key:
            current[member_key] = literal
        elif value is not None:  # an empty entry keeps its default
            OmegaConf.update(typed_config, path, literal)
    except OmegaConfBaseException as error:
        wanted = "further keys" if isinstance(current, DictConfig) else f"a value like {current!r}"
        raise ValueError(f"{key} takes {wanted}, not {value!r}") from error


def _check_values(settings: Settings) -> None:
    """Raises `ValueError` for the first value that is out of its range."""
    data = settings.data
    fine_tune = settings.fine_tune
    distinct_names = {name.lower() for name in settings.members}  # some file systems ignore case
    rules = {
        "ROUNDS and SEED cannot be negative": min(settings.rounds, settings.seed) >= 0,
        "DATA.LABELED_COUNT and UNLABELED_COUNT cannot be negative": min(data.labeled_count, data.unlabeled_count) >= 0,
        "CORNERS needs a SAM 2 model as MASK_MODEL": not settings.corners or settings.mask_model != ELLIPSE,
        "DATA.HOLD_OUT must lie between 0 and 1": 0 < data.hold_out < 1,
        "FINE_TUNE.LENGTH must be above 0, and at most 100": 0 < fine_tune.length <= 100,
        "FINE_TUNE.LABELED_SHARE must be between 0 and 0.9": 0 <= fine_tune.labeled_share <= 0.9,
        "FUSION.FALLBACK must name one of the MEMBERS": settings.fusion.fallback in ("", *settings.members),
        "Two MEMBERS have one name": len(distinct_names) == len(settings.members),
    }
    for message, holds in rules.items():
        if not holds:
            raise ValueError(message)


def _complete_member(name: str, member: Member, config_folder: Path, preset: str) -> None:
    """Fills in what a member leaves open, and raises `ValueError` if its name or a value is wrong."""
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,60}", name) or name.lower() in _RESERVED:
        raise ValueError(f"A member cannot be called {name!r}: use letters and digits, and not {', '.join(_RESERVED)}")
    if member.config:
        if member.model or member.preset:
            raise ValueError(f"MEMBERS.{name} has a CONFIG, which leaves no room for MODEL or PRESET")
        member.config = str(config_folder / member.config)
    else:
        member.model = member.model or name
        member.method = member.method or "supervised"
        member.preset = member.preset or preset_for(member.model, preset)

    presets = MODELS[member.model].presets if member.model in MODELS else ()
    for key, value, choices in (
        ("MODEL", member.model, list(MODELS)),
        ("PRESET", member.preset, presets),
        ("METHOD", member.method, list(METHODS)),
    ):
        if value and value not in choices:
            raise ValueError(f"MEMBERS.{name}.{key} must be one of {', '.join(choices)}, not {value}")
