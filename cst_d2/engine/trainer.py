"""The training loop."""

import logging
from collections.abc import Iterable
from contextlib import closing, nullcontext
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.utils import comm

from cst_d2.checkpoint.checkpointer import Checkpointer
from cst_d2.checkpoint.weight_files import read_weights
from cst_d2.checkpoint.weights import initialize
from cst_d2.config.schedule import burn_in_steps
from cst_d2.data.loader import Batch, MicroBatches, load_steps
from cst_d2.data.splits import TrainingData
from cst_d2.engine.monitor import Monitor
from cst_d2.engine.optimizer import StudentOptimizer
from cst_d2.engine.stopping import StopRequest
from cst_d2.engine.tally import Tally
from cst_d2.evaluation.diagnostics import Audit, audit, coupling, spread
from cst_d2.evaluation.evaluate import Evaluation, evaluate
from cst_d2.report.evidence import save_evidence
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.errors import Stopped, UserError
from cst_d2.utils.files import write_json
from cst_d2.utils.hardware import keep_freed_memory
from cst_d2.utils.run_folder import RunFolder

logger = logging.getLogger(__name__)
_AUDITED = 100  # validation images on which the pseudo-labels are checked


class CycleTrainer:
    """Burn-in, the copy to the teachers, then the cycle. Every process builds one and makes the same calls."""

    def __init__(self, cfg: CfgNode, data: TrainingData, test: Dataset | None = None, *, resume: bool = False) -> None:
        self.cfg, self.data, self.test = cfg, data, test
        self.folder = RunFolder(Path(cfg.OUTPUT_DIR))
        if cfg.MODEL.DEVICE == "cpu":
            keep_freed_memory()
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
        self.passes = MicroBatches(cfg, data, comm.get_world_size())
        self.model: CycleSelfTraining = build_model(cfg).train()
        self.updater = StudentOptimizer(cfg, self.model.students)
        self.checkpoints = Checkpointer(self.folder, self.model, self.updater, data.classes)
        self.tally = Tally(data.classes)

        resumed = self.checkpoints.resume() if resume else None
        if self.model.quota:
            self.model.quota.set_labeled(data.labeled)
        self.step = resumed or 0  # steps done
        if len(set(comm.all_gather(self.step))) > 1:
            raise UserError(f"The machines find different checkpoints in {cfg.OUTPUT_DIR}; it must be a shared folder.")
        if self.step > cfg.SOLVER.MAX_ITER:
            raise UserError(f"{cfg.OUTPUT_DIR} is at step {self.step}, past SOLVER.MAX_ITER {cfg.SOLVER.MAX_ITER}.")
        if resumed is not None:
            logger.info("Resuming after step %d.", self.step)
        elif cfg.MODEL.WEIGHTS:
            initialize(cfg, self.model.students, read_weights(cfg.MODEL.WEIGHTS), data.classes)
            self.model.update_teachers(0)

    def run_step(self, batches: Iterable[Batch]) -> None:
        """One update, from this process's passes."""
        device = torch.device(self.cfg.MODEL.DEVICE)
        for batch in batches:
            torch.manual_seed(batch.seed)
            with self.updater.autocast():
                self.tally.add(self.model.accumulate_gradients(batch.to(device), self.updater.backward))
        self.updater.step(self.step)
        self.step += 1
        self.model.update_teachers(self.step)

    def train(self) -> Evaluation | None:
        """Train to SOLVER.MAX_ITER. The first process gets the last evaluation, if there is a test set."""
        cfg, main, stop = self.cfg, comm.is_main_process(), StopRequest()
        monitor = Monitor(cfg, self.folder, self.step) if main else None
        steps = load_steps(cfg, self.passes, self.step, comm.get_rank(), comm.get_world_size())
        logged = self.step
        with stop.deferred(), monitor.running() if monitor else nullcontext(), closing(steps):
            # A checkpoint comes before its evaluation, so a resumed run repeats that.
            evaluation = self._evaluate_if_due(monitor, stop)
            for batches in steps:
                self.run_step(batches)
                stopping = stop.agreed()
                if monitor:
                    monitor.advance(self.step)
                if self._due(cfg.SOLVER.LOG_PERIOD) or self._finished or self.step == burn_in_steps(cfg):
                    self._log(monitor, self.step - logged)
                    logged = self.step
                if monitor and self._due(cfg.SOLVER.PROBE_PERIOD) and self._self_training:
                    monitor.write(self.step, coupling(cfg, self.model, self.data.unlabeled))
                if main and (stopping or self._due(cfg.SOLVER.CHECKPOINT_PERIOD) or self._evaluation_due):
                    self.checkpoints.save(self.step, final=self._finished)
                if stopping:
                    raise Stopped(stop.agreed(), self.step)  # no process leaves before the checkpoint is whole
                evaluation = self._evaluate_if_due(monitor, stop)
        return evaluation

    @property
    def _finished(self) -> bool:
        return self.step == self.cfg.SOLVER.MAX_ITER

    @property
    def _evaluation_due(self) -> bool:
        return self._finished or (self.test is not None and self._due(self.cfg.TEST.EVAL_PERIOD))

    def _evaluate_if_due(self, monitor: Monitor | None, stop: StopRequest) -> Evaluation | None:
        if not self._evaluation_due:
            return None
        with stop.immediate(self.step):
            return self._evaluate(monitor)

    @property
    def _self_training(self) -> bool:
        return self.step > burn_in_steps(self.cfg)

    def _due(self, period: int) -> bool:
        return min(period, self.step) > 0 and self.step % period == 0

    def _log(self, monitor: Monitor | None, steps: int) -> None:
        figures = self.tally.means(steps) | {"lr": self.updater.rate, "skipped_steps": self.updater.skipped.item()}
        if monitor:
            monitor.log_training(self.step, figures)
        failed = int(self.updater.skipped_in_a_row)
        if failed >= self.cfg.SOLVER.MAX_SKIPPED_STEPS:
            raise UserError(
                f"Training diverged: the gradient was not finite in the {failed} steps up to step {self.step}. "
                "None of them was applied, and the checkpoints are intact. "
                "Lower SOLVER.BASE_LR or SEMISUPNET.UNSUP_LOSS_WEIGHT, or set SOLVER.CLIP_GRADIENTS.ENABLED True."
            )

    def _evaluate(self, monitor: Monitor | None) -> Evaluation | None:
        evaluation = evaluate(self.cfg, self.model.teachers, self.test) if self.test else None
        if evaluation and monitor:
            best = self.checkpoints.save_if_best(self.step, evaluation.results["teacher1"]["AP"])
            monitor.log_scores(self.step, evaluation.results, best=best)
            checked = None
            if self._self_training:
                checked = audit(self.cfg, self.model, spread(evaluation.dataset.samples, _AUDITED))
                monitor.write(self.step, checked.figures())
            if best or self.cfg.TEST.RESULT == "last":
                save_results(self.folder, evaluation, self.step)
                self.save_evidence(evaluation, checked)
        return evaluation

    def save_evidence(self, evaluation: Evaluation | None = None, checked: Audit | None = None) -> None:
        unlabeled = self.data.unlabeled if burn_in_steps(self.cfg) < self.cfg.SOLVER.MAX_ITER else []
        save_evidence(self.folder, self.cfg, self.model, evaluation, checked, unlabeled, self.data.classes)


def save_results(folder: RunFolder, evaluation: Evaluation, step: int | None) -> None:
    write_json(folder.results, {network: figures | {"step": step} for network, figures in evaluation.results.items()})
