"""Fits a run to `--minutes`."""

import logging
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from detectron2.config import CfgNode

from cst_d2.config.recipe import uses_cached_views
from cst_d2.data.samples import spread
from cst_d2.planning.description import describe_duration
from cst_d2.planning.plan import STEP_MULTIPLE, plan_schedule
from cst_d2.planning.selection import Selection
from cst_d2.planning.timing import Speed

logger = logging.getLogger(__name__)
_MOST_SCORING_SHARE = 0.2  # of the time
_FEWEST_VALIDATION_IMAGES = 30
_POSSIBLE_STEPS = range(40, 10**9, STEP_MULTIPLE)
_FEWEST_SELF_TRAINING_STEPS = 600  # before that, the default detector is still learning its labelled images fast


@dataclass(frozen=True)
class Budget:
    """The time that is left for a run, and what is needed to tell whether a config keeps within it.

    Attributes:
        seconds: The time that is left.
        speed: How fast the run's network is on this machine.
        processes: The number of processes that share the work.
        overrides: The user's KEY VALUE pairs, which stand whatever the schedule.
    """

    seconds: float
    speed: Speed
    processes: int
    overrides: Sequence[Any]

    def is_too_short_for_unlabeled(self, cfg: CfgNode, selection: Selection) -> bool:
        """Says whether the default detector does better on labelled images alone, and if so logs why."""
        if not uses_cached_views(cfg):
            return False
        validation_images = min(len(selection.val.samples), _FEWEST_VALIDATION_IMAGES)
        needed_seconds = self._run_seconds(cfg, _FEWEST_SELF_TRAINING_STEPS, validation_images)
        if needed_seconds <= self.seconds:
            return False
        logger.warning(
            "So short a run does better on the labelled images alone. To learn from the unlabelled ones too, leave out "
            "--minutes or give it at least %d.",
            math.ceil(needed_seconds / 60) + 1,
        )
        return True

    def thin_validation(self, cfg: CfgNode, selection: Selection) -> Selection:
        """Returns the selection with only as many validation images as there is time to score."""
        samples = selection.val.samples
        scoring_seconds = _MOST_SCORING_SHARE * self.seconds * self.processes
        counts = range(1, len(samples) + 1)
        affordable = bisect_right(counts, scoring_seconds, key=lambda count: self.speed.scoring_seconds(cfg, count))
        kept = spread(samples, max(affordable, _FEWEST_VALIDATION_IMAGES))
        if len(kept) == len(samples) or not any(sample.objects for sample in kept):
            return selection

        logger.info(
            "To keep within --minutes, the run is scored on %d of the %d validation images.", len(kept), len(samples)
        )
        unused_files = {sample.file for sample in samples} - {sample.file for sample in kept}
        left_out = selection.left_out | dict.fromkeys(unused_files, "there is no time to score it")
        return replace(selection, val=replace(selection.val, samples=kept), left_out=left_out)

    def fit_schedule(self, cfg: CfgNode, selection: Selection) -> None:
        """Gives `cfg` the longest schedule that keeps within the time."""

        def run_seconds(steps: int) -> float:
            return self._run_seconds(cfg, steps, len(selection.val.samples))

        affordable = bisect_right(_POSSIBLE_STEPS, self.seconds, key=run_seconds)
        steps = _POSSIBLE_STEPS[max(affordable - 1, 0)]
        plan_schedule(cfg, steps, self.overrides)
        if not affordable:
            duration = describe_duration(run_seconds(steps))
            logger.warning("--minutes is too short: even %d steps take %s here.", cfg.SOLVER.MAX_ITER, duration)

    def _run_seconds(self, cfg: CfgNode, steps: int, validation_images: int) -> float:
        trial = cfg.clone()
        plan_schedule(trial, steps, self.overrides)
        return self.speed.run_seconds(trial, validation_images, self.processes)
