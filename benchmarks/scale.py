#!/usr/bin/env python
"""Time and memory of the real commands on generated labels of COCO's size, and of a tenth of it. For Linux.

The network is tiny and the images are links to a few files, so that what grows with the data set shows.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from coco_like import write_labels, write_results
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from detectron2.utils import comm
from file_rows import stretched
from rows import call, command, measure
from tiny import descendants, train_net

from cst_d2.config.files import load_config
from cst_d2.data.splits import load_test_sets, load_training_data
from cst_d2.datasets.paths import find_images
from cst_d2.engine.launch import launch
from cst_d2.utils.digests import digest
from cst_d2.utils.resources import CONFIGS

IMAGES, USABLE, BOXES, UNLABELED, VAL = 118_287, 117_266, 860_001, 123_403, 5_000
LOG_LINES = 18_000  # of the longest config
_TWO_STEPS: list[object] = ["SOLVER.MAX_ITER", 2, "SEMISUPNET.BURN_UP_STEP", 1, "DATALOADER.NUM_WORKERS", 0]
_CATEGORIES = [{"id": each["id"], "name": each["name"]} for each in COCO_CATEGORIES if each["isthing"]]


def generate(root: Path, files: list[Path], share: float) -> None:
    """COCO's layout under `root`, with outlines as long as COCO's, and two models' predictions for train2017."""
    (root / "coco" / "annotations").mkdir(parents=True)
    parts = [("train2017", IMAGES, BOXES, USABLE), ("val2017", VAL, 7 * VAL, VAL), ("unlabeled2017", UNLABELED, 0, 0)]
    for name, *counts in parts:
        count, boxes, usable = (round(number * share) for number in counts)
        labels = root / "coco" / "annotations" / f"{'instances' if boxes else 'image_info'}_{name}.json"
        objects = write_labels(labels, root / "coco" / name, files, count, boxes, usable, _CATEGORIES)
        for model in (0, 1) if name == "train2017" else ():
            write_results(root / f"{model}.json", objects, 1, model)


def _megabytes(process: int, file: str, *keys: str) -> float:
    text = Path(f"/proc/{process}/{file}").read_text()
    return sum(int(size) for key in keys for size in re.findall(rf"^{key}:\s+(\d+)", text, re.MULTILINE)) / 1000


def cost(*words: object) -> str:
    seconds, cpu_seconds, megabytes = measure(command(*words))
    return f"{seconds:.0f} s, {cpu_seconds:.0f} s of CPU, {megabytes:,.0f} MB"


def hold_labels() -> None:
    """Prints by how much the data of the paper's run on all of COCO makes a training process grow."""
    cfg, before = load_config(CONFIGS / "coco" / "cst_100pct.yaml"), _megabytes(os.getpid(), "status", "VmRSS")
    held = load_training_data(cfg), load_test_sets(cfg)
    now, peak = (_megabytes(os.getpid(), "status", key) - before for key in ("VmRSS", "VmHWM"))
    print(f"{len(held[0].labeled):,} labelled images hold {now:,.0f} MB, and {peak:,.0f} MB while they are read")


def training(root: Path, steps: int) -> tuple[str, dict[int, str]]:
    """The cost of coming to the first step, and then at some steps the memory of the job and of its largest worker."""
    settings: list[object] = ["SEMISUPNET.BURN_UP_STEP", 0, "DATALOADER.NUM_WORKERS", 2, "SOLVER.LOG_PERIOD", 1]
    words = train_net("coco/cst_100pct.yaml", root / "long", [], [*settings, "SOLVER.CHECKPOINT_PERIOD", 500])
    start, first, memory = time.perf_counter(), "", {}
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as job:
        assert job.stderr
        for line in job.stderr:
            if not (logged := re.search(r" (\d+)/\d+: loss", line)) or (step := int(logged[1])) > steps:
                continue
            first = first or f"{time.perf_counter() - start:.0f} s, {_megabytes(job.pid, 'status', 'VmHWM'):,.0f} MB"
            if step in (steps // 10, steps // 2, steps * 3 // 4, steps):
                family = descendants(job.pid)
                own = max(
                    _megabytes(each, "smaps_rollup", "Private_Dirty", "Private_Clean") for each in family[job.pid]
                )
                # Without the libraries, whose share depends on what else runs on the machine.
                whole = sum(_megabytes(each, "smaps_rollup", "Pss_Anon", "Pss_Shmem") for each in family)
                memory[step] = f"{whole:,.0f} MB in all, {own:.0f} MB of a worker's own"
            if step == steps:
                job.terminate()
    if steps not in memory:
        raise SystemExit(line)
    return first, memory


def report(root: Path, short: Path, share: float) -> str:
    """Of a short real run, with its log stretched to the longest schedule and the full list of labelled images."""
    run = stretched(short, root / "stretched", round(LOG_LINES * share))
    shutil.copy(root / "long" / "split.json", run)
    return f"{cost('report', run)}; a page of {(run / 'report.html').stat().st_size / 1e6:.1f} MB"


def _draw_published_split(file: Path) -> None:
    cfg = load_config(CONFIGS / "coco" / "cst_1pct.yaml", ["DATALOADER.RANDOM_DATA_SEED_PATH", file])
    labeled = [sample.file for sample in load_training_data(cfg).labeled]
    drawn = comm.gather((len(labeled), digest(labeled)))
    if drawn:
        assert len(set(drawn)) == 1, "the processes drew different images"
        print(f"The published split at 1% gives {drawn[0][0]:,} labelled images, the same on {len(drawn)} processes.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder, of which 20 images are used")
    parser.add_argument("--split-file", type=Path, help="Unbiased Teacher's COCO_supervision.txt")
    parser.add_argument("--share", type=float, default=1.0, help="of COCO's size, for the larger set")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args(arguments)
    if args.split_file and not (args.split_file.is_file() and args.share == 1):
        parser.error("--split-file must exist, and is for the full size alone")
    files = find_images([args.images])[:20]
    os.environ["OMP_NUM_THREADS"] = "1"

    def say(what: str, figure: Any) -> None:
        print(f"{share:g} of COCO, {what}: {figure}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        short = Path(scratch, "short")
        for share in (args.share / 10, args.share):
            generate(root := Path(scratch, f"{share:g}"), files, share)
            os.environ["DETECTRON2_DATASETS"] = str(root)
            labels = root / "coco" / "annotations" / "instances_train2017.json"
            say("the label file", f"{labels.stat().st_size / 1e6:,.0f} MB")
            say("the labels", subprocess.check_output(call(hold_labels), text=True).strip())
            first, memory = training(root, args.steps if share == args.share else 2)
            say("to the first step", first)
            for step, figure in memory.items() if share == args.share else ():
                say(f"after step {step:,}", figure)
            say("check", cost("check", labels))
            say("fuse", cost("fuse", root / "0.json", root / "1.json", "--out", root / "fused.json"))
            say("score", cost("score", root / "fused.json", "--data", labels))
            if not short.exists():
                subprocess.run(
                    train_net("coco/cst_100pct.yaml", short, [], _TWO_STEPS), check=True, capture_output=True
                )
            say("report", report(root, short, share))
            (root / "some").mkdir()
            for file in sorted((root / "coco" / "unlabeled2017").iterdir())[: round(10_000 * share)]:
                file.rename(root / "some" / file.name)
            say(
                f"predict, {round(10_000 * share):,} images",
                cost("predict", short, root / "some", "--out", root / "found", "--threshold", 0),
            )
        if args.split_file:
            launch(partial(_draw_published_split, args.split_file.resolve()), "cpu", 2)


if __name__ == "__main__":
    main()
