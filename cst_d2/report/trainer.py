"""`cst_d2.CycleTrainer`: the trainer of `cst_d2.engine`, with a report and a verdict at the end of the run."""

from detectron2.config import CfgNode

from cst_d2.engine import trainer
from cst_d2.engine.jobs import train


class CycleTrainer(trainer.CycleTrainer):
    """Trains by cycle self-training, and writes report.html into the run's folder."""


def train_and_report(cfg: CfgNode, *, resume: bool = False) -> trainer.CycleTrainer:
    """Trains the run that `cfg` describes to its end, and writes its report."""
    return train(cfg, resume=resume)
