"""Decides which model a new run trains, and what it takes over from the detector that `--init` names."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import get_cfg

from cst_d2.config.models import DEFAULT_MODEL, MODELS, default_model, preset_for
from cst_d2.datasets.classes import align_classes, class_positions
from cst_d2.modeling.backbone.frozen_vit import DETAIL
from cst_d2.planning.models import NOT_FROZEN_VIT, model_config
from cst_d2.planning.options import TrainOptions, stored_options
from cst_d2.planning.plan import default_preset
from cst_d2.planning.selection import Selection
from cst_d2.runs.folder import RunFolder
from cst_d2.runs.history import run_of
from cst_d2.runs.pretrained import split_timm_source
from cst_d2.runs.weight_files import Weights, read_weights
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_record

logger = logging.getLogger(__name__)
_SIZE_KEYS = ("INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST")
_PIXEL_KEYS = ("INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD")
_ANCHOR_KEYS = ("MODEL.ANCHOR_GENERATOR.SIZES", "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS")
# The endings of the keys that a new run decides itself: they follow from its data and device, or name its heads.
_NOT_INHERITED = (
    "DETECTOR",
    "DEVICE",
    "HYBRID",
    "MASK_ON",
    "META_ARCHITECTURE",
    "MODEL.PROPOSAL_GENERATOR.NAME",
    "MODEL.ROI_HEADS.NAME",
    "MODEL.WEIGHTS",
    "NUM_CLASSES",
)


@dataclass(frozen=True)
class Start:
    """What a new run starts from.

    Attributes:
        model: A key of `cst_d2.config.models.MODELS`.
        preset: One of that model's presets.
        settings: The values that the run takes over from `weights`, by dotted key. The user's own replace them.
        weights: The file or address that `--init` stands for, or "" for the preset's pretrained backbone.
        classes: The classes that those weights were trained on, if they are known.
        earlier_options: The `stored_options` of the run that those weights are from.
    """

    model: str
    preset: str
    settings: dict[str, Any] = field(default_factory=dict)
    weights: str = ""
    classes: list[str] | None = None
    earlier_options: dict[str, Any] = field(default_factory=dict)

    def with_earlier_validation(self, options: TrainOptions) -> TrainOptions:
        """Returns the options with any missing --val and --group taken from the run that --init names.

        They are taken only if --labeled still has all of that run's label files.
        """
        earlier = self.earlier_options
        if not earlier or not set(earlier["labeled"]) <= set(options.as_json()["labeled"]):
            return options
        if not options.val and earlier.get("val") and Path(earlier["val"]).exists():
            logger.info("The validation set is that of the earlier run, %s.", earlier["val"])
            options = replace(options, val=earlier["val"])
        if not options.group and earlier.get("group"):
            logger.info("The images are grouped as in the earlier run, by %s.", earlier["group"])
            options = replace(options, group=earlier["group"])
        return options

    def in_earlier_class_order(self, selection: Selection) -> Selection:
        """Returns the selection with the classes of the starting weights first, and spelled as they are there.

        A selection that lacks one of those classes is returned as it is.
        """
        earlier_classes = self.classes or []
        data_classes = selection.labeled.classes
        earlier_positions = class_positions(data_classes, earlier_classes)
        if len(set(earlier_positions.values())) < len(earlier_classes):
            return selection
        new_classes = [name for position, name in enumerate(data_classes) if position not in earlier_positions]
        classes = earlier_classes + new_classes
        labeled = align_classes(selection.labeled, classes)
        return replace(selection, labeled=labeled, val=align_classes(selection.val, classes))


def choose_start(options: TrainOptions, stated_keys: Collection[str]) -> Start:
    """Returns the model, the preset and the weights of a new run. After --init, it sees images as that detector did.

    Args:
        options: The user's options.
        stated_keys: The config keys that the user has set.
    """
    model = options.model or default_model(options.preset)
    if not options.init:
        return Start(model, options.preset or preset_for(model, default_preset()))

    init = str(options.init)
    earlier_run = run_of(init)
    weights = read_weights(str(_checkpoint_in(earlier_run)) if Path(init).is_dir() else init)
    if weights.timm_config and model == DEFAULT_MODEL and "MODEL.BACKBONE.NAME" not in stated_keys:
        from cst_d2.modeling.backbone.timm_body import is_vit  # timm takes seconds to import

        encoder, _ = split_timm_source(init)
        if is_vit(encoder):
            return Start(model, options.preset or default_preset(), {"MODEL.BACKBONE.BODY": encoder}, weights.source)

    earlier_options = stored_options(earlier_run)
    if not (earlier_options or earlier_run.split.exists() or weights.is_backbone):
        logger.warning("%s lies in no run's folder, so images that it was trained on may be held out.", init)
    if options.model:
        _require_same_family(options.model, weights, init)
    earlier_settings = weights.settings or _settings_in(earlier_run)
    model = options.model or earlier_options.get("model") or weights.mmdetection_model or _model_of(earlier_settings)
    preset = options.preset or earlier_options.get("preset") or _preset_of(model, weights)

    settings = _inherited_settings(model, preset, earlier_settings, weights)
    if options.preset and "MODEL.BACKBONE.BODY" in settings:
        logger.warning(
            "--init keeps its %s and its image size, so --preset %s sets little but the schedule. Leave out --init to "
            "train that preset's own network.",
            settings["MODEL.BACKBONE.BODY"],
            preset,
        )
    if any(key in stated_keys for key in _SIZE_KEYS):
        settings = {key: value for key, value in settings.items() if key not in _SIZE_KEYS}
    return Start(model, preset, settings, weights.source, weights.classes, earlier_options)


def _checkpoint_in(folder: RunFolder) -> Path:
    """Returns the best checkpoint of a run, or the weights of a Detectron2 export."""
    if folder.rounds.exists():
        raise UserError(f"{folder.path} holds an ensemble. Give --init one member's folder, such as round0/NAME in it.")
    exported = folder.path / "model.pth"
    if exported.is_file() and not folder.has_checkpoint():
        return exported
    return folder.result_checkpoint("best")


def _require_same_family(model: str, weights: Weights, init: str) -> None:
    """Refuses to start the default detector from any other, or any other from it."""
    holds_default = any(key.startswith(DETAIL) for key in weights.networks[0])
    if holds_default != (model == DEFAULT_MODEL):
        held = f"a {DEFAULT_MODEL}" if holds_default else f"no {DEFAULT_MODEL}"
        raise UserError(f"{init} holds {held}, so --model {model} cannot start from it. Leave out --model or --init.")


def _settings_in(folder: RunFolder) -> dict[str, Any]:
    """Returns the settings in a folder's config.yaml by dotted key, with the defaults that an export leaves out."""
    settings = dict(flatten(load_record(folder.config, yaml.safe_load)))
    if "MODEL.BACKBONE.NAME" in settings and "_BASE_" not in settings:
        return dict(flatten(get_cfg().MODEL, "MODEL.")) | settings
    return settings


def _model_of(settings: dict[str, Any]) -> str:
    """Returns the model that a detector with these settings is. Later entries of `MODELS` refine earlier ones."""
    if settings.get("MODEL.BACKBONE.NAME") == "build_frozen_vit":
        return DEFAULT_MODEL

    def fits(name: str) -> bool:
        network_keys = [key for key in MODELS[name].settings if key.startswith("MODEL.")]
        return all(settings.get(key) == MODELS[name].settings[key] for key in network_keys)

    return next(name for name in reversed(MODELS) if not MODELS[name].full_size and fits(name))


def _preset_of(model: str, weights: Weights) -> str:
    """Returns the preset whose neck is as wide as that of the weights, or else the one that suits this machine."""
    if MODELS[model].full_size:
        return "paper"
    neck_width = len(weights.networks[0].get("backbone.fpn_lateral2.weight", ()))
    for preset in MODELS[model].presets:
        if neck_width == model_config(model, preset).MODEL.FPN.OUT_CHANNELS:
            return preset
    return default_preset()


def _inherited_settings(model: str, preset: str, earlier: dict[str, Any], weights: Weights) -> dict[str, Any]:
    """Returns those of the `earlier` settings of a detector that it needs to go on detecting as it did."""
    if weights.is_backbone:
        return {}
    preset_settings = dict(flatten(model_config(model, preset)))
    if not earlier:
        if weights.classes is None:  # Detectron2's and Unbiased Teacher's detectors have the paper's anchors
            return {key: preset_settings[key] for key in _ANCHOR_KEYS}
        logger.warning(
            "%s has no config.yaml beside it, so its anchors and image size are planned anew from this data.",
            weights.source,
        )
        return {}

    keys = []
    for key, value in earlier.items():
        is_of_network = key.startswith("MODEL.") and key in preset_settings and not key.endswith(_NOT_INHERITED)
        if is_of_network and json.dumps(value) != json.dumps(preset_settings[key]):
            keys.append(key)
    # The plan would replace these even where they are the preset's.
    keys += [*_PIXEL_KEYS, *_SIZE_KEYS, "INPUT.TILES.SIZE", *_ANCHOR_KEYS]
    if model == DEFAULT_MODEL:
        keys = [key for key in keys if not key.startswith(NOT_FROZEN_VIT)]
    return {key: earlier[key] for key in keys if key in earlier}
