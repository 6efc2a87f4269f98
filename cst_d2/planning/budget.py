"""Fits a run to `--minutes`, and says how long a plan will take."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from detectron2.config import CfgNode

from cst_d2.data.samples import spread
from cst_d2.planning.plan import plan_schedule
from cst_d2.planning.selection import Selection
from cst_d2.planning.timing import Speed

logger = logging.getLogger(__name__)
_SCORING_SHARE = 0.2  # of the budget, at most
_FEWEST_VALIDATION_IMAGES = 30
_FEWEST_STEPS = 40
_FEWEST_CYCLE_RUN = 600  # steps; before that the default detector is still learning its labelled images fast


def fit_to_budget(
    cfg: CfgNode, selection: Selection, speed: Speed, seconds: float, processes: int, overrides: Sequence[Any]
) -> Selection:
    """Set the schedule of `cfg` to take `seconds`. Returns the selection, perhaps with fewer validation images."""
    selection = _thin_validation(selection, cfg, speed, seconds * processes)

    def duration(steps: int) -> float:
        plan_schedule(trial := cfg.clone(), steps, overrides)
        return speed.seconds(trial, len(selection.val.samples), processes)

    plan_schedule(
        cfg, cfg.SOLVER.MAX_ITER if "SOLVER.MAX_ITER" in overrides else _steps_within(seconds, duration), overrides
    )
    return selection


def too_short_for_unlabeled(
    cfg: CfgNode, selection: Selection, speed: Speed, seconds: float, processes: int, overrides: Sequence[Any]
) -> bool:
    """Whether the time is better spent on labelled images alone, which give far more steps. If so, it says so."""
    plan_schedule(trial := cfg.clone(), _FEWEST_CYCLE_RUN, overrides)
    needed = speed.seconds(trial, min(len(selection.val.samples), _FEWEST_VALIDATION_IMAGES), processes)
    if short := cfg.INPUT.CACHE.MEGABYTES > 0 and needed > seconds:
        logger.warning(
            "So short a run does better on the labelled images alone. To learn from the unlabelled ones too, leave out "
            "--minutes or give it at least %d.",
            math.ceil(needed / 60) + 1,
        )
    return short


def _thin_validation(selection: Selection, cfg: CfgNode, speed: Speed, seconds: float) -> Selection:
    """With only as many validation images as the budget can score."""
    samples = selection.val.samples
    count = len(samples)
    while count > _FEWEST_VALIDATION_IMAGES and speed.scoring_seconds(cfg, count) > _SCORING_SHARE * seconds:
        count = max(_FEWEST_VALIDATION_IMAGES, int(0.9 * count))
    kept = spread(samples, count)
    if count == len(samples) or not any(sample.objects for sample in kept):
        return selection
    logger.info("To keep within --minutes, the run is scored on %d of the %d validation images.", count, len(samples))
    unused = {sample.file for sample in samples} - {sample.file for sample in kept}
    left_out = selection.left_out | dict.fromkeys(unused, "there is no time to score it")
    return replace(selection, val=replace(selection.val, samples=kept), left_out=left_out)


def _steps_within(seconds: float, duration: Callable[[int], float]) -> int:
    """The most steps, in twenties, for which `duration` keeps within `seconds`."""
    low, high = _FEWEST_STEPS // 20, _FEWEST_STEPS // 10
    if (least := duration(_FEWEST_STEPS)) > seconds:
        logger.warning("--minutes is too short: even %d steps take %s here.", _FEWEST_STEPS, as_duration(least))
        return _FEWEST_STEPS
    while duration(20 * high) <= seconds:
        low, high = high, 4 * high
    while high - low > max(1, low // 50):
        middle = (low + high) // 2
        low, high = (middle, high) if duration(20 * middle) <= seconds else (low, middle)
    return 20 * low


def as_duration(seconds: float) -> str:
    if seconds < 100:
        return f"about {10 * max(1, round(seconds / 10))} seconds"
    return f"about {seconds / 60:.0f} minutes" if seconds < 7200 else f"about {seconds / 3600:.1f} hours"
