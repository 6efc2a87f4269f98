"""Trains on every process that torchrun starts; the second never has a box, and once a loss that is not finite.

Each saves its own weights, and those of a second training whose all-reduces all wait for the last backward. That
one begins with a timeout that is shorter than its evaluation, so it ends only if the trainer lengthens it.
"""

import sys
import time
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from detectron2.utils import comm
from torch import distributed

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import tiny_config

from cst_d2.data.loader import MicroBatches
from cst_d2.engine.jobs import train
from cst_d2.engine.launch import launch
from cst_d2.engine.trainer import Trainer
from cst_d2.evaluation import evaluate
from cst_d2.solver.optimizer import StudentOptimizer


def trained(folder):
    cfg = tiny_config(f"SEMISUPNET.BBOX_THRESHOLD {1 if comm.get_rank() else 0.01}", "OUTPUT_DIR", folder)
    backward, factors = StudentOptimizer.backward, [torch.nan] * comm.get_rank()
    spoilt = lambda self, loss: backward(self, loss * (factors.pop() if factors else 1))  # noqa: E731
    with mock.patch.object(StudentOptimizer, "backward", spoilt):
        return train(cfg)


def job(folder):
    if comm.get_rank():
        load = MicroBatches.__getitem__
        MicroBatches.__getitem__ = lambda *key: replace(
            batch := load(*key), targets=[each[:0] for each in batch.targets]
        )
    trainer = trained(folder)
    content = {"model": trainer.model.state_dict(), "labeled": [sample.file for sample in trainer.data.labeled]}
    accumulate, evaluate_share = Trainer._accumulate_gradients, evaluate.evaluate
    Trainer._accumulate_gradients = lambda self, batch, is_last: accumulate(self, batch, is_last=False)
    evaluate.evaluate = lambda *arguments: time.sleep(1.5 * comm.get_rank()) or evaluate_share(*arguments)
    comm.synchronize()
    distributed.set_timeout(timedelta(seconds=0.5))
    content["without_overlap"] = trained(f"{folder}/plain").model.state_dict()
    torch.save(content, f"{folder}/rank{comm.get_rank()}.pt")


if __name__ == "__main__":
    launch(partial(job, sys.argv[1]), "cpu")
