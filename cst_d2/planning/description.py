"""Tells the user what was planned."""

import logging

import numpy as np
from detectron2.config import CfgNode

from cst_d2.config.recipe import uses_cached_views
from cst_d2.config.schedule import burn_in_steps
from cst_d2.modeling.build import DETECTOR_REGISTRY
from cst_d2.modeling.meta_arch.dense import DenseDetector
from cst_d2.planning.selection import Selection
from cst_d2.planning.sizes import small_object_side
from cst_d2.semisup.cached.view_cache import unlabeled_by, views_by
from cst_d2.structures.dataset import Sample
from cst_d2.tiling.sizes import labeled_sides, long_side

logger = logging.getLogger(__name__)
_SMALLEST_FINDABLE_OBJECT = 1.5  # in strides of the finest level


def describe_plan(cfg: CfgNode, selection: Selection, seconds: float | None) -> str:
    """Returns a table of a run's main settings. `seconds` is its expected duration, if that was measured."""
    solver = cfg.SOLVER
    self_trains = burn_in_steps(cfg) < solver.MAX_ITER
    rows = {
        "classes": ", ".join(selection.labeled.classes),
        "image size": f"{cfg.INPUT.MAX_SIZE_TEST} pixels on the long side",
        **_tile_row(cfg, selection.labeled.samples),
    }
    if not _is_dense(cfg):
        anchors = cfg.MODEL.ANCHOR_GENERATOR
        rows["anchors"] = f"sizes {anchors.SIZES}, aspect ratios {anchors.ASPECT_RATIOS[0]}"
    has_turns = uses_cached_views(cfg) and cfg.INPUT.CACHE.TURN_PROB > 0
    rows["flips"] = cfg.INPUT.RANDOM_FLIP + (", with quarter turns" if has_turns else "")

    and_unlabeled = f" and {solver.IMG_PER_BATCH_UNLABEL} unlabelled" if self_trains else ""
    unit = "mosaics" if uses_cached_views(cfg) else "images"
    rows["batch"] = f"{solver.IMG_PER_BATCH_LABEL} labelled{and_unlabeled} {unit}"
    rows["learning rate"] = f"{solver.BASE_LR:g} ({solver.OPTIMIZER})"
    scoring = f"every {cfg.TEST.EVAL_PERIOD:,}" if cfg.TEST.EVAL_PERIOD else "at the end"
    rows["schedule"] = f"{solver.MAX_ITER:,} steps, scored {scoring}"
    if self_trains:
        rows["burn-in"] = f"{burn_in_steps(cfg):,} steps"
    rows["EMA decay"] = f"{cfg.SEMISUPNET.EMA_KEEP_RATE:g}"
    rows |= _unseen_image_rows(cfg, selection)
    rows["duration"] = "a few steps" if seconds is None else f"{describe_duration(seconds)} on this machine"
    return "\n".join(f"  {name:<16}{value}" for name, value in rows.items())


def describe_duration(seconds: float) -> str:
    """Returns a rounded duration in words, such as "about 12 minutes"."""
    if seconds < 100:
        return f"about {10 * max(1, round(seconds / 10))} seconds"
    if seconds < 7200:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3600:.1f} hours"


def warn_of_small_objects(cfg: CfgNode, selection: Selection) -> None:
    """Logs a warning if many labelled objects are too small to be found at the planned image size."""
    levels = cfg.MODEL.DENSE.IN_FEATURES if _is_dense(cfg) else cfg.MODEL.RPN.IN_FEATURES
    finest_stride = 2 ** int(levels[0][-1])  # p2 has the stride 4
    side = small_object_side(cfg, selection.labeled.samples)
    if side < _SMALLEST_FINDABLE_OBJECT * finest_stride:
        logger.warning(
            "At this image size a tenth of the objects measure %.1f pixels or less, too few to be found. "
            "Choose a larger --preset, or raise INPUT.MAX_SIZE_TEST.",
            side,
        )


def _is_dense(cfg: CfgNode) -> bool:
    """Says whether the detector has one stage, and so neither an RPN nor the anchors that were planned for one."""
    name = cfg.MODEL.DETECTOR
    return name in DETECTOR_REGISTRY and issubclass(DETECTOR_REGISTRY.get(name), DenseDetector)


def _tile_row(cfg: CfgNode, samples: list[Sample]) -> dict[str, str]:
    sides = labeled_sides(cfg, samples)
    tile_sides = [side for sample, side in zip(samples, sides, strict=True) if side < long_side(sample)]
    if not tile_sides:
        return {}
    images = f"{len(tile_sides):,} of the {len(samples):,} labelled images"
    return {"tiles": f"{images} are cut into tiles of {np.median(tile_sides):.0f} pixels"}


def _unseen_image_rows(cfg: CfgNode, selection: Selection) -> dict[str, str]:
    """Returns a row for the labelled images if the run is too short to see them all, and one for the unlabelled."""
    steps = cfg.SOLVER.MAX_ITER
    self_training_steps = steps - burn_in_steps(cfg)
    if uses_cached_views(cfg):
        labeled_seen = views_by(cfg, steps - 1)
        unlabeled_seen = unlabeled_by(cfg, steps)
    else:
        labeled_seen = steps * cfg.SOLVER.IMG_PER_BATCH_LABEL
        unlabeled_seen = self_training_steps * cfg.SOLVER.IMG_PER_BATCH_UNLABEL

    counts = {"labelled": (labeled_seen, len(selection.labeled.samples))}
    if self_training_steps:
        counts["unlabelled"] = (unlabeled_seen, len(selection.unlabeled.samples))
    return {
        role: f"{seen:,} of {total:,} images are seen; a longer run (--minutes) uses more"
        for role, (seen, total) in counts.items()
        if seen < total
    }
