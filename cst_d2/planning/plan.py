"""The settings that follow from the data and the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from cst_d2.config.defaults import default_device
from cst_d2.config.files import override_config
from cst_d2.config.models import preset_file
from cst_d2.config.schedule import burn_in_steps
from cst_d2.inference.limits import make_room
from cst_d2.modeling.build import DETECTOR_REGISTRY
from cst_d2.modeling.meta_arch.dense import DenseDetector
from cst_d2.planning.directions import keep_safe_flips
from cst_d2.planning.models import apply_overrides, model_config
from cst_d2.planning.selection import Selection
from cst_d2.semisup.cached.view_cache import unlabeled_by, views_by
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.tiling.cutting import as_trained
from cst_d2.tiling.sizes import labeled_sides, long_side, object_sizes, usual_object_sizes
from cst_d2.utils.dotted import as_pairs
from cst_d2.utils.hardware import usable_cores


@dataclass(frozen=True)
class Preset:
    long_side: tuple[int, int]  # least and most, in pixels
    object_side: int  # what all but the smallest tenth of the objects should measure
    steps: tuple[int, int]  # least and most
    pixel_steps: float = math.inf  # most steps × pixels of an image, which bounds the time
    enlargement: float = 1.0  # of the files, at most, unless the least long side asks for more
    epochs: int = 30  # of the labelled images, a mosaic counting as one image


PRESETS = {  # by their file in configs/custom
    "vit_small": Preset(long_side=(128, 512), object_side=32, steps=(1000, 3000), enlargement=1.75, epochs=100),
    "vit_medium": Preset(long_side=(256, 896), object_side=40, steps=(2000, 30_000), enlargement=3, epochs=100),
    "vit_large": Preset(long_side=(256, 1024), object_side=40, steps=(2000, 60_000), enlargement=3, epochs=100),
    "small": Preset(long_side=(160, 320), object_side=16, steps=(1200, 1200), pixel_steps=2.2e7),
    "medium": Preset(long_side=(384, 1024), object_side=32, steps=(3000, 30_000)),
    "paper": Preset(long_side=(800, 1344), object_side=32, steps=(6000, 90_000)),
}
METHODS: dict[str, dict[str, Any]] = {
    "cst": {},
    "ut": {"SEMISUPNET.PAIRS": 1, "SEMISUPNET.DCR.ENABLED": False},
    "supervised": {"SEMISUPNET.PAIRS": 1, "SEMISUPNET.DCR.ENABLED": False, "SEMISUPNET.UNSUP_LOSS_WEIGHT": 0},
}
_Settle = Callable[[dict[str, Any]], None]
_EVALUATIONS = 4  # in a short run
_FEWEST_STEPS = 400  # however large the images
_TILES_FROM = 2  # the usual image is cut up if it is this many times as long as the largest input, at the scale needed
_LARGE_OBJECT = 0.5  # of a tile's side: what all but the largest fiftieth of the objects may span


def _burn_in(cfg: CfgNode) -> float:
    """As a share of the steps. A cached view keeps its first labels, and so those must be good."""
    return 2 / 5 if cfg.INPUT.CACHE.MEGABYTES else 1 / 3


def _box_sides(samples: Sequence[Sample], units: Sequence[int]) -> np.ndarray:
    """Width and height of every labelled box, in its image's unit: (N, 2)."""
    boxes = [as_arrays(sample.objects)[0] / unit for sample, unit in zip(samples, units, strict=True)]
    return np.concatenate([each[:, 2:] - each[:, :2] for each in boxes])


def small_object_side(cfg: CfgNode, selection: Selection) -> float:
    """The tenth percentile of √area, at the size at which the network sees the images or their tiles."""
    sizes = _box_sides(selection.labeled.samples, labeled_sides(cfg, selection.labeled.samples))
    return float(np.quantile(np.sqrt(sizes.prod(axis=1)), 0.1)) * cfg.INPUT.MAX_SIZE_TEST


def default_preset() -> str:
    return "small" if default_device() == "cpu" else "medium"


def is_dense(cfg: CfgNode) -> bool:
    return cfg.MODEL.DETECTOR in DETECTOR_REGISTRY and issubclass(
        DETECTOR_REGISTRY.get(cfg.MODEL.DETECTOR), DenseDetector
    )


def plan_run(
    selection: Selection, preset_name: str, method: str, processes: int, overrides: Sequence[Any], model: str
) -> CfgNode:
    """The preset, then what follows from the data and the device. `overrides` win, and the rest follows from them."""
    cfg = model_config(model, preset_name)
    preset = PRESETS[preset_file(model, preset_name)]

    def settle(settings: dict[str, Any]) -> None:
        override_config(cfg, [*as_pairs(settings), *overrides])

    keep_safe_flips(cfg, selection.labeled)
    apply_overrides(cfg, [*as_pairs(METHODS[method]), *overrides])
    _plan_image_size(cfg, selection, preset, overrides, settle)
    samples = as_trained(cfg, selection.labeled.samples)
    pixels = cfg.INPUT.MAX_SIZE_TEST**2 * _aspect(samples)  # of a usual image or tile
    make_room(cfg, max(len(sample.objects) for sample in samples + as_trained(cfg, selection.val.samples)))
    settle({"MODEL.ROI_HEADS.NUM_CLASSES": len(selection.labeled.classes)} | _anchors(cfg, selection))
    cached = cfg.INPUT.CACHE.MEGABYTES > 0
    (_plan_mosaics if cached else _plan_batch)(cfg, pixels, processes, settle)
    on_cpu = cfg.MODEL.DEVICE == "cpu"
    settle({"DATALOADER.NUM_WORKERS": min(4, usable_cores() // processes // (4 if on_cpu else 1))})

    # Its epochs of the labelled images or 2 of the unlabelled, whichever is longer.
    unlabeled_epoch = len(selection.unlabeled.samples) / cfg.SOLVER.IMG_PER_BATCH_UNLABEL / (1 - _burn_in(cfg))
    labeled_epoch = len(samples) / cfg.SOLVER.IMG_PER_BATCH_LABEL
    steps = float(np.clip(max(preset.epochs * labeled_epoch, 2 * unlabeled_epoch), *preset.steps))
    plan_schedule(cfg, 20 * round(max(_FEWEST_STEPS, min(steps, preset.pixel_steps / pixels)) / 20), overrides)
    return cfg


def _aspect(samples: Sequence[Sample]) -> float:
    return float(np.mean([min(sample.width, sample.height) / long_side(sample) for sample in samples]))


def _plan_image_size(
    cfg: CfgNode, selection: Selection, preset: Preset, overrides: Sequence[Any], settle: _Settle
) -> None:
    """Large enough for the small objects, within the preset's range. Where that falls far short, tiles are planned."""
    samples = selection.labeled.samples
    asked = {
        "INPUT.MAX_SIZE_TRAIN": cfg.INPUT.MAX_SIZE_TRAIN,
        "INPUT.MIN_SIZE_TRAIN": math.ceil(max(cfg.INPUT.MIN_SIZE_TRAIN) / _aspect(samples)),
        "INPUT.MIN_SIZE_TEST": math.ceil(cfg.INPUT.MIN_SIZE_TEST / _aspect(samples)),
        "INPUT.MAX_SIZE_TEST": cfg.INPUT.MAX_SIZE_TEST,
    }
    stated = [key for key in asked if key in overrides]
    given = max((asked[key] for key in [key for key in stated if "MAX" in key] or stated), default=0)
    native = round(float(np.median([long_side(sample) for sample in samples])))
    learned = _tile_size(samples, native, preset, given) if cfg.INPUT.TILES.SIZE < 0 else cfg.INPUT.TILES.SIZE
    settle({"INPUT.TILES.LEARNED": min(learned or native, native)})
    learned = cfg.INPUT.TILES.LEARNED or native
    settle({"INPUT.TILES.OBJECT_SIZES": usual_object_sizes(samples, learned)})

    needed = cfg.INPUT.MAX_SIZE_TEST * preset.object_side / small_object_side(cfg, selection)
    side = 32 * round(float(np.clip(min(needed, preset.enlargement * learned), *preset.long_side)) / 32)
    settle({"INPUT.MAX_SIZE_TEST": given or side})
    side = cfg.INPUT.MAX_SIZE_TEST
    settle({"INPUT.MIN_SIZE_TEST": side, "INPUT.MIN_SIZE_TRAIN": (side,), "INPUT.MAX_SIZE_TRAIN": side})


def _tile_size(samples: Sequence[Sample], native: int, preset: Preset, given: int) -> int:
    """In the files' pixels, or 0 for whole images. `native` is their usual long side, and `given` the user's size."""
    most = given or preset.long_side[1]
    small = float(np.quantile(np.concatenate([object_sizes(sample) for sample in samples]), 0.1))
    fitting = float(np.quantile(_box_sides(samples, [1] * len(samples)).max(axis=1), 0.98)) / _LARGE_OBJECT
    widest = max(most / min(preset.object_side / small, preset.enlargement), fitting)  # for the largest input
    if native <= most or native < _TILES_FROM * widest:
        return 0
    return round(widest if given else max(widest / 2, fitting))  # a smaller input trains faster


def _anchors(cfg: CfgNode, selection: Selection) -> dict[str, Any]:
    """The finest level gets the small objects, and each further level twice the size."""
    finest = round(float(np.clip(small_object_side(cfg, selection), 8, 32)))
    sizes = _box_sides(selection.labeled.samples, [1] * len(selection.labeled.samples))
    flat, usual, tall = np.quantile(sizes[:, 1] / sizes[:, 0], [0.05, 0.5, 0.95]).clip(1 / 8, 8).tolist()
    ratios = [round(ratio, 2) for ratio in (min(flat, usual / 1.5), usual, max(tall, usual * 1.5))]
    return {
        "MODEL.ANCHOR_GENERATOR.SIZES": [[finest * 2**level] for level in range(5)],
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [ratios],
    }


def _plan_batch(cfg: CfgNode, pixels: float, processes: int, settle: _Settle) -> None:
    settle({"SOLVER.IMG_PER_BATCH_LABEL": (2 if cfg.MODEL.DEVICE == "cpu" else 4) * processes})
    batch = cfg.SOLVER.IMG_PER_BATCH_LABEL
    settle(
        {
            "SOLVER.IMG_PER_BATCH_UNLABEL": 2 * batch,
            "SOLVER.IMG_PER_PASS": 2 if cfg.INPUT.MAX_SIZE_TEST > 1024 else 4,
            "SOLVER.BASE_LR": round(cfg.SOLVER.BASE_LR * min(2.0, math.sqrt(batch / 2)), 6),
        }
    )


def _plan_mosaics(cfg: CfgNode, pixels: float, processes: int, settle: _Settle) -> None:
    """The preset's batch and cache are for one process. A view has about the area of an image, or the preset's.

    Smaller views are cheaper, and so more of them are made.
    """
    solver, cache = cfg.SOLVER, cfg.INPUT.CACHE
    largest = cache.VIEW_SIZE
    settle({"INPUT.CACHE.VIEW_SIZE": min(largest, 32 * max(2, round(0.9 * math.sqrt(pixels) / 32)))})
    rate = round(cache.VIEWS_PER_STEP * min(2, largest / cache.VIEW_SIZE), 2)
    settle(
        {
            "SOLVER.IMG_PER_BATCH_LABEL": solver.IMG_PER_BATCH_LABEL * processes,
            "SOLVER.IMG_PER_BATCH_UNLABEL": solver.IMG_PER_BATCH_UNLABEL * processes,
            "INPUT.CACHE.MEGABYTES": cache.MEGABYTES * processes,
            "INPUT.CACHE.FIRST_VIEWS": cache.FIRST_VIEWS * processes,
            "INPUT.CACHE.VIEWS_PER_STEP": rate * processes,
        }
    )


def plan_schedule(cfg: CfgNode, steps: int, overrides: Sequence[Any]) -> None:
    """Set the length, unless `overrides` do, and what follows from it."""
    override_config(cfg, ["SOLVER.MAX_ITER", steps, *overrides])
    total = cfg.SOLVER.MAX_ITER
    period = min(math.ceil(total / _EVALUATIONS), 2000)
    settings = {
        "SOLVER.WARMUP_ITERS": min(total // 20, 1000),
        "SEMISUPNET.BURN_UP_STEP": int(_burn_in(cfg) * total),
        "SEMISUPNET.EMA_KEEP_RATE": round(1 - 10 / max(total, 20), 5),  # it spans a tenth of the run
        "SOLVER.CHECKPOINT_PERIOD": math.ceil(period / 2),
        "SOLVER.PROBE_PERIOD": math.ceil(period / 4),
        "TEST.EVAL_PERIOD": period,
    }
    if cfg.INPUT.CACHE.MEGABYTES:
        settings |= {"INPUT.CACHE.FIRST_VIEWS": min(cfg.INPUT.CACHE.FIRST_VIEWS, max(2, total // 2))}
    override_config(cfg, [*as_pairs(settings), *overrides])


def _describe_tiles(cfg: CfgNode, samples: Sequence[Sample]) -> str:
    sides = zip(samples, labeled_sides(cfg, samples), strict=True)
    if not (cut := [side for sample, side in sides if side < long_side(sample)]):
        return ""
    return f"{len(cut):,} of the {len(samples):,} labelled images are cut into tiles of {np.median(cut):.0f} pixels"


def describe_plan(cfg: CfgNode, selection: Selection, duration: str) -> str:
    solver, anchors, cached = cfg.SOLVER, cfg.MODEL.ANCHOR_GENERATOR, cfg.INPUT.CACHE.MEGABYTES > 0
    cycle_steps = solver.MAX_ITER - burn_in_steps(cfg)
    unlabeled = f" and {solver.IMG_PER_BATCH_UNLABEL} unlabelled" * (cycle_steps > 0)
    rows = {
        "classes": ", ".join(selection.labeled.classes),
        "image size": f"{cfg.INPUT.MAX_SIZE_TEST} pixels on the long side",
        "tiles": _describe_tiles(cfg, selection.labeled.samples),
        "anchors": f"sizes {anchors.SIZES}, aspect ratios {anchors.ASPECT_RATIOS[0]}" * (not is_dense(cfg)),
        "batch": f"{solver.IMG_PER_BATCH_LABEL} labelled{unlabeled} {'mosaics' if cached else 'images'}",
        "learning rate": f"{solver.BASE_LR:g} ({solver.OPTIMIZER})",
        "schedule": f"{solver.MAX_ITER:,} steps, scored every {cfg.TEST.EVAL_PERIOD:,}",
        "burn-in": f"{burn_in_steps(cfg):,} steps" * (cycle_steps > 0),
        "EMA decay": f"{cfg.SEMISUPNET.EMA_KEEP_RATE:g}",
    }
    drawn = {
        "labelled": views_by(cfg, solver.MAX_ITER - 1) if cached else solver.MAX_ITER * solver.IMG_PER_BATCH_LABEL,
        "unlabelled": unlabeled_by(cfg, solver.MAX_ITER) if cached else cycle_steps * solver.IMG_PER_BATCH_UNLABEL,
    }
    for name, dataset in {"labelled": selection.labeled, "unlabelled": selection.unlabeled}.items():
        if drawn[name] < (count := len(dataset.samples)) and (cycle_steps or name == "labelled"):
            rows[name] = f"{drawn[name]:,} of {count:,} images are seen; a longer run (--minutes) uses more"
    return "\n".join(f"  {name:<16}{value}" for name, value in (rows | {"duration": duration}).items() if value)
