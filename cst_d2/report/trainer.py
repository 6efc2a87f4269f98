"""`cst_d2.CycleTrainer`: the trainer of `cst_d2.engine`, with a report and a verdict at the end of the run."""

import logging

from detectron2.config import CfgNode

from cst_d2.config.schedule import burn_in_steps
from cst_d2.engine.jobs import train
from cst_d2.engine.trainer import Trainer
from cst_d2.evaluation.diagnostics import Audit
from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.scores import Results
from cst_d2.report import write_report
from cst_d2.report.evidence import save_evidence
from cst_d2.report.record import Record
from cst_d2.report.verdict import judge

logger = logging.getLogger(__name__)


class CycleTrainer(Trainer):
    """Trains a detector by cycle self-training, and ends the run with report.html and a verdict in the log.

    The training itself, the arguments and the methods to override are those of `cst_d2.engine.trainer.Trainer`.
    """

    def after_results(self, evaluation: Evaluation, audit: Audit | None) -> None:
        """Stores the pictures and counts that the report shows of the teachers that were just scored."""
        self._save_evidence(evaluation, audit)

    def conclude(self) -> Results:
        """Logs the results, writes the report and logs its verdict. Returns the content of results.json."""
        results = super().conclude()
        if not results:  # the run has no validation images
            self._save_evidence(None, None)
        run = self.folder.path
        logger.info("The run is in %s. Its report: %s", run, write_report([run]))
        logger.info("\n%s", judge(Record(run, run.name)))
        return results

    def _save_evidence(self, evaluation: Evaluation | None, audit: Audit | None) -> None:
        unlabeled = self.data.unlabeled if burn_in_steps(self.cfg) < self.max_iter else []
        save_evidence(self.folder, self.cfg, self.model, evaluation, audit, unlabeled, self.data.classes)


def train_and_report(cfg: CfgNode, *, resume: bool = False) -> Trainer:
    """Trains the run that `cfg` describes with a `CycleTrainer`, and returns that. `resume` goes on with a run."""
    return train(cfg, resume=resume, trainer_class=CycleTrainer)
