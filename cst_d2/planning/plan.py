"""Plans a run's config: a preset, and then what follows from the data and the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from cst_d2.config.defaults import default_device
from cst_d2.config.models import preset_file
from cst_d2.config.recipe import uses_cached_views
from cst_d2.inference.limits import make_room
from cst_d2.planning.directions import keep_safe_flips
from cst_d2.planning.models import apply_overrides, model_config, propose
from cst_d2.planning.presets import PRESETS, Preset
from cst_d2.planning.selection import Selection
from cst_d2.planning.sizes import mean_aspect, plan_anchors, plan_image_size, plan_votes
from cst_d2.structures.dataset import Sample
from cst_d2.tiling.cutting import as_trained
from cst_d2.utils.dotted import as_pairs
from cst_d2.utils.hardware import usable_cores

METHODS: dict[str, dict[str, Any]] = {
    "cst": {},
    "ut": {"SEMISUPNET.PAIRS": 1, "SEMISUPNET.DCR.ENABLED": False},
    "supervised": {"SEMISUPNET.PAIRS": 1, "SEMISUPNET.DCR.ENABLED": False, "SEMISUPNET.UNSUP_LOSS_WEIGHT": 0},
}
"""What each `--method` changes in a preset's config."""

STEP_MULTIPLE = 20  # a planned length is a multiple of this
_FEWEST_STEPS = 400  # however large the images are
_UNLABELED_EPOCHS = 2
_OBJECTS_PER_IMAGE = 4  # in a usual image that needs no tiles
_EVALUATIONS = 4  # in a short run
_LONGEST_EVALUATION_PERIOD = 2000  # steps


def default_preset() -> str:
    """Returns the preset that suits this machine."""
    return "small" if default_device() == "cpu" else "medium"


def plan_run(
    selection: Selection, preset_name: str, method: str, processes: int, overrides: Sequence[Any], model: str
) -> CfgNode:
    """Returns the config of a new run, without its folder and its data sets. docs/training.md lists the rules.

    Args:
        selection: The run's images.
        preset_name: One of the model's presets.
        method: A key of `METHODS`.
        processes: The number of GPUs, or of CPU processes.
        overrides: The user's KEY VALUE pairs. They win over the plan, and the rest of the plan follows from them.
        model: A key of `cst_d2.config.models.MODELS`.
    """
    cfg = model_config(model, preset_name)
    preset = PRESETS[preset_file(model, preset_name)]
    keep_safe_flips(cfg, selection.labeled)
    apply_overrides(cfg, [*as_pairs(METHODS[method]), *overrides])

    plan_image_size(cfg, selection.labeled.samples, preset, overrides)
    labeled_tiles = as_trained(cfg, selection.labeled.samples)  # an image that needs no tiles is its own
    validation_tiles = as_trained(cfg, selection.val.samples)
    make_room(cfg, max(len(tile.objects) for tile in labeled_tiles + validation_tiles))
    propose(cfg, {"MODEL.ROI_HEADS.NUM_CLASSES": len(selection.labeled.classes)}, overrides)
    plan_anchors(cfg, selection.labeled.samples, overrides)

    image_pixels = cfg.INPUT.MAX_SIZE_TEST**2 * mean_aspect(labeled_tiles)
    if uses_cached_views(cfg):
        _plan_cached_views(cfg, image_pixels, processes, overrides)
        plan_votes(cfg, selection.labeled.samples, preset, overrides)
        epoch_images = _mosaics_per_epoch(selection.labeled.samples, len(labeled_tiles))
    else:
        _plan_batch(cfg, processes, overrides)
        epoch_images = len(labeled_tiles)
    cores_per_worker = 4 if cfg.MODEL.DEVICE == "cpu" else 1  # on a CPU, most cores go to the networks
    workers = min(4, usable_cores() // processes // cores_per_worker)
    propose(cfg, {"DATALOADER.NUM_WORKERS": workers}, overrides)

    steps = _choose_steps(cfg, preset, epoch_images, len(selection.unlabeled.samples), image_pixels)
    plan_schedule(cfg, steps, overrides)
    return cfg


def plan_schedule(cfg: CfgNode, steps: int, overrides: Sequence[Any]) -> None:
    """Sets a run's length, unless `overrides` do, and the warm-up, burn-in, EMA and periods that follow from it."""
    propose(cfg, {"SOLVER.MAX_ITER": steps}, overrides)
    steps = cfg.SOLVER.MAX_ITER
    evaluation_period = min(math.ceil(steps / _EVALUATIONS), _LONGEST_EVALUATION_PERIOD)
    settings = {
        "SOLVER.WARMUP_ITERS": min(steps // 20, 1000),
        "SEMISUPNET.BURN_UP_STEP": int(_burn_in_share(cfg) * steps),
        "SEMISUPNET.EMA_KEEP_RATE": round(1 - 10 / max(steps, 20), 5),  # the average spans a tenth of the run
        "SOLVER.CHECKPOINT_PERIOD": math.ceil(evaluation_period / 2),
        "SOLVER.PROBE_PERIOD": math.ceil(evaluation_period / 4),
        "TEST.EVAL_PERIOD": evaluation_period,
    }
    if uses_cached_views(cfg):
        settings["INPUT.CACHE.FIRST_VIEWS"] = min(cfg.INPUT.CACHE.FIRST_VIEWS, max(2, steps // 2))
    propose(cfg, settings, overrides)


def _burn_in_share(cfg: CfgNode) -> float:
    """Returns the burn-in's share of the steps. It is larger for cached views, which keep their first labels."""
    return 2 / 5 if uses_cached_views(cfg) else 1 / 3


def _mosaics_per_epoch(images: Sequence[Sample], tiles: int) -> int:
    """Returns one mosaic for each labelled image, or more for large images that are cut into `tiles` in all.

    Mosaics are drawn around objects, so tiles that overlap or show none take no more steps to learn from.
    """
    objects = sum(len(image.objects) for image in images)
    return min(tiles, max(len(images), objects // _OBJECTS_PER_IMAGE))


def _choose_steps(cfg: CfgNode, preset: Preset, labeled: int, unlabeled: int, image_pixels: float) -> int:
    """Returns the steps for the preset's epochs of the labelled images or two of the unlabelled, whichever is more."""
    labeled_epoch = labeled / cfg.SOLVER.IMG_PER_BATCH_LABEL
    unlabeled_epoch = unlabeled / cfg.SOLVER.IMG_PER_BATCH_UNLABEL / (1 - _burn_in_share(cfg))
    wanted_steps = max(preset.epochs * labeled_epoch, _UNLABELED_EPOCHS * unlabeled_epoch)
    allowed_steps = min(float(np.clip(wanted_steps, *preset.steps)), preset.pixel_steps / image_pixels)
    return STEP_MULTIPLE * round(max(_FEWEST_STEPS, allowed_steps) / STEP_MULTIPLE)


def _plan_batch(cfg: CfgNode, processes: int, overrides: Sequence[Any]) -> None:
    """Sets the batch of a run that makes new views at every step, and a learning rate that suits it."""
    images_per_process = 2 if cfg.MODEL.DEVICE == "cpu" else 4
    propose(cfg, {"SOLVER.IMG_PER_BATCH_LABEL": images_per_process * processes}, overrides)
    batch_size = cfg.SOLVER.IMG_PER_BATCH_LABEL
    settings = {
        "SOLVER.IMG_PER_BATCH_UNLABEL": 2 * batch_size,
        "SOLVER.IMG_PER_PASS": 2 if cfg.INPUT.MAX_SIZE_TEST > 1024 else 4,
        "SOLVER.BASE_LR": round(cfg.SOLVER.BASE_LR * min(2.0, math.sqrt(batch_size / 2)), 6),
    }
    propose(cfg, settings, overrides)


def _plan_cached_views(cfg: CfgNode, image_pixels: float, processes: int, overrides: Sequence[Any]) -> None:
    """Sets a view to about an image's area, and scales the preset's batch and cache from one process to all."""
    cache = cfg.INPUT.CACHE
    largest_side = cache.VIEW_SIZE
    wanted_side = 0.9 * math.sqrt(image_pixels)
    fitting_side = 32 * max(2, round(wanted_side / 32))
    propose(cfg, {"INPUT.CACHE.VIEW_SIZE": min(largest_side, fitting_side)}, overrides)

    views_per_step = round(cache.VIEWS_PER_STEP * min(2, largest_side / cache.VIEW_SIZE), 2)  # smaller ones are cheaper
    for_one_process = {
        "SOLVER.IMG_PER_BATCH_LABEL": cfg.SOLVER.IMG_PER_BATCH_LABEL,
        "SOLVER.IMG_PER_BATCH_UNLABEL": cfg.SOLVER.IMG_PER_BATCH_UNLABEL,
        "INPUT.CACHE.MEGABYTES": cache.MEGABYTES,
        "INPUT.CACHE.FIRST_VIEWS": cache.FIRST_VIEWS,
        "INPUT.CACHE.VIEWS_PER_STEP": views_per_step,
    }
    propose(cfg, {key: value * processes for key, value in for_one_process.items()}, overrides)
