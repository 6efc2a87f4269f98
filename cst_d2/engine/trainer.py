"""The trainer: Detectron2's `TrainerBase` around the cycle. `Trainer.run_step` is one turn of Algorithm 1's loop."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.engine import HookBase, TrainerBase
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, EventWriter
from torch import nn

from cst_d2.config.schedule import burn_in_steps, has_control
from cst_d2.data.loader import Batch
from cst_d2.data.splits import TrainingData
from cst_d2.engine.evaluation import EvaluationHook
from cst_d2.engine.failures import explaining_failures
from cst_d2.engine.hooks import CheckpointHook, CouplingHook, LossHook, ProgressHook, StopHook, WriterHook
from cst_d2.engine.losses import LossMeter
from cst_d2.engine.recipes import build_recipe
from cst_d2.engine.startup import load_run_data, record_start, refuse_overwriting
from cst_d2.engine.stopping import StopRequest
from cst_d2.engine.timeouts import fit_timeouts
from cst_d2.engine.trackers import TRACKERS
from cst_d2.engine.writers import LogWriter, MetricsWriter, TensorBoardWriter
from cst_d2.evaluation.diagnostics import Audit
from cst_d2.evaluation.evaluate import Evaluation, Evaluators
from cst_d2.evaluation.scores import Results, format_results
from cst_d2.modeling.compiling import compiling
from cst_d2.runs.changes import network_settings
from cst_d2.runs.checkpointer import Checkpointer
from cst_d2.runs.folder import RunFolder
from cst_d2.runs.pretrained import record_revisions
from cst_d2.runs.weight_files import read_weights
from cst_d2.runs.weights import initialize
from cst_d2.semisup.control import Control
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.semisup.networks import RunNetworks
from cst_d2.semisup.terms import LabeledViews, LossTerm
from cst_d2.solver.build import build_optimizer
from cst_d2.solver.optimizer import StudentOptimizer
from cst_d2.solver.precision import Precision
from cst_d2.structures.dataset import Dataset
from cst_d2.tiling.cutting import TiledData
from cst_d2.utils.console import logging_to_console, logging_to_file
from cst_d2.utils.errors import UserError
from cst_d2.utils.locking import locked

logger = logging.getLogger(__name__)


class Trainer(TrainerBase):
    """Trains the students through the burn-in and then in the cycle. `cst_d2.CycleTrainer` adds the report to it.

    Every process builds a trainer and makes the same calls.

    Args:
        cfg: The run's config.
        data: The training images. By default those that `cfg` names are read and checked, with its test sets.
        test_sets: With `data`, the sets to evaluate on. The first chooses the best checkpoint.

    Attributes:
        iter: Detectron2's iteration, counted from 0.
        step: The number of steps done. In a hook's `after_step` it is `iter + 1`.
        model: The cycle, with its `students` and `teachers`.
        control: The pairs that see no unlabelled image. It is empty without SEMISUPNET.CONTROL.
        recipe: Supplies the batches and their pseudo-labels.
        networks: Both models and the class quota, as checkpoints hold them.
        data: The training images, with tiles in place of the large ones.
        whole_images: The training images without tiles.
        data_seconds: The time spent waiting for micro-batches.
        cleanup: Hooks may add to it what must be closed when training ends, however it ends.
    """

    def __init__(self, cfg: CfgNode, data: TrainingData | None = None, test_sets: Sequence[Dataset] = ()) -> None:
        super().__init__()
        if data is None:
            cfg, data, test_sets = load_run_data(cfg)
        self.cfg = cfg
        self._tiled = TiledData(cfg, data)
        self.data = self._tiled.data
        self.whole_images = self._tiled.untiled
        self.test_sets = list(test_sets)
        self.folder = RunFolder(Path(cfg.OUTPUT_DIR))
        self.device = torch.device(cfg.MODEL.DEVICE)
        self.step = 0
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.data_seconds = 0.0
        self.cleanup = ExitStack()
        self._has_weights = False
        self._timeout = fit_timeouts(self.test_sets)
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK

        with explaining_failures(cfg):
            self.model: CycleSelfTraining = build_model(cfg).train()
            self.control = Control(list(self.model.students) if has_control(cfg) else [], self.model.ema)
            self.recipe = build_recipe(cfg, self.model, self.data, Precision.from_config(cfg))
            self.networks = RunNetworks(self.model, self.control, self.recipe.quota)
            pairs = self.networks.all_pairs()
            all_students = [*self.model.students, *self.control.students]
            self.student_optimizer = StudentOptimizer(cfg, all_students, lambda: self.build_optimizer(cfg, pairs))
        self.optimizer = self.student_optimizer.optimizer
        self.scheduler = self.student_optimizer.scheduler
        self.run_checkpointer = Checkpointer(
            self.folder, self.networks, self.student_optimizer, data.classes, network_settings(cfg)
        )
        self.losses = LossMeter(data.classes)
        self._writer_hook = WriterHook()
        self.register_hooks([*self.recipe.hooks, *self.build_hooks(), self._writer_hook, StopHook()])

    # One step

    def run_step(self, batches: Iterable[Batch] | None = None) -> None:
        """Makes one update from this process's micro-batches, which by default are the loader's next."""
        optimizer = self.student_optimizer
        for batch, is_last in _marking_last(self._timed(batches)):
            torch.manual_seed(batch.seed)
            with optimizer.precision.autocast(), compiling(self.cfg.SOLVER.COMPILE):
                self._accumulate_gradients(batch.to(self.device), is_last=is_last)
        optimizer.finish_all_reduce()
        self.control.complete_gradients()
        optimizer.step(self.step)  # line 16 of Algorithm 1

        self.step += 1
        self.losses.finish_step()
        self.recipe.finish_step(self.step)
        self.model.update_teachers(self.step)  # line 17
        self.control.update_teachers(self.step)

    def _accumulate_gradients(self, batch: Batch, *, is_last: bool) -> None:
        """Runs lines 4 to 15 of Algorithm 1 on one micro-batch. In the burn-in it has no unlabelled images."""
        in_burn_in = not batch.strong
        labeled = LabeledViews.from_batch(batch, self.model.stem)
        self._backward(self.model.supervised_losses(labeled), completes_gradient=is_last and in_burn_in)
        self._backward(self.control.supervised_losses(labeled, in_burn_in=in_burn_in), completes_gradient=False)
        del labeled  # frees the frozen part's output
        if in_burn_in:
            return
        pseudo_labels = self.recipe.pseudo_labels(batch)
        self.losses.add_labels(pseudo_labels, batch.targets)
        self._backward(self.model.unsupervised_losses(batch, pseudo_labels), completes_gradient=is_last)

    def _backward(self, terms: Iterable[LossTerm], *, completes_gradient: bool) -> None:
        for term in terms:
            self.student_optimizer.backward(term.total())
            self.losses.add(term)
            if completes_gradient:  # the processes sum it while the next student's is computed
                self.student_optimizer.start_all_reduce(term.student)

    def _timed(self, batches: Iterable[Batch] | None) -> Iterator[Batch]:
        asked_at = time.monotonic()
        for batch in next(self._steps) if batches is None else batches:
            self.data_seconds += time.monotonic() - asked_at
            yield batch
            asked_at = time.monotonic()

    # The whole run

    def resume_or_load(self, resume: bool = True) -> None:
        """Loads the latest checkpoint in OUTPUT_DIR, if `resume` is set and there is one, and otherwise MODEL.WEIGHTS.

        Raises:
            UserError: If OUTPUT_DIR holds a run and `resume` is not set, or if that run does not fit the config.
        """
        cfg = self.cfg
        if not resume:
            refuse_overwriting(self.folder)
        with explaining_failures(cfg):
            resumed_step = self.run_checkpointer.resume()
        self.step = self.iter = self.start_iter = resumed_step or 0
        if len(set(comm.all_gather(self.step))) > 1:
            raise UserError(f"The machines find different checkpoints in {cfg.OUTPUT_DIR}; it must be a shared folder.")
        if self.step > self.max_iter:
            raise UserError(f"{cfg.OUTPUT_DIR} is at step {self.step}, past SOLVER.MAX_ITER {self.max_iter}.")

        if resumed_step is not None:
            logger.info("Resuming after step %d.", self.step)
        elif cfg.MODEL.WEIGHTS:
            initialize(cfg, self.model.students, read_weights(cfg.MODEL.WEIGHTS), self.data.classes)
            self.model.update_teachers(steps_done=0)
            self.control.copy_originals()
        if self.recipe.quota:
            self.recipe.quota.set_labeled(self.data.labeled)
        self.networks.stem.keep_outputs(cfg.TEST.CACHE_MEGABYTES)
        self._has_weights = True

    def train(self) -> Results:
        """Trains up to SOLVER.MAX_ITER. Returns the content of results.json on the first process, and {} on others."""
        if not self._has_weights:
            self.resume_or_load(resume=False)
        is_main = comm.is_main_process()
        with explaining_failures(self.cfg), ExitStack() as stack:
            stack.enter_context(logging_to_console(logging.INFO if is_main else logging.WARNING))
            self._steps = iter(self.build_train_loader(self.cfg))
            if is_main:
                stack.enter_context(locked(self.folder.path, "training"))
                self.run_checkpointer.settle(self.step, final=self.finished)
                record_start(self.folder, self.cfg, self.whole_images, self.test_sets, resumed=self.step > 0)
                stack.enter_context(logging_to_file(self.folder.log))
            comm.synchronize()
            self._log_plan()
            stack.enter_context(self._tiled.written())
            self._loop()
            return self.conclude() if is_main else {}

    def _loop(self) -> None:
        """Stands in for `TrainerBase.train`, which logs a traceback for a user's mistake and counts a step too many."""
        if self.run_checkpointer.hook_states:
            self.load_state_dict({"iteration": self.iter, "hooks": self.run_checkpointer.hook_states})
        self.stop = StopRequest(self._timeout)
        with self.stop.deferred(), EventStorage(max(self.step - 1, 0)) as self.storage, self.cleanup:
            if hasattr(self._steps, "close"):
                self.cleanup.callback(self._steps.close)
            self._writer_hook.open()
            try:
                self.before_train()
                if self.step == 0 and comm.is_main_process():  # by now the hooks have downloaded their models too
                    record_revisions(self.folder, self.cfg)
                while self.iter < self.max_iter:
                    self.before_step()
                    self.run_step()
                    self.after_step()
                    self.iter += 1
            finally:
                self.after_train()

    def _log_plan(self) -> None:
        data = self.whole_images
        labeled = f"{len(data.labeled):,} labelled"
        if data.model_labeled:
            labeled += f", {len(data.model_labeled):,} model-labelled"
        images = f"{labeled} and {len(data.unlabeled):,} unlabelled images"
        steps = f"{self.max_iter:,} steps, {burn_in_steps(self.cfg):,} of them on labelled images alone"
        logger.info("%s, %d classes. %s.", images, len(data.classes), steps)
        dtype = str(self.student_optimizer.precision.dtype).removeprefix("torch.")
        logger.info("Device: %s, %s. Processes: %d.", self.device, dtype, comm.get_world_size())

    # For subclasses to override

    def build_hooks(self) -> list[HookBase]:
        """Returns the hooks in the order in which they run. The trainer adds those for the writers and for signals."""
        return [ProgressHook(), LossHook(), CouplingHook(), CheckpointHook(), EvaluationHook()]

    def build_writers(self) -> list[EventWriter]:
        """Returns the writers of the run's figures. It is called on the first process when training starts."""
        trackers = [TRACKERS[name](self.cfg) for name in self.cfg.TRACKERS]
        metrics = MetricsWriter(self.cfg, self.start_iter)
        return [metrics, TensorBoardWriter(self.cfg, self.start_iter), *trackers, LogWriter(self.cfg)]

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> Evaluators:
        """Returns a `DatasetEvaluator`, or a list of them, to run beside the project's own scores."""
        return []

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.ModuleDict) -> torch.optim.Optimizer:
        """Returns one optimiser for `model.students`, which here include the students of the control.

        The trainer applies the schedule and the gradient clipping.
        """
        return build_optimizer(cfg, model["students"])

    def build_train_loader(self, cfg: CfgNode) -> Iterable[Iterable[Batch]]:
        """Returns this process's micro-batches for each step from `start_iter` on. It is called as training starts."""
        return self.recipe.steps(self.start_iter)

    def after_results(self, evaluation: Evaluation, audit: Audit | None) -> None:
        """Is called on the first process whenever results.json has been written. It does nothing by default.

        Args:
            evaluation: That of the first test set. The teachers still have the weights that it is of.
            audit: How good their pseudo-labels are, or None in the burn-in.
        """

    def conclude(self) -> Results:
        """Logs and returns the content of results.json. It is called on the first process after the last step."""
        results = self.folder.read_results()
        if results:
            figures = results["teacher1"]
            heading = f"The {self.cfg.TEST.RESULT} checkpoint, of step {figures['step']}, on {figures['images']} images"
            logger.info("%s:\n%s", heading, format_results(results))
        return results

    # For hooks

    def register_hooks(self, hooks: Sequence[HookBase | None]) -> None:
        """Adds hooks. They run after the earlier ones, but before a step's figures are written or a signal obeyed."""
        super().register_hooks(hooks)
        self._hooks.sort(key=lambda hook: isinstance(hook, WriterHook | StopHook))

    @cached_property
    def checkpointer(self) -> DetectionCheckpointer:
        """A checkpointer for Detectron2's hooks. It saves into hooks/, since its files would replace the run's own."""
        folder = self.folder.path / "hooks"
        folder.mkdir(parents=True, exist_ok=True)
        return DetectionCheckpointer(self.networks, str(folder))

    @property
    def finished(self) -> bool:
        """Whether all steps are done."""
        return self.step == self.max_iter

    @property
    def self_training(self) -> bool:
        """Whether the last step used unlabelled images."""
        return self.step > burn_in_steps(self.cfg)

    @property
    def log_due(self) -> bool:
        """Whether the last step's figures are logged: periodically, and at the end of the burn-in and of the run."""
        return self.every(self.cfg.SOLVER.LOG_PERIOD) or self.finished or self.step == burn_in_steps(self.cfg)

    @property
    def evaluation_due(self) -> bool:
        """Whether the teachers are evaluated after the last step."""
        return bool(self.test_sets) and (self.finished or self.every(self.cfg.TEST.EVAL_PERIOD))

    def every(self, period: int) -> bool:
        """Says whether the steps done are a multiple of `period`. A period of 0 never comes."""
        return period > 0 and self.step > 0 and self.step % period == 0

    def write_scalars(self, scalars: dict[str, Any]) -> None:
        """Puts unsmoothed scalars into the storage and writes them at once, so that a crash cannot lose them."""
        for key, value in scalars.items():
            self.storage.put_scalar(key, value, smoothing_hint=False)
        self._writer_hook.flush()

    def save_checkpoint(self) -> None:
        """Saves all that is needed to resume after the present step. Only the first process writes."""
        if comm.is_main_process():
            self.run_checkpointer.hook_states = self.state_dict().get("hooks", {})
            self.run_checkpointer.save(self.step, final=self.finished)


def _marking_last(batches: Iterable[Batch]) -> Iterator[tuple[Batch, bool]]:
    """Yields each batch, and whether it is the last."""
    for batch, next_batch in pairwise(chain(batches, [None])):
        assert batch is not None
        yield batch, next_batch is None
