#!/usr/bin/env python
"""What the unlabelled images give: the `small` preset on three real data sets, against supervised training.

Each run is an ordinary run of `cst-d2 train` on one thread. A finished one is kept and a stopped one is resumed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

from cst_d2.utils.files import write_json
from cst_d2.utils.hardware import usable_cores

SETS = {  # the folder, and how many images keep their labels
    "pcb20": ("pcb_defects", 20),
    "blood2": ("blood_cells", 2),
    "blood8": ("blood_cells", 8),
    "fruits90": ("fruits", 90),
}
_FUSED_CONTROL = ("pcb20", "blood2")  # where the supervised row trains two networks, so that it has a fusion
_CHOOSING, _AUDITED = 100, 100  # images that choose the checkpoint; unlabelled ones whose pseudo-labels are checked
# The paper's augmentation, loss and pseudo-labels. Optimiser, schedule and moving average stay those of a short run.
_PAPER = """
    INPUT.ZOOM (1.0,1.0)  INPUT.STRONG.BLUR_SIGMA (0.1,2.0)  MODEL.ROI_HEADS.FOCAL_GAMMA 1.5
    INPUT.STRONG.ERASINGS [[0.7,0.05,0.2,0.3,3.3],[0.5,0.02,0.2,0.1,6.0],[0.3,0.02,0.2,0.05,8.0]]
    SEMISUPNET.BBOX_THRESHOLD 0.7  SEMISUPNET.UNSUP_LOSS_WEIGHT 4  SEMISUPNET.CLASS_QUOTA 0
    SEMISUPNET.UNSURE_THRESHOLD 1  INPUT.BLEND_PROB 0  INPUT.PASTED_OBJECTS 0
"""


@dataclass(frozen=True)
class Row:
    method: str
    settings: str = ""
    seeds: int = 1
    sets: tuple[str, ...] = ("pcb20",)
    model: str = "faster_rcnn"


ROWS = {
    "default": Row("cst", "", 3, tuple(SETS)),
    "supervised": Row("supervised", "", 3, tuple(SETS)),
    "ut_paper": Row("ut", _PAPER, sets=tuple(SETS)),
    "cst_paper": Row("cst", _PAPER, sets=tuple(SETS)),
    "all_labels": Row("supervised", sets=("pcb20", "blood8", "fruits90")),
    "neither": Row("ut"),
    "cycle_only": Row("cst", "SEMISUPNET.DCR.ENABLED False"),
    "dcr_only": Row("cst", "SEMISUPNET.CYCLE False"),
    # Each of these is "neither" with one thing taken away.
    "no_new_images": Row("ut"),  # the labelled images stand in for the unlabelled ones
    "no_pasting": Row("ut", "INPUT.PASTED_OBJECTS 0"),
    "no_blending": Row("ut", "INPUT.BLEND_PROB 0"),
    "no_quota": Row("ut", "SEMISUPNET.CLASS_QUOTA 0"),
    "no_unsure": Row("ut", "SEMISUPNET.UNSURE_THRESHOLD 1"),
    "gfl": Row("cst", model="gfl"),
    "gfl_supervised": Row("supervised", model="gfl"),
}


def run_one(data: Path, out: Path, name: str, row_name: str, seed: int) -> None:
    """Train, then score the result on images that had no part in choosing it."""
    from cst_d2.data.readers import read_split
    from cst_d2.data.snapshot import write_coco
    from cst_d2.evaluation.evaluate import evaluate
    from cst_d2.inference.run import TrainedRun
    from cst_d2.planning.own_data import train_on_files
    from cst_d2.planning.request import Request

    row, (folder, count) = ROWS[row_name], SETS[name]
    labels, run = data / folder / "data.yaml", out / name / row_name / f"seed{seed}"
    val, (has_test, test) = read_split(labels, ("val",))[1], read_split(labels, ("test",))
    test = test if has_test else replace(val, samples=val.samples[1::2])
    run.parent.mkdir(parents=True, exist_ok=True)
    write_coco(replace(val, samples=val.samples[::2][:_CHOOSING]), choosing := run.with_suffix(".val.json"))
    kept = None if row_name == "all_labels" else count
    request = Request(
        labeled=labels, val=choosing, method=row.method, model=row.model, preset="small", labeled_count=kept, seed=seed
    )

    settings = f"DATALOADER.NUM_WORKERS 0 SOLVER.CHECKPOINT_PERIOD 300 {row.settings}"
    if row_name.endswith("supervised") and name in _FUSED_CONTROL:
        settings += " SEMISUPNET.PAIRS 2"
    resumed, start = run.exists(), time.perf_counter()
    with _labeled_as_unlabeled() if row_name == "no_new_images" else nullcontext():
        train_on_files(request, run, resume=True, overrides=settings.split())
    minutes = None if resumed else (time.perf_counter() - start) / 60

    trained = TrainedRun(run)
    evaluation = evaluate(trained.cfg, trained.teachers, test)
    assert evaluation
    log = [json.loads(line) for line in trained.folder.metrics.read_text().splitlines()]
    figures = {network: scores["AP"] for network, scores in evaluation.results.items()}
    figures |= {"minutes": minutes, "skipped": max(line.get("skipped_steps", 0) for line in log)}
    write_json(
        run / "accuracy.json", figures | (_against_hidden_labels(run, labels) if row.method != "supervised" else {})
    )


def _labeled_as_unlabeled() -> AbstractContextManager[object]:
    """`cst-d2 train` would take the labelled images out of the unlabelled ones."""
    from cst_d2.data.selection import Selection, select_images

    def select(*arguments: Any, **options: Any) -> Selection:
        chosen = select_images(*arguments, **options)
        stripped = [sample.without_labels() for sample in chosen.labeled.samples]
        return replace(chosen, unlabeled=replace(chosen.unlabeled, samples=stripped))

    return patch("cst_d2.planning.own_data.select_images", select)


def _against_hidden_labels(run: Path, labels: Path) -> dict[str, float]:
    """Precision and recall of the last pseudo-labels on the unlabelled images."""
    from cst_d2.config.files import load_config
    from cst_d2.data.readers import read_split
    from cst_d2.engine.jobs import build_trainer
    from cst_d2.evaluation.diagnostics import audit, spread

    trainer = build_trainer(load_config(run / "config.yaml"), resume=True)
    hidden = {Path(sample.file).name: sample for sample in read_split(labels, ("train",))[1].samples}
    samples = [hidden[Path(sample.file).name] for sample in spread(trainer.data.unlabeled, _AUDITED)]
    return audit(trainer.cfg, trainer.model, samples).figures()


def table(out: Path) -> Iterator[str]:
    def each(runs: list[dict[str, Any]], key: str) -> str:
        values = [run[key] for run in runs if key in run]
        listed = ", ".join(f"{value:.1f}" for value in values)
        return f"**{mean(values):.1f}** ({listed})" if len(values) > 1 else listed or "–"

    def average(runs: list[dict[str, Any]], key: str, digits: int) -> str:
        values = [run[key] for run in runs if run.get(key) is not None]
        return f"{mean(values):.{digits}f}" if values else "–"

    yield "| Data | Row | Teacher 1 | Teacher 2 | Fused | Precision | Recall | Skipped steps | Minutes |"
    yield "|---" * 9 + "|"
    for name in SETS:
        for row in ROWS:
            if runs := [json.loads(file.read_text()) for file in sorted((out / name / row).glob("*/accuracy.json"))]:
                cells = [each(runs, network) for network in ("teacher1", "teacher2", "fused")]
                cells += [average(runs, f"pseudo/{key}", 2) for key in ("precision", "recall")]
                cells += [f"{sum(run['skipped'] for run in runs):.0f}", average(runs, "minutes", 0)]
                yield f"| {name} | {row} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds blood_cells, pcb_defects and fruits, each with a data.yaml")
    parser.add_argument("--out", type=Path, default=Path("output/accuracy"))
    parser.add_argument("--sets", nargs="+", choices=SETS, help="by default all that a row is meant for")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS), help="none only prints the table")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default 0 to 2 for the first two rows, else 0")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        run_one(args.data, args.out, args.one[0], args.one[1], int(args.one[2]))
        return

    def start(job: tuple[str, str, int]) -> int:
        name, row, seed = job
        if (args.out / name / row / f"seed{seed}" / "accuracy.json").exists():
            return 0
        print(f"{name} {row}, seed {seed}", file=sys.stderr)
        command = [sys.executable, __file__, args.data, "--out", args.out, "--one", name, row, str(seed)]
        done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
        if done.returncode:
            print(f"{name} {row}, seed {seed}, failed:\n{done.stderr[-2000:]}", file=sys.stderr)
        return done.returncode

    jobs = [
        (name, row, seed)
        for row in args.rows
        for name in args.sets or ROWS[row].sets
        for seed in args.seeds or range(ROWS[row].seeds)
    ]
    with ThreadPoolExecutor(args.jobs) as pool:
        failed = any(list(pool.map(start, jobs)))
    print(*table(args.out), sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
