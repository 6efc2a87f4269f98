"""The trainer: Detectron2's `TrainerBase` around the cycle."""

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

from cst_d2.config.schedule import burn_in_steps
from cst_d2.data.loader import Batch, MicroBatches, load_steps
from cst_d2.data.splits import TrainingData
from cst_d2.engine.evaluation import EvaluationHook
from cst_d2.engine.hooks import CheckpointHook, CouplingHook, LossHook, ProgressHook, StopHook, WriterHook
from cst_d2.engine.losses import LossMeter
from cst_d2.engine.runs import explaining_failures, load_run_data, record_start, refuse_overwriting
from cst_d2.engine.stopping import StopRequest
from cst_d2.engine.trackers import TRACKERS
from cst_d2.engine.voting import VotingHook
from cst_d2.engine.writers import LogWriter, MetricsWriter, TensorBoardWriter
from cst_d2.evaluation.diagnostics import Audit
from cst_d2.evaluation.evaluate import Evaluation, Evaluators
from cst_d2.evaluation.scores import Results, format_results
from cst_d2.inference.encoding import Encoder
from cst_d2.modeling.compiling import compiling
from cst_d2.report import write_report
from cst_d2.report.evidence import save_evidence
from cst_d2.report.record import Record
from cst_d2.report.verdict import judge
from cst_d2.runs.changes import network_settings
from cst_d2.runs.checkpointer import Checkpointer
from cst_d2.runs.folder import RunFolder
from cst_d2.runs.weight_files import read_weights
from cst_d2.runs.weights import initialize
from cst_d2.semisup.cached.view_cache import CachedBatches
from cst_d2.semisup.cached.votes import Voter
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.solver.optimizer import StudentOptimizer, build_optimizer
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.features import Features
from cst_d2.tiling.cutting import TiledData
from cst_d2.utils.console import logging_to_console, logging_to_file
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import keep_freed_memory
from cst_d2.utils.locking import locked

logger = logging.getLogger(__name__)


class CycleTrainer(TrainerBase):
    """Burn-in, the copy to the teachers, then the cycle. Every process builds one and makes the same calls.

    `iter` counts from 0, as in Detectron2. `step` is the number of steps done: in `after_step` it is `iter + 1`.
    """

    def __init__(self, cfg: CfgNode, data: TrainingData | None = None, test_sets: Sequence[Dataset] = ()) -> None:
        """Reads and checks the data that `cfg` names, unless `data` is given, and builds the networks."""
        super().__init__()
        if data is None:
            cfg, data, test_sets = load_run_data(cfg)
        self._tiled = TiledData(cfg, data)
        self.cfg, self.data, self.test_sets = cfg, self._tiled.data, list(test_sets)
        self.folder, self.device = RunFolder(Path(cfg.OUTPUT_DIR)), torch.device(cfg.MODEL.DEVICE)
        self.step, self.max_iter = 0, cfg.SOLVER.MAX_ITER
        self.data_seconds = 0.0  # spent waiting for micro-batches
        self.cleanup = ExitStack()  # hooks may add what must be closed when training ends, however it ends
        self._loaded = False
        if self.device.type == "cpu":
            keep_freed_memory()
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
        with explaining_failures(cfg):
            self.model: CycleSelfTraining = build_model(cfg).train()
            self.student_optimizer = StudentOptimizer(
                cfg, list(self.model.trained), lambda: self.build_optimizer(cfg, self.model)
            )
        self.optimizer, self.scheduler = self.student_optimizer.optimizer, self.student_optimizer.scheduler
        self.run_checkpointer = Checkpointer(
            self.folder, self.model, self.student_optimizer, data.classes, network_settings(cfg)
        )
        self.losses = LossMeter(data.classes)
        self._writer_hook = WriterHook()
        self._encoder = Encoder(self.device, amp=cfg.SOLVER.AMP.ENABLED)
        self._voting = VotingHook(Voter(cfg, self.model, self.data.labeled, self._encode))
        voting = cfg.INPUT.CACHE.MEGABYTES and burn_in_steps(cfg) < self.max_iter
        self.register_hooks([self._voting if voting else None, *self.build_hooks(), self._writer_hook, StopHook()])

    def build_hooks(self) -> list[HookBase]:
        """In the order in which they run. The trainer adds those for the writers and for signals."""
        return [ProgressHook(), LossHook(), CouplingHook(), CheckpointHook(), EvaluationHook()]

    def build_writers(self) -> list[EventWriter]:
        """Called on the first process when training starts."""
        trackers = [TRACKERS[name](self.cfg) for name in self.cfg.TRACKERS]
        start = self.start_iter
        return [MetricsWriter(self.cfg, start), TensorBoardWriter(self.cfg, start), *trackers, LogWriter(self.cfg)]

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> Evaluators:
        """A `DatasetEvaluator`, or a list of them, to run beside the `ScoreEvaluator` that every run needs."""
        return []

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: CycleSelfTraining) -> torch.optim.Optimizer:
        """One optimiser for `model.trained`: the students, and those of the control.

        The trainer applies the schedule and the gradient clipping.
        """
        return build_optimizer(cfg, model.trained)

    def build_train_loader(self, cfg: CfgNode) -> Iterable[Iterable[Batch]]:
        """For each step from `self.start_iter` on, this process's micro-batches. Called when training starts."""
        rank, processes = comm.get_rank(), comm.get_world_size()
        if not cfg.INPUT.CACHE.MEGABYTES:
            return load_steps(cfg, MicroBatches(cfg, self.data, processes), self.start_iter, rank, processes)
        if not (self.model.stem.is_shared() and self.model.students[0].frozen_modules()):
            raise UserError("INPUT.CACHE.MEGABYTES needs a frozen part that all networks share. Set it to 0.")
        dtype = self.student_optimizer.dtype or torch.float32
        batches = CachedBatches(cfg, self.data, self._encode, self._voting, dtype, processes)
        return batches.steps(self.start_iter, rank, processes)

    def _encode(self, images: list[torch.Tensor]) -> Features:
        with torch.autocast(self.device.type, enabled=False), self._encoder.kernels:
            return self.model.students[0].run_stem([image.to(self.device, non_blocking=True) for image in images])

    def register_hooks(self, hooks: Sequence[HookBase | None]) -> None:
        """They run after those registered before, but before a step's figures are written or a signal is obeyed."""
        super().register_hooks(hooks)
        self._hooks.sort(key=lambda hook: isinstance(hook, WriterHook | StopHook))

    @cached_property
    def checkpointer(self) -> DetectionCheckpointer:
        """For Detectron2's checkpoint hooks. It saves into hooks/, since their names would replace the run's files."""
        (folder := self.folder.path / "hooks").mkdir(parents=True, exist_ok=True)
        return DetectionCheckpointer(self.model, str(folder))

    def resume_or_load(self, resume: bool = True) -> None:
        """Go on from the latest checkpoint in OUTPUT_DIR, if `resume` and there is one. Else load MODEL.WEIGHTS."""
        cfg, classes = self.cfg, self.data.classes
        if not resume:
            refuse_overwriting(self.folder)
        with explaining_failures(cfg):
            resumed = self.run_checkpointer.resume()
        if self.model.quota:
            self.model.quota.set_labeled(self.data.labeled)
        self.step = self.iter = self.start_iter = resumed or 0
        if len(set(comm.all_gather(self.step))) > 1:
            raise UserError(f"The machines find different checkpoints in {cfg.OUTPUT_DIR}; it must be a shared folder.")
        if self.step > self.max_iter:
            raise UserError(f"{cfg.OUTPUT_DIR} is at step {self.step}, past SOLVER.MAX_ITER {self.max_iter}.")
        if resumed is not None:
            logger.info("Resuming after step %d.", self.step)
        elif cfg.MODEL.WEIGHTS:
            initialize(cfg, self.model.students, read_weights(cfg.MODEL.WEIGHTS), classes)
            self.model.copy_students()
        self.model.stem.keep_outputs(cfg.TEST.CACHE_MEGABYTES)
        self._loaded = True

    def train(self) -> Results:
        """Train to SOLVER.MAX_ITER and write the report. The first process gets the content of results.json."""
        if not self._loaded:
            self.resume_or_load(resume=False)
        main = comm.is_main_process()
        with explaining_failures(self.cfg), ExitStack() as stack:
            stack.enter_context(logging_to_console(logging.INFO if main else logging.WARNING))
            self._steps = iter(self.build_train_loader(self.cfg))
            if main:
                stack.enter_context(locked(self.folder.path, "training"))
                self.run_checkpointer.settle(self.step, final=self.finished)
                record_start(self.folder, self.cfg, self._tiled.given, self.test_sets, resumed=self.step > 0)
                stack.enter_context(logging_to_file(self.folder.log))
            comm.synchronize()
            self._log_plan()
            stack.enter_context(self._tiled.written())
            self._loop()
            return self._conclude() if main else {}

    def _loop(self) -> None:
        """`TrainerBase.train`, which would print a traceback for a user's mistake and count a step too many."""
        if states := self.run_checkpointer.hook_states:
            self.load_state_dict({"iteration": self.iter, "hooks": states})
        self.stop = StopRequest()
        with self.stop.deferred(), EventStorage(max(self.step - 1, 0)) as self.storage, self.cleanup:
            if hasattr(self._steps, "close"):
                self.cleanup.callback(self._steps.close)
            self._writer_hook.open()
            try:
                self.before_train()
                while self.iter < self.max_iter:
                    self.before_step()
                    self.run_step()
                    self.after_step()
                    self.iter += 1
            finally:
                self.after_train()

    def run_step(self, batches: Iterable[Batch] | None = None) -> None:
        """One update from this process's micro-batches, which are by default the loader's next."""
        optimizer = self.student_optimizer
        for batch, following in pairwise(chain(self._timed(batches), [None])):
            assert batch is not None
            torch.manual_seed(batch.seed)
            finished = None if following else optimizer.start_all_reduce
            with optimizer.autocast(), compiling(self.cfg.SOLVER.COMPILE):
                self.losses.add(self.model.accumulate_gradients(batch.to(self.device), optimizer.backward, finished))
        optimizer.step(self.step)
        self.losses.steps += 1
        self.step += 1
        self.model.update_teachers(self.step)

    def _timed(self, batches: Iterable[Batch] | None) -> Iterator[Batch]:
        asked = time.monotonic()
        for batch in next(self._steps) if batches is None else batches:
            self.data_seconds += time.monotonic() - asked
            yield batch
            asked = time.monotonic()

    @property
    def finished(self) -> bool:
        return self.step == self.max_iter

    @property
    def self_training(self) -> bool:
        """Whether the last step used unlabelled images."""
        return self.step > burn_in_steps(self.cfg)

    @property
    def log_due(self) -> bool:
        return self.every(self.cfg.SOLVER.LOG_PERIOD) or self.finished or self.step == burn_in_steps(self.cfg)

    @property
    def evaluation_due(self) -> bool:
        return bool(self.test_sets) and (self.finished or self.every(self.cfg.TEST.EVAL_PERIOD))

    def every(self, period: int) -> bool:
        """Whether the steps done are a multiple of `period`. A period of 0 never comes."""
        return min(period, self.step) > 0 and self.step % period == 0

    def write_scalars(self, scalars: dict[str, Any]) -> None:
        """Put unsmoothed scalars into the storage and write them at once, so that a crash cannot lose them."""
        for key, value in scalars.items():
            self.storage.put_scalar(key, value, smoothing_hint=False)
        self._writer_hook.flush()

    def save_checkpoint(self) -> None:
        if comm.is_main_process():
            self.run_checkpointer.hook_states = self.state_dict().get("hooks", {})
            self.run_checkpointer.save(self.step, final=self.finished)

    def save_evidence(self, evaluation: Evaluation | None = None, checked: Audit | None = None) -> None:
        """Write what the report shows of the present teachers."""
        unlabeled = self.data.unlabeled if burn_in_steps(self.cfg) < self.max_iter else []
        save_evidence(self.folder, self.cfg, self.model, evaluation, checked, unlabeled, self.data.classes)

    def _log_plan(self) -> None:
        data, dtype = self._tiled.given, str(self.student_optimizer.dtype or "float32").removeprefix("torch.")
        further = f", {len(data.model_labeled):,} model-labelled" * bool(data.model_labeled)
        images = f"{len(data.labeled):,} labelled{further} and {len(data.unlabeled):,} unlabelled images"
        steps = f"{self.max_iter:,} steps, {burn_in_steps(self.cfg):,} of them on labelled images alone"
        logger.info("%s, %d classes. %s.", images, len(data.classes), steps)
        logger.info("Device: %s, %s. Processes: %d.", self.device, dtype, comm.get_world_size())

    def _conclude(self) -> Results:
        if results := self.folder.read_results():
            step, images = results["teacher1"]["step"], results["teacher1"]["images"]
            which = self.cfg.TEST.RESULT
            logger.info(
                "The %s checkpoint, of step %d, on %d images:\n%s", which, step, images, format_results(results)
            )
        else:
            self.save_evidence()
        logger.info("The run is in %s. Its report: %s", self.folder.path, write_report([self.folder.path]))
        logger.info("\n%s", judge(Record(self.folder.path, self.folder.path.name)))
        return results
