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
_SHOWN = {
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
    checkpoint, and its scores follow.
    """

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg, self.folder = cfg, RunFolder(Path(cfg.OUTPUT_DIR))
        self._written: dict[str, tuple[float, int]] = {}

    def write(self, *, this_step_only: bool = False) -> None:
        storage = get_event_storage()
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for key, (value, iteration) in storage.latest_with_smoothing_hint(self.cfg.SOLVER.LOG_PERIOD).items():
            latest, wanted = storage.latest()[key], iteration == storage.iter or not this_step_only
            if wanted and math.isfinite(value) and self._written.get(key) != latest:
                self._written[key] = latest
                by_step[min(iteration + 1, self.cfg.SOLVER.MAX_ITER or iteration + 1)][key] = float(value)
        for step, scalars in sorted(by_step.items()):
            self.write_scalars(step, scalars)

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        raise NotImplementedError


class LogWriter(ScalarWriter):
    """A line of text for each logged step."""

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        if "skipped_steps" in scalars:
            shown = [text.format(scalars[key]) for key, text in _SHOWN.items() if key in scalars]
            shown += [f"{timedelta(seconds=scalars['eta_seconds'])} left"] if "eta_seconds" in scalars else []
            heading = f"{phase_at(self.cfg, step)} {step}/{self.cfg.SOLVER.MAX_ITER}"
            logger.info("%s: %s", heading, ", ".join(shown), extra=ROUTINE)


class MetricsWriter(ScalarWriter):
    """JSON lines in metrics.json. It first drops those that a run resumed after `start` steps will write again."""

    def __init__(self, cfg: CfgNode, start: int) -> None:
        super().__init__(cfg)
        file = self.folder.metrics
        lines = file.read_text().splitlines(keepends=True) if file.exists() else []
        write_text(file, "".join(line for line in lines if self._stands(line, start)))

    def _stands(self, line: str, start: int) -> bool:
        try:
            scalars = json.loads(line)
        except ValueError:  # a crash has left half a line
            return False
        period = self.cfg.TEST.EVAL_PERIOD
        evaluates_again = start == self.cfg.SOLVER.MAX_ITER or (period > 0 and start % period == 0)
        scored = "teacher1/AP" in scalars or "pseudo/recall" in scalars
        return line.endswith("\n") and scalars["iteration"] + scored * evaluates_again <= start

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        with self.folder.metrics.open("a") as file:
            file.write(json.dumps({"iteration": step} | dict(sorted(scalars.items()))) + "\n")


class TensorBoardWriter(ScalarWriter):
    """Scalars, images and histograms. It hides what an earlier job logged after step `start`."""

    def __init__(self, cfg: CfgNode, start: int) -> None:
        super().__init__(cfg)
        self._excepthook, threading.excepthook = threading.excepthook, self._unless_tensorboard
        self._board = SummaryWriter(cfg.OUTPUT_DIR, purge_step=start + 1)

    def _unless_tensorboard(self, failure: threading.ExceptHookArgs) -> None:
        """What ends TensorBoard's thread, such as a full disk, is raised again by the next write."""
        if not type(failure.thread).__module__.startswith("tensorboard."):
            self._excepthook(failure)

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        for key, value in scalars.items():
            self._board.add_scalar(key, value, step)
        storage = get_event_storage()
        for name, image, iteration in storage._vis_data:
            self._board.add_image(name, image, iteration + 1)
        for histogram in storage._histograms:
            self._board.add_histogram_raw(**histogram | {"global_step": histogram["global_step"] + 1})
        storage.clear_images()
        storage.clear_histograms()

    def close(self) -> None:
        self._board.close()
        threading.excepthook = self._excepthook  # not after a failure, which the thread may be about to report
