#!/usr/bin/env python
"""Kills `cst-d2 rounds` once in each of some seeded stages, and compares the outcome with an unbroken run's."""

import argparse
import os
import random
import re
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import yaml
from tiny import CST_D2, SETTINGS

from cst_d2.datasets.generated import write_shapes
from cst_d2.runs.folder import RunFolder
from cst_d2.utils.files import load_json

_SHORT = shlex.split("""
    SOLVER.MAX_ITER 6  SOLVER.CHECKPOINT_PERIOD 2  TEST.EVAL_PERIOD 0  SOLVER.PROBE_PERIOD 0  DATALOADER.NUM_WORKERS 0
    INPUT.MAX_SIZE_TEST 64  MODEL.DENSE.NUM_CONVS 1  MODEL.ROI_MASK_HEAD.CONV_DIM 8
    MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION 4  SOLVER.BASE_LR 0.02
""")
_STAGE = re.compile(r"(round\d|masks)/[\w/]+")


def run(config: Path, out: Path, kill_in: str | None = None, delay: float = 0) -> dict[str, float]:
    """The seconds of each stage that was worked on."""
    command = [*CST_D2, "rounds", "--config-file", str(config), "--out", str(out), *SETTINGS, *_SHORT]
    starts, line = {}, ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}) as job:
        assert job.stderr
        for line in map(str.strip, job.stderr):
            if _STAGE.fullmatch(line):
                starts[line] = time.perf_counter()
            if line == kill_in:
                time.sleep(delay)
                job.kill()
    if job.returncode != (-signal.SIGKILL if kill_in in starts else 0):
        raise SystemExit(f"The status was {job.returncode}, after: {line}")
    ends = [*starts.values(), time.perf_counter()][1:]
    return {stage: end - start for (stage, start), end in zip(starts.items(), ends, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10, choices=range(1, 12), metavar="1..11")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        labeled, _ = write_shapes(root / "labeled", 12, 0, size=64), write_shapes(root / "pool", 6, 1, size=64)
        config = {
            "DATA": {"LABELED": str(labeled), "UNLABELED": str(root / "pool"), "HOLD_OUT": 0.25},
            "MEMBERS": {"gfl": {"PRESET": "paper", "METHOD": "cst"}, "htc": {"PRESET": "paper"}},
            "ROUNDS": 1,
            "FUSION": {"THRESHOLD": 0.02},  # so that there are pseudo-labels
            "MASK_MODEL": "ellipse",
        }
        (file := root / "rounds.yaml").write_text(yaml.safe_dump(config))
        whole, broken = RunFolder(root / "whole"), RunFolder(root / "broken")
        seconds = run(file, whole.path)
        order, killed, reached = list(seconds), 0, 0
        for stage in [*sorted(rng.sample(order[:-1], args.kills), key=order.index), None]:
            worked = run(file, broken.path, stage, rng.uniform(0, 0.8) * seconds.get(stage or "", 0))
            if any(order.index(each) < reached for each in worked):
                raise SystemExit(f"A finished stage was done again: {list(worked)}.")
            killed, reached = killed + (stage in worked), max(map(order.index, worked), default=reached)

        for path in whole.path.rglob("model_final.pth"):
            ours, theirs = (torch.load(each) for each in (broken.path / path.relative_to(whole.path), path))
            torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
        labels = load_json(whole.rounds)["rounds"][0]["pseudo_labels"]["boxes"]
        if not labels:
            raise SystemExit("There were no pseudo-labels to train on.")
        if load_json(broken.rounds) != load_json(whole.rounds):
            raise SystemExit("The scores differ.")
    print(f"After {killed} kills in {len(seconds)} stages ({labels} pseudo-labels), weights and scores are the same.")


if __name__ == "__main__":
    main()
