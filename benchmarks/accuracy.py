#!/usr/bin/env python
"""The accuracy of `cst-d2 train` on four real data sets, on images that chose nothing.

Each run is an ordinary run on one thread. A finished one is kept and a stopped one is resumed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

from cst_d2.utils.files import write_json
from cst_d2.utils.hardware import keep_freed_memory, usable_cores

SETS = {  # the folder, and how many images keep their labels
    "aquarium60": ("aquarium", 60),
    "fruits90": ("fruits", 90),
    "pcb20": ("pcb_defects", 20),
    "blood8": ("blood_cells", 8),
    "aquarium15": ("aquarium", 15),  # for the plot against the number of labels
    "aquarium200": ("aquarium", 200),
}
_CHOOSING = 100  # validation images that choose the checkpoint, at most
_NO_CONTROL = ("SEMISUPNET.CONTROL", False)
_COLUMNS = {
    "control1": "Control 1",
    "teacher1": "Teacher 1",
    "supervised": "Controls, fused",
    "fused": "Teachers, fused",
}


@dataclass(frozen=True)
class Row:
    """One way to train: the arguments of `cst_d2.train`, and whether every training image keeps its labels."""

    method: str
    model: str | None = None
    preset: str = "small"
    minutes: float | None = None
    settings: tuple[object, ...] = ()
    all_labels: bool = False


ROWS = {
    "default": Row("cst"),
    "all_labels": Row("supervised", all_labels=True),
    "accurate": Row("cst", preset="accurate"),
    "accurate_all_labels": Row("supervised", preset="accurate", all_labels=True),
    "supervised": Row("supervised"),
    "two_minutes": Row("supervised", minutes=2),
    "with_corners": Row("cst", settings=("SEMISUPNET.CORNERS.MODEL", "facebook/sam2.1-hiera-tiny")),
    # The default without one ingredient. A control that would be the default's is not trained again.
    "no_votes": Row("cst", settings=("SEMISUPNET.VOTE_ZOOMS", (1.0,), *_NO_CONTROL)),
    "no_refiner": Row("cst", settings=("MODEL.DENSE.REFINE", False)),
    # The CST paper's Table 4, whose row with both is the default.
    "dcr_only": Row("cst", settings=("SEMISUPNET.CYCLE", False, *_NO_CONTROL)),
    "cycle_only": Row("cst", settings=("SEMISUPNET.DCR.ENABLED", False, *_NO_CONTROL)),
    "neither": Row("ut", settings=_NO_CONTROL),
    "faster_rcnn": Row("cst", "faster_rcnn"),
}


def run_one(data: Path, out: Path, name: str, row_name: str, seed: int) -> None:
    """Trains, and scores the result on the test split, or else on the validation images that it has not seen."""
    import cst_d2
    from cst_d2.datasets.reading import list_splits, read_labels
    from cst_d2.datasets.snapshot import write_coco
    from cst_d2.evaluation.scores import score
    from cst_d2.inference.run import TrainedRun

    row = ROWS[row_name]
    folder, count = SETS[name]
    labels = data / folder / "data.yaml"
    run = out / name / row_name / f"seed{seed}"
    val = read_labels(labels, split="val")
    has_test = "test" in list_splits(labels)
    test = read_labels(labels, split="test") if has_test else replace(val, samples=val.samples[1::2])
    run.parent.mkdir(parents=True, exist_ok=True)
    choosing = run.with_suffix(".val.json")
    write_coco(replace(val, samples=val.samples[::2][:_CHOOSING]), choosing)
    write_coco(test, run.with_suffix(".test.json"))  # for `cst-d2 eval --corners`

    resumed = run.exists()
    start = time.process_time()
    cst_d2.train(
        labeled=labels,
        val=choosing,
        out=run,
        method=row.method,
        model=row.model,
        preset=row.preset,
        minutes=row.minutes,
        labeled_count=None if row.all_labels else count,
        seed=seed,
        resume=True,
        settings=("DATALOADER.NUM_WORKERS", 0, *row.settings),
    )
    minutes = None if resumed else (time.process_time() - start) / 60
    trained = TrainedRun(run)
    if trained.controls:  # to compare one network with one
        trained.predictor.networks["control1"] = trained.controls[:1]
        trained.networks.append("control1")
    by_network = trained.detect_by_network(test.samples)
    figures = {network: score(test, detections)["AP"] for network, detections in by_network.items()}
    write_json(run / "accuracy.json", figures | {"default": trained.network, "minutes": minutes})


def table(out: Path) -> Iterator[str]:
    """Yields the lines of a Markdown table of the finished runs in `out`. A cell has the mean and every seed."""

    def cell(runs: list[dict[str, float]], key: str) -> str:
        values = [run[key] for run in runs if run.get(key) is not None]
        listed = ", ".join(f"{value:.1f}" for value in values)
        return f"**{mean(values):.1f}** ({listed})" if len(values) > 1 else listed or "–"

    yield f"| Data | Row | {' | '.join(_COLUMNS.values())} | Minutes |"
    yield "|---" * 7 + "|"
    for name in SETS:
        for row in ROWS:
            runs = [json.loads(file.read_text()) for file in sorted((out / name / row).glob("*/accuracy.json"))]
            if runs:
                yield f"| {name} | {row} | {' | '.join(cell(runs, key) for key in (*_COLUMNS, 'minutes'))} |"


def main() -> None:
    """Trains each missing run in a process of its own, and prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds aquarium, fruits, pcb_defects and blood_cells, as YOLO")
    parser.add_argument("--out", type=Path, default=Path("output/accuracy"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS)[:4])
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS)[:2], help="none only prints the table")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        keep_freed_memory()  # as the command does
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

    jobs = [(name, row, seed) for row in args.rows for seed in args.seeds for name in args.sets]
    with ThreadPoolExecutor(args.jobs) as pool:
        failed = any(list(pool.map(start, jobs)))
    print(*table(args.out), sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
