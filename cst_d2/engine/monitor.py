"""Tells how a run is going: progress bar, log, metrics.json and TensorBoard."""

import json
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from detectron2.config import CfgNode
from torch.utils.tensorboard import SummaryWriter

from cst_d2.config.schedule import burn_in_steps
from cst_d2.evaluation.scores import Results
from cst_d2.utils.console import ROUTINE, progress_bar
from cst_d2.utils.files import write_text
from cst_d2.utils.run_folder import RunFolder

logger = logging.getLogger(__name__)
_DROUGHT = 200  # steps without a pseudo-label before the first warning
_SHOWN = {
    "loss/labeled": "loss",
    "loss/unlabeled": "unlabelled loss",
    "pseudo/per_image": "pseudo-labels per image",
    "pseudo/consistency": "consistency",
}


class Monitor:
    """For the first process alone."""

    def __init__(self, cfg: CfgNode, folder: RunFolder, start: int) -> None:
        self._folder, self._start = folder, start
        self._total, self._burn_in = cfg.SOLVER.MAX_ITER, burn_in_steps(cfg)
        # What a self-training step adds to one of the burn-in. A student's image is three passes, a teacher's one.
        self._extra_work = 4 * cfg.SOLVER.IMG_PER_BATCH_UNLABEL / (6 * cfg.SOLVER.IMG_PER_BATCH_LABEL)
        self._threshold = cfg.SEMISUPNET.BBOX_THRESHOLD
        self._clock = deque([(start, time.monotonic())], maxlen=1000)
        self._dry_since, self._patience = max(start, self._burn_in), _DROUGHT
        self._scores_again = start == self._total or (cfg.TEST.EVAL_PERIOD > 0 and start % cfg.TEST.EVAL_PERIOD == 0)
        self._skipped = 0.0
        self._latest = ""
        self._bar = progress_bar()
        self._task = self._bar.add_task("", total=self._total, completed=start, status="")

    @contextmanager
    def running(self) -> Iterator[None]:
        lines = self._folder.metrics.read_text().splitlines(keepends=True) if self._folder.metrics.exists() else []
        kept = (line for line in lines if self._stands(line))
        write_text(self._folder.metrics, "".join(kept))
        report = threading.excepthook

        def unless_tensorboard(failure: threading.ExceptHookArgs) -> None:
            """What ends its thread, such as a full disk, is raised again by the next write."""
            if not type(failure.thread).__module__.startswith("tensorboard."):
                report(failure)

        threading.excepthook = unless_tensorboard
        try:
            with SummaryWriter(str(self._folder.path), purge_step=self._start + 1) as self._board, self._bar:
                yield
        finally:
            threading.excepthook = report

    def _stands(self, line: str) -> bool:
        """What was logged after the checkpoint is about to be done again. A crash may have left half a line."""
        try:
            figures = json.loads(line)
        except ValueError:
            return False
        scored = "teacher1/AP" in figures or "pseudo/recall" in figures
        return line.endswith("\n") and figures["iteration"] + scored * self._scores_again <= self._start

    def _phase(self, step: int) -> str:
        return "supervised" if self._burn_in == self._total else "burn-in" if step <= self._burn_in else "self-training"

    def _seconds_left(self) -> int:
        (first, then), (last, now) = self._clock[0], self._clock[-1]
        steps = self._total - last
        if last <= self._burn_in:
            steps += round((self._total - self._burn_in) * self._extra_work)
        return round(steps * (now - then) / (last - first))

    def advance(self, step: int) -> None:
        if step == self._burn_in + 1:  # steps get slower here
            self._clock = deque([self._clock[-1]], maxlen=self._clock.maxlen)
        self._clock.append((step, time.monotonic()))
        status = f"{timedelta(seconds=self._seconds_left())} left{self._latest}"
        self._bar.update(self._task, description=self._phase(step), completed=step, status=status)

    def log_training(self, step: int, figures: dict[str, float]) -> None:
        left = self._seconds_left()
        self.write(step, figures | {"eta_seconds": left})
        shown = ", ".join(f"{label} {figures[key]:.3f}" for key, label in _SHOWN.items() if key in figures)
        heading = f"{self._phase(step)} {step}/{self._total}"
        logger.info("%s: %s, %s left", heading, shown, timedelta(seconds=left), extra=ROUTINE)
        self._latest = f", loss {figures['loss/labeled']:.2f}"

        if figures["skipped_steps"] > self._skipped:
            self._skipped = figures["skipped_steps"]
            logger.warning("%d updates so far were skipped because their gradient was not finite.", self._skipped)
        if figures.get("pseudo/per_image"):
            self._dry_since, self._patience = step, _DROUGHT
        elif (dry := step - self._dry_since) >= self._patience or (dry > 0 and step == self._total):
            self._patience *= 4
            logger.warning(
                "No box has scored above SEMISUPNET.BBOX_THRESHOLD (%g) for %d steps, so the unlabelled images "
                "teach only background. Lengthen SEMISUPNET.BURN_UP_STEP or lower the threshold.",
                self._threshold,
                dry,
            )

    def log_scores(self, step: int, results: Results, *, best: bool) -> None:
        flat = {f"{network}/{key}": value for network, figures in results.items() for key, value in figures.items()}
        self.write(step, {key: value for key, value in flat.items() if isinstance(value, float)})
        shown = ", ".join(f"{network} {figures['AP']:.2f}" for network, figures in results.items())
        logger.info("Step %d, COCO-style AP: %s%s", step, shown, " (best so far)" * best)

    def write(self, step: int, figures: dict[str, float]) -> None:
        finite = {key: value for key, value in figures.items() if math.isfinite(value)}
        with self._folder.metrics.open("a") as file:
            file.write(json.dumps({"iteration": step, **finite}) + "\n")
        for key, value in finite.items():
            self._board.add_scalar(key, value, step)
