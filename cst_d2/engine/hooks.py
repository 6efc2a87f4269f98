"""The trainer's hooks for logging, diagnostics, checkpoints and stopping. They run on every process."""

import logging
import resource
import sys
import time
from collections import deque
from contextlib import closing
from datetime import timedelta

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter

from cst_d2.config.schedule import burn_in_steps, has_control, phase_at
from cst_d2.engine.writers import ScalarWriter
from cst_d2.evaluation.diagnostics import coupling
from cst_d2.utils.console import progress_bar
from cst_d2.utils.errors import Stopped, UserError

logger = logging.getLogger(__name__)
_VOTE = 0.3  # what each view of the teachers' vote adds to a step, as a share of one in the burn-in
_DROUGHT = 200  # steps without a pseudo-label before the first warning


def _peak_memory_mb(device: torch.device) -> float:
    """That of this process: on its GPU, or else in the host's memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


class ProgressHook(HookBase):
    """Shows the progress bar, and stores `time`, `data_time`, `peak_memory_mb` and `eta_seconds`."""

    def before_train(self) -> None:
        trainer = self.trainer
        self._seconds: deque[float] = deque(maxlen=1000)  # of the latest steps, without checkpoints and evaluations
        self._logged = trainer.step, trainer.data_seconds
        self._bar = progress_bar()
        self._task = self._bar.add_task("", total=trainer.max_iter, completed=trainer.step, status="")
        if comm.is_main_process():
            trainer.cleanup.enter_context(self._bar)

    def before_step(self) -> None:
        self._began = time.monotonic()

    def after_step(self) -> None:
        trainer, step, storage = self.trainer, self.trainer.step, self.trainer.storage
        # Steps get slower after the burn-in, and the first of each phase also fills a cache.
        if step - burn_in_steps(trainer.cfg) in (1, 2) or step == trainer.start_iter + 2:
            self._seconds.clear()
        self._seconds.append(time.monotonic() - self._began)
        left = self._seconds_left()
        loss = f", loss {latest[0]:.2f}" if (latest := storage.latest().get("loss/labeled")) else ""
        status = f"{timedelta(seconds=left)} left{loss}"
        self._bar.update(self._task, description=phase_at(trainer.cfg, step), completed=step, status=status)
        storage.put_scalar("time", self._seconds[-1])  # smoothed, as Detectron2's IterationTimer stores it
        if trainer.log_due:
            waited = (trainer.data_seconds - self._logged[1]) / (step - self._logged[0])
            self._logged = step, trainer.data_seconds
            memory = _peak_memory_mb(trainer.device)
            storage.put_scalars(data_time=waited, peak_memory_mb=memory, eta_seconds=left, smoothing_hint=False)

    def _seconds_left(self) -> int:
        cfg, step, burn_in = self.trainer.cfg, self.trainer.step, burn_in_steps(self.trainer.cfg)
        solver, views = cfg.SOLVER, 2 if cfg.INPUT.WEAK_LABELED_VIEW and not cfg.INPUT.CACHE.MEGABYTES else 1
        steps = solver.MAX_ITER - step
        if step <= burn_in:  # an image costs a student three times what it costs a teacher
            dearer = 4 * solver.IMG_PER_BATCH_UNLABEL / (3 * views * solver.IMG_PER_BATCH_LABEL)
            dearer += has_control(cfg) + _VOTE * len(cfg.SEMISUPNET.VOTE_ZOOMS) * bool(cfg.INPUT.CACHE.MEGABYTES)
            steps += (solver.MAX_ITER - burn_in) * dearer
        return round(steps * sum(self._seconds) / len(self._seconds))


class LossHook(HookBase):
    """Stores the mean losses, pseudo-label counts and learning rate. Ends a run that has diverged."""

    def before_train(self) -> None:
        self._dry_since, self._patience = max(self.trainer.step, burn_in_steps(self.trainer.cfg)), _DROUGHT
        self._skipped = 0.0

    def after_step(self) -> None:
        trainer, optimizer = self.trainer, self.trainer.student_optimizer
        if not trainer.log_due:
            return
        scalars = trainer.losses.means() | {"lr": optimizer.lr, "skipped_steps": optimizer.skipped.item()}
        if optimizer.scaler.is_enabled():
            scalars["loss_scale"] = optimizer.scaler.get_scale()
        trainer.write_scalars(scalars)
        if comm.is_main_process():
            self._warn(trainer.step, scalars)
        if (failed := int(optimizer.skipped_in_a_row)) >= trainer.cfg.SOLVER.MAX_SKIPPED_STEPS:
            raise UserError(
                f"Training diverged: the gradient was not finite in the {failed} steps up to step {trainer.step}. "
                "None of them was applied, and the checkpoints are intact. "
                "Lower SOLVER.BASE_LR or SEMISUPNET.UNSUP_LOSS_WEIGHT, or set SOLVER.CLIP_GRADIENTS.ENABLED True."
            )

    def _warn(self, step: int, scalars: dict[str, float]) -> None:
        if scalars["skipped_steps"] > self._skipped:
            self._skipped = scalars["skipped_steps"]
            logger.warning("%d updates so far were skipped because their gradient was not finite.", self._skipped)
        if scalars.get("pseudo/per_image"):
            self._dry_since, self._patience = step, _DROUGHT
        elif (dry := step - self._dry_since) >= self._patience or (dry > 0 and self.trainer.finished):
            self._patience *= 4
            logger.warning(
                "No box has scored above SEMISUPNET.BBOX_THRESHOLD (%g) for %d steps, so the unlabelled images "
                "teach only background. Lengthen SEMISUPNET.BURN_UP_STEP or lower the threshold.",
                self.trainer.cfg.SEMISUPNET.BBOX_THRESHOLD,
                dry,
            )


class CouplingHook(HookBase):
    """Every SOLVER.PROBE_PERIOD steps of self-training, stores how far teachers and students differ."""

    def after_step(self) -> None:
        trainer = self.trainer
        if comm.is_main_process() and trainer.self_training and trainer.every(trainer.cfg.SOLVER.PROBE_PERIOD):
            trainer.write_scalars(coupling(trainer.cfg, trainer.model, trainer.data.unlabeled))


class CheckpointHook(HookBase):
    """Saves every SOLVER.CHECKPOINT_PERIOD steps, before each evaluation, and after the last step."""

    def after_step(self) -> None:
        trainer = self.trainer
        if trainer.every(trainer.cfg.SOLVER.CHECKPOINT_PERIOD) or trainer.evaluation_due or trainer.finished:
            trainer.save_checkpoint()


class WriterHook(HookBase):
    """Calls the writers of `build_writers` on the first process, once the other hooks have stored a step's figures."""

    def __init__(self) -> None:
        self._writers: list[EventWriter] = []

    def open(self) -> None:
        if comm.is_main_process():
            self._writers = [self.trainer.cleanup.enter_context(closing(each)) for each in self.trainer.build_writers()]

    def flush(self) -> None:
        for writer in self._writers:
            if isinstance(writer, ScalarWriter):
                writer.write(this_step_only=True)

    def after_step(self) -> None:
        if self.trainer.log_due or self.trainer.evaluation_due:
            self.after_train()

    def after_train(self) -> None:
        for writer in self._writers:
            writer.write()


class StopHook(HookBase):
    """After SIGTERM or Ctrl-C on any process, saves the step and ends the run."""

    def after_step(self) -> None:
        trainer = self.trainer
        if trainer.stop.agreed():
            trainer.save_checkpoint()
            raise Stopped(trainer.stop.agreed(), trainer.step)  # no process leaves before the checkpoint is whole
