"""Trains on every process that torchrun starts; the second never has a box, and once a loss that is not finite.

Each saves its own weights.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from detectron2.utils import comm

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import tiny_config

from cst_d2.data.loader import MicroBatches
from cst_d2.engine.jobs import train
from cst_d2.engine.launch import launch
from cst_d2.engine.optimizer import StudentOptimizer


def job(folder):
    cfg = tiny_config(f"SEMISUPNET.BBOX_THRESHOLD {1 if comm.get_rank() else 0.01}", "OUTPUT_DIR", folder)
    if comm.get_rank():
        load = MicroBatches.__getitem__
        MicroBatches.__getitem__ = lambda *key: replace(
            batch := load(*key), targets=[each[:0] for each in batch.targets]
        )
        backward, factors = StudentOptimizer.backward, [torch.nan]
        StudentOptimizer.backward = lambda self, loss: backward(self, loss * (factors.pop() if factors else 1))
    trainer = train(cfg)
    content = {"model": trainer.model.state_dict(), "labeled": [sample.file for sample in trainer.data.labeled]}
    torch.save(content, f"{folder}/rank{comm.get_rank()}.pt")


if __name__ == "__main__":
    launch(partial(job, sys.argv[1]), "cpu")
