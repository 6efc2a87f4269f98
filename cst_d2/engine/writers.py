"""`EventWriter`s for a run's text log, its metrics.json and TensorBoard."""

import json
import logging
import math
import threading
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils.events import EventWriter, get_event_storage
from torch.utils.tensorboard import SummaryWriter

from cst_d2.config.schedule import phase_at
from cst_d2.runs.folder import RunFolder
from cst_d2.utils.console import ROUTINE
from cst_d2.utils.files import write_text

logger = logging.getLogger(__name__)
_LOG_FORMATS = {
    "loss/labeled": "loss {:.3f}",
    "loss/unlabeled": "unlabelled loss {:.3f}",
    "pseudo/per_image": "pseudo-labels per image {:.3f}",
    "pseudo/consistency": "consistency {:.3f}",
    "lr": "lr {:.3g}",
    "time": "step time {:.3f} s",
    "data_time": "data time {:.3f} s",
    "peak_memory_mb": "peak memory {:.0f} MB",
}


class ScalarWriter(EventWriter):
    """Writes each finite scalar once, under the number of steps done, which is Detectron2's iteration plus one.

    Unlike Detectron2's writers it may be called several times in a step. So a step's losses are on disk before its
    checkpoint, and its scores follow. A subclass implements `write_scalars`.
    """

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg = cfg
        self.folder = RunFolder(Path(cfg.OUTPUT_DIR))
        self._last_written: dict[str, tuple[float, int]] = {}  # by name, the unsmoothed value and its iteration

    def write(self, *, this_step_only: bool = False) -> None:
        """Writes the scalars in the current `EventStorage` that are new, or only those that this step has stored."""
        storage = get_event_storage()
        scalars_by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for name, (value, iteration) in storage.latest_with_smoothing_hint(self.cfg.SOLVER.LOG_PERIOD).items():
            unsmoothed = storage.latest()[name]
            is_new = self._last_written.get(name) != unsmoothed
            is_wanted = iteration == storage.iter or not this_step_only
            if is_new and is_wanted and math.isfinite(value):
                self._last_written[name] = unsmoothed
                step = iteration + 1
                last_step = self.cfg.SOLVER.MAX_ITER or step  # what `after_train` stores belongs to the last step
                scalars_by_step[min(step, last_step)][name] = float(value)
        for step, scalars in sorted(scalars_by_step.items()):
            self.write_scalars(step, scalars)

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        """Writes some of the figures of the step after which `step` steps are done."""
        raise NotImplementedError


class LogWriter(ScalarWriter):
    """Writes a line of text to the log for each logged step."""

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        """Logs the main figures, if `scalars` are those of `LossHook`."""
        if "skipped_steps" not in scalars:
            return
        parts = [template.format(scalars[name]) for name, template in _LOG_FORMATS.items() if name in scalars]
        if "eta_seconds" in scalars:
            parts.append(f"{timedelta(seconds=scalars['eta_seconds'])} left")
        heading = f"{phase_at(self.cfg, step)} {step}/{self.cfg.SOLVER.MAX_ITER}"
        logger.info("%s: %s", heading, ", ".join(parts), extra=ROUTINE)


class MetricsWriter(ScalarWriter):
    """Appends JSON lines to metrics.json.

    Args:
        cfg: The run's config.
        start: The steps that were done when this job began. Lines that it will write again are dropped first.
    """

    def __init__(self, cfg: CfgNode, start: int) -> None:
        super().__init__(cfg)
        file = self.folder.metrics
        lines = file.read_text().splitlines(keepends=True) if file.exists() else []
        write_text(file, "".join(line for line in lines if self._is_kept(line, start)))

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        """Appends one line, whose `iteration` is `step`."""
        with self.folder.metrics.open("a") as file:
            file.write(json.dumps({"iteration": step} | dict(sorted(scalars.items()))) + "\n")

    def _is_kept(self, line: str, start: int) -> bool:
        try:
            scalars = json.loads(line)
        except ValueError:  # a crash has left half a line
            return False
        if not line.endswith("\n"):
            return False
        period = self.cfg.TEST.EVAL_PERIOD
        start_is_evaluated_again = start == self.cfg.SOLVER.MAX_ITER or (period > 0 and start % period == 0)
        is_of_evaluation = "teacher1/AP" in scalars or "pseudo/recall" in scalars
        if is_of_evaluation and start_is_evaluated_again:
            return scalars["iteration"] < start
        return scalars["iteration"] <= start


class TensorBoardWriter(ScalarWriter):
    """Writes scalars, images and histograms for TensorBoard.

    Args:
        cfg: The run's config.
        start: The steps that were done when this job began. What an earlier job logged after them is hidden.
    """

    def __init__(self, cfg: CfgNode, start: int) -> None:
        super().__init__(cfg)
        self._earlier_excepthook = threading.excepthook
        threading.excepthook = self._report_unless_tensorboard
        self._board = SummaryWriter(cfg.OUTPUT_DIR, purge_step=start + 1)

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        """Writes the scalars, and takes any images and histograms out of the `EventStorage`."""
        for name, value in scalars.items():
            self._board.add_scalar(name, value, step)
        storage = get_event_storage()
        for name, image, iteration in storage._vis_data:
            self._board.add_image(name, image, iteration + 1)
        for histogram in storage._histograms:
            self._board.add_histogram_raw(**histogram | {"global_step": histogram["global_step"] + 1})
        storage.clear_images()
        storage.clear_histograms()

    def close(self) -> None:
        """Flushes and closes the event file."""
        self._board.close()
        threading.excepthook = self._earlier_excepthook  # not after a failure, which the thread may be about to report

    def _report_unless_tensorboard(self, failure: threading.ExceptHookArgs) -> None:
        """Keeps quiet about what ends TensorBoard's thread, such as a full disk, since the next write raises it."""
        if not type(failure.thread).__module__.startswith("tensorboard."):
            self._earlier_excepthook(failure)
