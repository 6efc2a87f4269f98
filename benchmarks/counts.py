#!/usr/bin/env python
"""How well short runs on 20 labelled images count, and whether the intervals in their verdicts hold.

Each draw is an ordinary run without a validation set or unlabelled images. A stopped one is resumed. The truth is what
the run scores on the test split.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import cst_d2
from cst_d2.datasets.reading import read_labels
from cst_d2.datasets.snapshot import write_coco
from cst_d2.runs.folder import RunFolder, marked_network
from cst_d2.utils.files import write_json

SIDES = {"aquarium": 320, "blood_cells": 224}  # the long side of each set's images; small, to save time
_LABELED = 20
_TOLERATED_BIAS = 0.12


def run_draw(labels: Path, run: Path, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Trains on one draw of a data set's training images. Returns its figures on the test split and its intervals."""
    training = read_labels(labels, split="train")
    positions = sorted(np.random.default_rng(seed).permutation(len(training.samples))[:_LABELED])
    drawn = run.with_suffix(".json")
    write_coco(replace(training, samples=[training.samples[position] for position in positions]), drawn)
    pairs = [word for pair in settings.items() for word in pair]
    cst_d2.train(labeled=drawn, out=run, seed=seed, resume=True, settings=pairs)

    results = RunFolder(run).read_results()
    network = marked_network(results) or "teacher1"
    stated = results[network]
    tested = cst_d2.evaluate(run, labels, split="test")[network]
    return {
        "count_bias": tested["count_bias"],
        "count_interval": (stated["cross_validated"] or {}).get("interval"),
        "AP": tested["AP"],
        "AP_interval": stated["AP_interval"],
    }


def covers(interval: list[float] | None, truth: float) -> bool:
    """Says whether an interval was stated and holds the truth."""
    return interval is not None and interval[0] <= truth <= interval[1]


def describe(interval: list[float] | None, truth: float, form: str) -> str:
    """Returns three cells of a table: the truth, the interval, and whether that covers it."""
    stated = " to ".join(format(end, form) for end in interval) if interval else "none"
    return f"{truth:{form}} | {stated} | {'yes' if covers(interval, truth) else 'no'}"


def main() -> None:
    """Makes each missing draw, and prints a Markdown table of all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds aquarium and blood_cells, as YOLO")
    parser.add_argument("--out", type=Path, default=Path("output/counts"))
    parser.add_argument("--sets", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--side", type=int, help="the images' long side, for all sets")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    draws = {}
    for name in args.sets:
        side = args.side or SIDES[name]
        settings = {"DATALOADER.NUM_WORKERS": 0, "SOLVER.MAX_ITER": args.steps, "INPUT.MAX_SIZE_TEST": side}
        for seed in args.seeds:
            run = args.out / f"{name}_{seed}_{args.steps}_{side}"
            figures_file = run / "counts.json"
            if not figures_file.exists():
                write_json(figures_file, run_draw(args.data / name / "data.yaml", run, seed, settings))
            draws[name, seed] = json.loads(figures_file.read_text())

    print("| Data | Seed | Error of the total | Stated interval | Covers | AP | Stated interval | Covers |")
    print("|---" * 8 + "|")
    for (name, seed), draw in draws.items():
        count_cells = describe(draw["count_interval"], draw["count_bias"], "+.0%")
        print(f"| {name} | {seed} | {count_cells} | {describe(draw['AP_interval'], draw['AP'], '.1f')} |")
    close = sum(abs(draw["count_bias"]) <= _TOLERATED_BIAS for draw in draws.values())
    counts_covered = sum(covers(draw["count_interval"], draw["count_bias"]) for draw in draws.values())
    aps_covered = sum(covers(draw["AP_interval"], draw["AP"]) for draw in draws.values())
    print(f"\nOf {len(draws)} draws, {close} are within {_TOLERATED_BIAS:.0%}.", end=" ")
    print(f"The interval covers the count in {counts_covered}, and AP in {aps_covered}.")


if __name__ == "__main__":
    main()
