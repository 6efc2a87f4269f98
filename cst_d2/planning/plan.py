"""The settings that follow from the data and the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from cst_d2.config.defaults import default_device
from cst_d2.config.files import override_config
from cst_d2.config.schedule import burn_in_steps
from cst_d2.data.selection import Selection
from cst_d2.inference.limits import make_room
from cst_d2.planning.models import DENSE, model_config
from cst_d2.structures.dataset import as_arrays
from cst_d2.utils.dotted import as_pairs
from cst_d2.utils.hardware import usable_cores


@dataclass(frozen=True)
class Preset:
    long_side: tuple[int, int]  # least and most, in pixels
    object_side: int  # what all but the smallest tenth of the objects should measure
    steps: tuple[int, int]  # least and most
    pixel_steps: float = math.inf  # most steps × pixels of an image, which bounds the time


PRESETS = {
    "small": Preset(long_side=(160, 320), object_side=16, steps=(1200, 1200), pixel_steps=2.2e7),
    "medium": Preset(long_side=(384, 1024), object_side=32, steps=(3000, 30_000)),
    "paper": Preset(long_side=(800, 1344), object_side=32, steps=(6000, 90_000)),
}
METHODS: dict[str, dict[str, Any]] = {
    "cst": {},
    "ut": {"SEMISUPNET.PAIRS": 1, "SEMISUPNET.DCR.ENABLED": False},
    "supervised": {"SEMISUPNET.PAIRS": 1, "SEMISUPNET.DCR.ENABLED": False, "SEMISUPNET.UNSUP_LOSS_WEIGHT": 0},
}
_EVALUATIONS = 4  # in a short run
_FEWEST_STEPS = 400  # however large the images
_BURN_IN = 1 / 3  # of the steps


def _relative_sizes(selection: Selection) -> np.ndarray:
    """Width and height of every labelled box, as parts of its image's long side: (N, 2)."""
    boxes = [as_arrays(s.objects)[0] / max(s.width, s.height) for s in selection.labeled.samples]
    return np.concatenate([each[:, 2:] - each[:, :2] for each in boxes])


def small_object_side(cfg: CfgNode, selection: Selection) -> float:
    """The tenth percentile of √area, at the size at which the network sees the images."""
    return float(np.quantile(np.sqrt(_relative_sizes(selection).prod(axis=1)), 0.1)) * cfg.INPUT.MAX_SIZE_TEST


def default_preset() -> str:
    return "small" if default_device() == "cpu" else "medium"


def plan_run(
    selection: Selection,
    preset_name: str,
    method: str,
    processes: int,
    overrides: Sequence[Any],
    model: str = "faster_rcnn",
) -> CfgNode:
    """The preset, then what follows from the data and the device. `overrides` win, and the rest follows from them."""
    preset, samples = PRESETS[preset_name], selection.labeled.samples
    cfg = model_config(model, preset_name)
    override_config(cfg, [*as_pairs(METHODS[method]), *overrides])
    on_cpu = cfg.MODEL.DEVICE == "cpu"

    def settle(settings: dict[str, Any]) -> None:
        override_config(cfg, [*as_pairs(settings), *overrides])

    # Image size: large enough for the small objects, within the preset's range, and no larger than the files.
    native = float(np.median([max(sample.width, sample.height) for sample in samples]))
    needed = min(cfg.INPUT.MAX_SIZE_TEST * preset.object_side / small_object_side(cfg, selection), native)
    side = 32 * round(float(np.clip(needed, *preset.long_side)) / 32)
    aspect = float(np.mean([min(s.width, s.height) / max(s.width, s.height) for s in samples]))
    asked = {
        "INPUT.MAX_SIZE_TRAIN": cfg.INPUT.MAX_SIZE_TRAIN,
        "INPUT.MIN_SIZE_TRAIN": math.ceil(max(cfg.INPUT.MIN_SIZE_TRAIN) / aspect),
        "INPUT.MIN_SIZE_TEST": math.ceil(cfg.INPUT.MIN_SIZE_TEST / aspect),
    }
    settle({"INPUT.MAX_SIZE_TEST": max((asked[key] for key in asked if key in overrides), default=side)})
    side = cfg.INPUT.MAX_SIZE_TEST
    settle({"INPUT.MIN_SIZE_TEST": side, "INPUT.MIN_SIZE_TRAIN": (side,), "INPUT.MAX_SIZE_TRAIN": side})

    # Anchors: the finest level gets the small objects, and each further level twice the size.
    finest = round(float(np.clip(small_object_side(cfg, selection), 8, 32)))
    sizes = _relative_sizes(selection)
    flat, usual, tall = np.quantile(sizes[:, 1] / sizes[:, 0], [0.05, 0.5, 0.95]).clip(1 / 8, 8).tolist()
    ratios = [round(ratio, 2) for ratio in (min(flat, usual / 1.5), usual, max(tall, usual * 1.5))]
    make_room(cfg, max(len(sample.objects) for sample in samples + selection.val.samples))
    settle(
        {
            "MODEL.ROI_HEADS.NUM_CLASSES": len(selection.labeled.classes),
            "MODEL.ANCHOR_GENERATOR.SIZES": [[finest * 2**level] for level in range(5)],
            "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [ratios],
        }
    )

    settle({"SOLVER.IMG_PER_BATCH_LABEL": (2 if on_cpu else 4) * processes})
    batch = cfg.SOLVER.IMG_PER_BATCH_LABEL
    settle(
        {
            "SOLVER.IMG_PER_BATCH_UNLABEL": 2 * batch,
            "SOLVER.IMG_PER_PASS": 2 if side > 1024 else 4,
            "SOLVER.BASE_LR": round(cfg.SOLVER.BASE_LR * min(2.0, math.sqrt(batch / 2)), 6),
            "DATALOADER.NUM_WORKERS": min(4, usable_cores() // processes // (4 if on_cpu else 1)),
        }
    )

    # Schedule: 30 epochs of the labelled images or 2 of the unlabelled, whichever is longer.
    pixels = side**2 * aspect
    unlabeled_epoch = len(selection.unlabeled.samples) / cfg.SOLVER.IMG_PER_BATCH_UNLABEL / (1 - _BURN_IN)
    steps = float(np.clip(max(30 * len(samples) / batch, 2 * unlabeled_epoch), *preset.steps))
    settle({"SOLVER.MAX_ITER": 20 * round(max(_FEWEST_STEPS, min(steps, preset.pixel_steps / pixels)) / 20)})
    total = cfg.SOLVER.MAX_ITER
    period = min(math.ceil(total / _EVALUATIONS), 2000)
    settle(
        {
            "SOLVER.WARMUP_ITERS": min(total // 20, 1000),
            "SEMISUPNET.BURN_UP_STEP": int(_BURN_IN * total),
            "SEMISUPNET.EMA_KEEP_RATE": round(1 - 10 / max(total, 20), 5),  # it spans a tenth of the run
            "SOLVER.CHECKPOINT_PERIOD": math.ceil(period / 2),
            "SOLVER.PROBE_PERIOD": math.ceil(period / 4),
            "TEST.EVAL_PERIOD": period,
        }
    )
    return cfg


def describe_plan(cfg: CfgNode, selection: Selection) -> str:
    solver, anchors = cfg.SOLVER, cfg.MODEL.ANCHOR_GENERATOR
    unlabeled = f" and {solver.IMG_PER_BATCH_UNLABEL} unlabelled" * (burn_in_steps(cfg) < solver.MAX_ITER)
    rows = {
        "classes": ", ".join(selection.labeled.classes),
        "image size": f"{cfg.INPUT.MAX_SIZE_TEST} pixels on the long side",
        "anchors": f"sizes {anchors.SIZES}, aspect ratios {anchors.ASPECT_RATIOS[0]}",
        "detection cap": f"{cfg.TEST.DETECTIONS_PER_IMAGE} an image",
        "batch": f"{solver.IMG_PER_BATCH_LABEL} labelled{unlabeled} images",
        "rate": f"{solver.BASE_LR:g} ({solver.OPTIMIZER})",
        "schedule": f"{solver.MAX_ITER:,} steps, scored every {cfg.TEST.EVAL_PERIOD:,}",
        "burn-in": f"{burn_in_steps(cfg):,} steps",
        "moving average": f"{cfg.SEMISUPNET.EMA_KEEP_RATE:g}",
    }
    if cfg.MODEL.DETECTOR in DENSE:
        del rows["anchors"]
    drawn = (solver.MAX_ITER - burn_in_steps(cfg)) * solver.IMG_PER_BATCH_UNLABEL
    if 0 < drawn < (count := len(selection.unlabeled.samples)):
        rows["unlabelled"] = f"{drawn:,} of {count:,} images are seen; a higher SOLVER.MAX_ITER uses more"
    return "\n".join(f"  {name:<16}{value}" for name, value in rows.items())
