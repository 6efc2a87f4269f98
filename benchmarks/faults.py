#!/usr/bin/env python
"""Breaks runs of the real commands at seeded moments, resumes them, and compares them with unbroken ones. For Linux."""

import argparse
import os
import random
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import torch
from tiny import CST_D2, SETTINGS, descendants, train_net

from cst_d2.datasets.generated import write_shapes
from cst_d2.runs.folder import RunFolder

STEPS, BURN_IN, SAVED_EVERY, SCORED_EVERY = 24, 9, 4, 8
SETUPS = {  # processes, the loader workers of each, and the command
    "plain": (1, 0, "train_net.py"),
    "workers": (1, 2, "train_net.py"),
    "processes": (2, 1, "train_net.py"),
    "torchrun": (2, 0, "torchrun"),
    "own-data": (1, 0, "cst-d2 train"),
}
KILLS = {  # the steps after whose log line each may come
    "kill at the start": [0],
    "kill in the burn-in": range(1, BURN_IN - 1),
    "kill at the hand-over": [BURN_IN - 1, BURN_IN, BURN_IN + 1],
    "kill in the cycle": range(BURN_IN + 2, STEPS),
    "kill in a checkpoint": range(SAVED_EVERY, STEPS + 1, SAVED_EVERY),
    "kill in an evaluation": range(SCORED_EVERY, STEPS + 1, SCORED_EVERY),
}
OTHERS = {
    "SIGTERM": "Stopped by SIGTERM. Step",
    "SIGTERM in an evaluation": "Stopped by SIGTERM. Step",
    "Ctrl-C": "Stopped by SIGINT. Step",
    "dead worker": "DataLoader worker",
    "dead process": "was ended by SIGKILL",
    "second job": "Another job is writing",
    "full disk": "The earlier checkpoints are intact",
    "damaged checkpoint": "It is passed over",
}
_OTHERS_OF = {  # and the step of each
    "plain": {"Ctrl-C": 9, "second job": 10, "full disk": 11, "damaged checkpoint": 12},
    "workers": {"dead worker": 2, "SIGTERM in an evaluation": 8, "SIGTERM": 10},
    "processes": {"dead worker": 2, "dead process": 3, "SIGTERM in an evaluation": 8, "SIGTERM": 10, "Ctrl-C": 12},
    "torchrun": {},
    "own-data": {"SIGTERM": 10, "second job": 14},
}
_MEASURED = r', "(eta_seconds|time|data_time|peak_memory_mb)": [^,}]+'  # these differ between equal runs
_PATIENCE = 120  # seconds, after which a job counts as hung


@dataclass
class Run:
    data: Path
    folder: RunFolder
    processes: int
    workers: int
    program: str = "train_net.py"
    damaged: Path | None = None
    saved: int = 0  # the step of the newest sound checkpoint, at the last start

    def _command(self) -> list[str]:
        settings: list[object] = [
            *("DATALOADER.NUM_WORKERS", self.workers, "SOLVER.MAX_ITER", STEPS, "SEMISUPNET.BURN_UP_STEP", BURN_IN),
            *("SOLVER.CHECKPOINT_PERIOD", SAVED_EVERY, "TEST.EVAL_PERIOD", SCORED_EVERY, "SOLVER.LOG_PERIOD", 1),
            *("SEMISUPNET.CLASS_QUOTA", 2, "SEMISUPNET.EMA_KEEP_RATE", 0.8, "INPUT.PASTED_OBJECTS", 2),
        ]
        if self.program == "cst-d2 train":  # each start finds the data in another place, as on a node's own disk
            for old in self.data.parent.glob("node*"):
                shutil.rmtree(old)
            data = shutil.copytree(self.data, Path(tempfile.mkdtemp(prefix="node", dir=self.data.parent), "data"))
            files = "--labeled", data / "train.json", "--val", data / "val.json", "--out", self.folder.path
            options = "--labeled-count", 8, "--preset", "paper", "--resume"
            return [*CST_D2, "train", *map(str, [*files, *options, *SETTINGS, *settings, "INPUT.MAX_SIZE_TEST", 64])]
        settings += [
            *("DATASETS.TRAIN", [str(self.data / "train.json")], "DATASETS.TEST", [str(self.data / "val.json")]),
            *("DATALOADER.SUP_PERCENT", 40, "DATALOADER.RANDOM_DATA_SEED_PATH", "", "SOLVER.IMG_PER_PASS", 1),
        ]
        command = train_net("base.yaml", self.folder.path, ["--resume", "--num-gpus", str(self.processes)], settings)
        if self.program == "torchrun":
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"
            command[1:1] = ["-m", "torch.distributed.run", f"--nproc-per-node={self.processes}", *address]
        return command

    def start(self, largest_file: int | None = None) -> subprocess.Popen[str]:
        sound = [int(path.stem[-7:]) for path in self.folder.checkpoints() if path != self.damaged]
        self.saved = STEPS if self.folder.final.exists() else max(sound, default=0)
        limit = largest_file and (lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file)))
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.Popen(
            self._command(),
            stderr=subprocess.PIPE,
            text=True,
            env=environment,
            start_new_session=True,
            preexec_fn=limit or None,
        )

    def finish(self) -> str:
        job = self.start()
        output = _ended(job)
        _require(job.returncode == 0, "The run did not finish", output)
        self.logged_step(output)
        return output

    def logged_step(self, output: str) -> int | None:
        """The first in `output`. Starting anew would end with the right weights too, so it must be a new one."""
        logged = re.search(rf"(\d+)/{STEPS}: loss", output)
        _require(not logged or int(logged[1]) > self.saved, f"The run did not go on after step {self.saved}", output)
        return int(logged[1]) if logged else None


def _require(holds: object, fault: str, output: str = "") -> None:
    if not holds:
        raise SystemExit(f"{fault}.\n{output[-3000:]}")


def _ended(job: subprocess.Popen[str]) -> str:
    """Its output, which ends only when the last of its processes and workers has gone."""
    try:
        return job.communicate(timeout=_PATIENCE)[1]
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGKILL)
        raise SystemExit(f"The job hung.\n{job.communicate()[1][-3000:]}") from None


def _after_step(run: Run, job: subprocess.Popen[str], wanted: Callable[[int], bool]) -> int | None:
    assert job.stderr
    for line in job.stderr:
        if (step := run.logged_step(line)) and wanted(step):
            return step
    return None


def _until(job: subprocess.Popen[str], happened: Callable[[], object]) -> None:
    while not happened() and job.poll() is None:
        time.sleep(0.001)


def inflict(run: Run, fault: str, step: int, rng: random.Random) -> float | None:
    """Start or resume the run, and break it at `step` or soon after. The seconds it took to end; None if too late."""
    folder = run.folder
    if fault == "damaged checkpoint":
        _require(len(folder.checkpoints()) == 2, "The run has no two checkpoints")
        content = bytearray((newest := folder.checkpoints()[-1]).read_bytes())
        place = rng.randrange(len(content) // 2, len(content) * 3 // 4)
        content[place : place + 400] = rng.randbytes(400)
        newest.write_bytes(content)
        run.damaged = newest
    job = run.start(100_000 if fault == "full disk" else None)
    if fault in ("full disk", "damaged checkpoint"):
        before = folder.checkpoints()
        assert job.stderr
        output = "".join(iter(job.stderr.readline, "")) if fault == "full disk" else job.stderr.readline()
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        output += _ended(job)
        _require(OTHERS[fault] in output and "Traceback" not in output, f"No clear word of the {fault}", output)
        _require(before[0].exists(), f"The {fault} cost the checkpoint before it")
        return 0.0

    period = SCORED_EVERY if "evaluation" in fault else SAVED_EVERY if "checkpoint" in fault else 1
    if fault == "kill at the start":
        _until(job, folder.path.exists)
        time.sleep(rng.uniform(0, 0.5))
    elif (reached := _after_step(run, job, lambda at: at >= step and at % period == 0)) is None:
        _require(job.wait() == 0, "The run ended by itself")
        return None
    elif "evaluation" in fault:
        _until(job, (folder.final if reached == STEPS else folder.checkpoint(reached)).exists)
        time.sleep(rng.uniform(0.02, 0.15))
    elif "checkpoint" in fault:
        _until(job, lambda: any(folder.path.glob(".model_*.partial")))
    elif fault in KILLS:
        time.sleep(rng.uniform(0, 0.05))
    if job.poll() is not None:
        return None

    output, start, family = "", time.perf_counter(), descendants(job.pid)
    trainer = rng.choice(family[job.pid]) if run.processes > 1 and fault in OTHERS else job.pid
    if fault == "second job":
        os.killpg(job.pid, signal.SIGSTOP)
        output, start = _ended(run.start()), time.perf_counter()
        os.killpg(job.pid, signal.SIGKILL)
    elif fault in ("dead worker", "dead process"):
        os.kill(family[trainer][0] if fault == "dead worker" else trainer, signal.SIGKILL)
    else:  # a scheduler signals every process of a job, a terminal the whole group, and `kill` only one
        send = os.killpg if fault == "Ctrl-C" else rng.choice([os.kill, os.killpg])
        send(job.pid, signal.SIGKILL if fault in KILLS else signal.SIGINT if fault == "Ctrl-C" else signal.SIGTERM)
    output += _ended(job)
    if fault in OTHERS:
        clear = OTHERS[fault] in output and "Traceback" not in output
        _require(job.returncode and clear, f"After {fault}, the job did not end with a clear word", output)
    if saved := re.search(r"Step (\d+) is saved", output):
        _require(int(saved[1]) >= step and folder.checkpoint(int(saved[1])).exists(), f"{fault} lost steps", output)
    return time.perf_counter() - start


def require_same(broken: RunFolder, whole: RunFolder, *, exact: bool = True) -> None:
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-3, "atol": 1e-4}
    for name in ("final", "best") if exact else ("final",):
        ours, theirs = (torch.load(getattr(each, name), weights_only=True)["model"] for each in (broken, whole))
        if not exact:  # a score on the edge of a bin would move a whole count
            ours, theirs = ({key: each[key] for key in each if "quota" not in key} for each in (ours, theirs))
        torch.testing.assert_close(ours, theirs, **tolerance)  # type: ignore[arg-type]
    if exact:
        scores = [each.results.read_text().replace(str(each.path), "") for each in (broken, whole)]
        _require(scores[0] == scores[1], f"{broken.results} differs")
        logs = [re.sub(_MEASURED, "", each.metrics.read_text()) for each in (broken, whole)]
        _require(logs[0] == logs[1], f"{broken.metrics} differs")
    _require(not any(broken.path.glob(".model*")), f"{broken.path} has half-written files")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--others", nargs="*", choices=OTHERS, default=list(OTHERS), help="faults besides the kills")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    rng, done, slowest = random.Random(args.seed), Counter[str](), dict[str, float]()

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_shapes((data := root / "data") / "train", 20, 0, size=64)
        write_shapes(data / "val", 12, 1, size=64)
        whole: dict[str, Run] = {}

        def survive(setup: str, faults: list[tuple[int, str]]) -> None:
            if setup not in whole:
                whole[setup] = Run(data, RunFolder(root / setup), *SETUPS[setup])
                whole[setup].finish()
            run = Run(data, RunFolder(Path(tempfile.mkdtemp(dir=root), "run")), *SETUPS[setup])
            for step, fault in sorted(faults):
                if (seconds := inflict(run, fault, step, rng)) is None:
                    _require(fault in KILLS, f"The run ended before {fault}")
                    break
                done[fault] += 1
                slowest[fault] = max(seconds, slowest.get(fault, 0))
                print(f"{setup}: {fault}, from step {step}", file=sys.stderr)
            run.finish()
            require_same(run.folder, whole[setup].folder)

        for setup in cycle(args.setups):
            if not (left := args.kills - sum(done[kind] for kind in KILLS)):
                break
            kinds = rng.choices(list(KILLS), [1, 2, 2, 2, 2, 2], k=min(left, 10))
            survive(setup, [(rng.choice(KILLS[kind]), kind) for kind in kinds])
        for setup in args.setups:
            if chosen := [(step, fault) for fault, step in _OTHERS_OF[setup].items() if fault in args.others]:
                survive(setup, chosen)
        if {"plain", "processes"} <= whole.keys():
            run = Run(data, RunFolder(root / "changing"), 2, 0)
            inflict(run, "SIGTERM", 5, rng)
            inflict(Run(data, run.folder, 1, 0), "SIGTERM", 14, rng)
            run.finish()
            require_same(run.folder, whole["plain"].folder, exact=False)
            print("Resumed on 2, 1 and 2 processes, a run ends as on one, up to rounding.")

    print("| Fault | Times | Most seconds to end |\n|---|---|---|")
    for fault in filter(done.__contains__, [*KILLS, *OTHERS]):
        print(f"| {fault} | {done[fault]} | {slowest[fault]:.1f} |")
    print("Every broken run ended with the weights, scores and log of the unbroken one, bit for bit.")


if __name__ == "__main__":
    main()
