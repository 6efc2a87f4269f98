"""Which model a new run trains, and what it takes over from the detector that `--init` names."""

import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import get_cfg

from cst_d2.config.models import DEFAULT_MODEL, MODELS, default_model, preset_for
from cst_d2.datasets.classes import align_classes, class_positions
from cst_d2.modeling.backbone.frozen_vit import DETAIL
from cst_d2.planning.models import NOT_FROZEN_VIT, model_config
from cst_d2.planning.plan import default_preset
from cst_d2.planning.request import Request, first_request
from cst_d2.planning.selection import Selection, as_paths
from cst_d2.runs.folder import RunFolder
from cst_d2.runs.weight_files import TIMM, Weights, read_weights
from cst_d2.splitting.history import run_of
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, load_record

logger = logging.getLogger(__name__)
_SIZES = ("INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST")
_PIXELS = ("INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD")
_ANCHORS = ("MODEL.ANCHOR_GENERATOR.SIZES", "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS")
# The new run decides these: they follow from its data and device, or say which heads it has.
_OWN = ("MODEL.WEIGHTS", "DEVICE", "NUM_CLASSES", "META_ARCHITECTURE", "DETECTOR", "MASK_ON", "HYBRID")
_OWN_KEYS = ("MODEL.PROPOSAL_GENERATOR.NAME", "MODEL.ROI_HEADS.NAME")


@dataclass(frozen=True)
class Start:
    model: str
    preset: str
    settings: dict[str, Any] = field(default_factory=dict)  # which the user's own replace
    weights: str = ""
    classes: list[str] | None = None  # those of the weights
    earlier: dict[str, Any] = field(default_factory=dict)  # the stored request of the weights' run

    def continued(self, request: Request) -> Request:
        """A run that adds labels to those of the earlier run keeps that run's --val, unless it has its own."""
        val, labeled = self.earlier.get("val"), {*map(str, as_paths(self.earlier.get("labeled")))}
        if request.val or not (val and labeled <= {*request.as_json()["labeled"]} and Path(val).exists()):
            return request
        logger.info("The validation set is that of the earlier run, %s.", val)
        return replace(request, val=val)

    def ordered(self, selection: Selection) -> Selection:
        """If the data has all the weights' classes, these keep their numbers and spelling, and new ones follow."""
        own, classes = selection.labeled.classes, self.classes or []
        if len({*(known := class_positions(own, classes)).values()}) < len(classes):
            return selection
        classes = classes + [name for at, name in enumerate(own) if at not in known]
        labeled, val = (align_classes(each, classes) for each in (selection.labeled, selection.val))
        return replace(selection, labeled=labeled, val=val)


def choose_start(request: Request, given: dict[str, Any]) -> Start:
    """`given` are the user's settings. With --init, the detector sees images as it did when it was trained."""
    model, preset, init = request.model, request.preset, str(request.init or "")
    if not init:
        model = model or default_model(preset)
        return Start(model, preset or preset_for(model, default_preset()))

    earlier = run_of(init)
    weights = read_weights(str(_checkpoint_in(earlier)) if Path(init).is_dir() else init)
    open_to_vit = (model or default_model(preset)) == DEFAULT_MODEL and "MODEL.BACKBONE.NAME" not in given
    if weights.timm_config and open_to_vit and _is_vit(name := init.removeprefix(TIMM)):
        return Start(DEFAULT_MODEL, preset or default_preset(), {"MODEL.BACKBONE.BODY": name}, weights.source)
    if earlier.request.exists():
        model, preset = model or first_request(earlier)["model"], preset or first_request(earlier)["preset"]
    elif not (earlier.split.exists() or weights.is_backbone):
        logger.warning("%s lies in no run's folder, so images that it was trained on may be held out.", init)
    stored = weights.settings or _settings_in(earlier)
    model = model or _model_of(stored)
    if request.model and (model == DEFAULT_MODEL) != any(key.startswith(DETAIL) for key in weights.networks[0]):
        held = f"no {DEFAULT_MODEL}" if model == DEFAULT_MODEL else f"a {DEFAULT_MODEL}"
        raise UserError(f"{init} holds {held}, so --model {model} cannot start from it. Leave out --model or --init.")
    preset = preset or _preset_of(model, weights)
    settings = {} if weights.is_backbone else _inherited(model, preset, stored, weights)
    resized = not given.keys().isdisjoint(_SIZES)
    settings = {key: value for key, value in settings.items() if not (resized and key in _SIZES)}
    return Start(model, preset, settings, weights.source, weights.classes, load_json(earlier.request))


def _checkpoint_in(folder: RunFolder) -> Path:
    if folder.rounds.exists():
        raise UserError(f"{folder.path} holds an ensemble. Give --init one member's folder, such as round0/NAME in it.")
    exported = folder.path / "model.pth"
    return exported if exported.is_file() and not folder.has_checkpoint() else folder.result_checkpoint("best")


def _settings_in(folder: RunFolder) -> dict[str, Any]:
    """Those of its config.yaml, by dotted key. That of an export leaves out what Detectron2's defaults say."""
    stated = dict(flatten(load_record(folder.config, yaml.safe_load)))
    whole = "MODEL.BACKBONE.NAME" in stated and "_BASE_" not in stated
    return dict(flatten(get_cfg().MODEL, "MODEL.")) | stated if whole else stated


def _is_vit(name: str) -> bool:
    from cst_d2.modeling.backbone.timm_body import is_vit  # timm takes seconds to import

    return is_vit(name)


def _model_of(stored: dict[str, Any]) -> str:
    """The last entry of the model table whose own settings the stored config has."""
    if stored.get("MODEL.BACKBONE.NAME") == "build_frozen_vit":
        return DEFAULT_MODEL
    return [
        name
        for name, model in MODELS.items()
        if not model.full_size
        and all(stored.get(key) == value for key, value in model.settings.items() if key.startswith("MODEL."))
    ][-1]


def _preset_of(model: str, weights: Weights) -> str:
    """The one whose neck is as wide as that of the weights; otherwise the one that suits the device."""
    if MODELS[model].full_size:
        return "paper"
    neck = weights.networks[0].get("backbone.fpn_lateral2.weight", ())
    fitting = (name for name in MODELS[model].presets if len(neck) == model_config(model, name).MODEL.FPN.OUT_CHANNELS)
    return next(fitting, default_preset())


def _inherited(model: str, preset: str, stored: dict[str, Any], weights: Weights) -> dict[str, Any]:
    known = dict(flatten(model_config(model, preset)))
    if stored:
        network = (
            key for key in stored if key.startswith("MODEL.") and not key.endswith(_OWN) and key not in _OWN_KEYS
        )
        changed = [key for key in network if key in known and json.dumps(stored[key]) != json.dumps(known[key])]
        planned = (*_SIZES, "INPUT.TILES.SIZE", *(() if model == DEFAULT_MODEL else _ANCHORS))
        usable = (key for key in changed if model != DEFAULT_MODEL or not key.startswith(NOT_FROZEN_VIT))
        return {key: stored[key] for key in (*usable, *_PIXELS, *planned) if key in stored}
    if weights.classes is None:  # Detectron2's and Unbiased Teacher's detectors have the paper's anchors
        return {key: known[key] for key in _ANCHORS}
    logger.warning(
        "%s has no config.yaml beside it, so its anchors and image size are planned anew from this data.",
        weights.source,
    )
    return {}
