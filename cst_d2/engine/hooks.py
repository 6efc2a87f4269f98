"""The trainer's hooks for logging, diagnostics, checkpoints and stopping. They run on every process."""

import logging
import time
from collections import deque
from contextlib import closing
from datetime import timedelta

import psutil
import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter

from cst_d2.config.schedule import burn_in_steps, has_control, phase_at
from cst_d2.engine.starvation import StarvationWatch
from cst_d2.engine.writers import ScalarWriter
from cst_d2.evaluation.diagnostics import coupling
from cst_d2.utils.console import progress_bar
from cst_d2.utils.errors import Stopped, UserError

logger = logging.getLogger(__name__)


class ProgressHook(HookBase):
    """Shows the progress bar, and stores `time`, `data_time`, `peak_memory_mb` and `eta_seconds`."""

    def before_train(self) -> None:
        """Opens the progress bar."""
        trainer = self.trainer
        self._step_seconds: deque[float] = deque(maxlen=1000)  # of the latest steps, without saving and evaluating
        self._logged_step = trainer.step
        self._logged_data_seconds = trainer.data_seconds
        self._process = psutil.Process()
        self._peak_resident_bytes = 0
        self._bar = progress_bar()
        self._task = self._bar.add_task("", total=trainer.max_iter, completed=trainer.step, status="")
        if comm.is_main_process():
            trainer.cleanup.enter_context(self._bar)

    def before_step(self) -> None:
        """Starts the step's clock."""
        self._step_began = time.monotonic()

    def after_step(self) -> None:
        """Moves the bar on, and stores the figures."""
        trainer = self.trainer
        # Steps get slower after the burn-in, and the first of each phase also fills a cache.
        if trainer.step - burn_in_steps(trainer.cfg) in (1, 2) or trainer.step == trainer.start_iter + 2:
            self._step_seconds.clear()
        self._step_seconds.append(time.monotonic() - self._step_began)
        self._peak_resident_bytes = max(self._peak_resident_bytes, self._process.memory_info().rss)
        seconds_left = self._seconds_left()
        self._update_bar(seconds_left)

        trainer.storage.put_scalar("time", self._step_seconds[-1])  # smoothed, as Detectron2's IterationTimer has it
        if trainer.log_due:
            data_time = (trainer.data_seconds - self._logged_data_seconds) / (trainer.step - self._logged_step)
            self._logged_step = trainer.step
            self._logged_data_seconds = trainer.data_seconds
            trainer.storage.put_scalars(
                data_time=data_time,
                peak_memory_mb=self._peak_memory_mb(),
                eta_seconds=seconds_left,
                smoothing_hint=False,
            )

    def _update_bar(self, seconds_left: int) -> None:
        trainer = self.trainer
        status = f"{timedelta(seconds=seconds_left)} left"
        latest = trainer.storage.latest()
        if "loss/labeled" in latest:
            loss, _iteration = latest["loss/labeled"]
            status += f", loss {loss:.2f}"
        phase = phase_at(trainer.cfg, trainer.step)
        self._bar.update(self._task, description=phase, completed=trainer.step, status=status)

    def _seconds_left(self) -> int:
        trainer = self.trainer
        burn_in = burn_in_steps(trainer.cfg)
        steps_left = trainer.max_iter - trainer.step
        if trainer.step <= burn_in < trainer.max_iter:  # no step of self-training has been timed yet
            control_cost = 1 if has_control(trainer.cfg) else 0
            steps_left += (trainer.max_iter - burn_in) * (trainer.recipe.self_training_cost() + control_cost)
        return round(steps_left * sum(self._step_seconds) / len(self._step_seconds))

    def _peak_memory_mb(self) -> float:
        """Returns this process's peak on its GPU, or else the most host memory that it has held after any step."""
        if self.trainer.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.trainer.device) / 2**20
        return self._peak_resident_bytes / 2**20


class LossHook(HookBase):
    """Stores the mean losses, box counts and learning rate. It warns of a starved run, and ends one that diverges."""

    def before_train(self) -> None:
        """Starts to watch the number of pseudo-labels."""
        trainer = self.trainer
        self._starvation = StarvationWatch(trainer.cfg, trainer.model.teachers[0], trainer.data)
        self._reported_skips = 0.0

    def after_step(self) -> None:
        """Writes the figures if that is due. Only then does it wait for a GPU."""
        trainer = self.trainer
        if not trainer.log_due:
            return
        optimizer = trainer.student_optimizer
        scalars = trainer.losses.means() | {"lr": optimizer.lr, "skipped_steps": optimizer.skipped.item()}
        if optimizer.scaler.is_enabled():
            scalars["loss_scale"] = optimizer.scaler.get_scale()
        if comm.is_main_process() and "pseudo/per_image" in scalars:
            scalars |= self._starvation.judge(trainer.step, scalars)
        trainer.write_scalars(scalars)
        if comm.is_main_process():
            self._warn_of_skips(scalars["skipped_steps"])

        failed_steps = int(optimizer.skipped_in_a_row)
        if failed_steps >= trainer.cfg.SOLVER.MAX_SKIPPED_STEPS:
            raise UserError(
                f"Training diverged: the gradient was not finite in the {failed_steps} steps up to step "
                f"{trainer.step}. None of them was applied, and the checkpoints are intact. "
                "Lower SOLVER.BASE_LR or SEMISUPNET.UNSUP_LOSS_WEIGHT, or set SOLVER.CLIP_GRADIENTS.ENABLED True."
            )

    def _warn_of_skips(self, skipped_steps: float) -> None:
        if skipped_steps > self._reported_skips:
            self._reported_skips = skipped_steps
            logger.warning("%d updates so far were skipped because their gradient was not finite.", skipped_steps)


class CouplingHook(HookBase):
    """Stores how far teachers and students differ, as in the paper's Figures 1 and 5."""

    def after_step(self) -> None:
        """Measures every SOLVER.PROBE_PERIOD steps of self-training."""
        trainer = self.trainer
        if comm.is_main_process() and trainer.self_training and trainer.every(trainer.cfg.SOLVER.PROBE_PERIOD):
            trainer.write_scalars(coupling(trainer.cfg, trainer.model, trainer.data.unlabeled))


class CheckpointHook(HookBase):
    """Saves the checkpoints from which a run is resumed."""

    def after_step(self) -> None:
        """Saves every SOLVER.CHECKPOINT_PERIOD steps, before each evaluation, and after the last step."""
        trainer = self.trainer
        if trainer.every(trainer.cfg.SOLVER.CHECKPOINT_PERIOD) or trainer.evaluation_due or trainer.finished:
            trainer.save_checkpoint()


class WriterHook(HookBase):
    """Calls the writers of `build_writers` on the first process, once the other hooks have stored a step's figures."""

    def __init__(self) -> None:
        self._writers: list[EventWriter] = []

    def open(self) -> None:
        """Builds the writers, before any hook's `before_train`. They are closed when training ends."""
        if comm.is_main_process():
            for writer in self.trainer.build_writers():
                self._writers.append(self.trainer.cleanup.enter_context(closing(writer)))

    def flush(self) -> None:
        """Writes what this step has stored so far, with those writers that may be called several times in a step."""
        for writer in self._writers:
            if isinstance(writer, ScalarWriter):
                writer.write(this_step_only=True)

    def after_step(self) -> None:
        """Writes the figures of a step that is logged or evaluated."""
        if self.trainer.log_due or self.trainer.evaluation_due:
            self._write()

    def after_train(self) -> None:
        """Writes what is left."""
        self._write()

    def _write(self) -> None:
        for writer in self._writers:
            writer.write()


class StopHook(HookBase):
    """Ends the run after SIGTERM or Ctrl-C on any process."""

    def after_step(self) -> None:
        """Saves the step and raises `Stopped`, if a signal has come."""
        trainer = self.trainer
        if trainer.stop.agreed():
            trainer.save_checkpoint()
            signal_number = trainer.stop.agreed()  # no process leaves before the checkpoint is whole
            raise Stopped(signal_number, trainer.step)
