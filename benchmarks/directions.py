#!/usr/bin/env python
"""Counts how often the plan finds that a flip or turn swaps two classes, over random draws of labelled images.

That should never happen on real sets whose classes have no direction, and always on arrows (benchmarks/arrows.py).
"""

import argparse
from pathlib import Path

import numpy as np

from cst_d2.datasets.reading import list_splits, read_labels
from cst_d2.planning.directions import find_swapped_classes
from cst_d2.semisup.cached.orientation import Orientation


def main() -> None:
    """Prints a row for each data set and each number of labelled images."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, nargs="+", help="label files, such as data.yaml")
    parser.add_argument("--images", type=int, nargs="+", default=[8, 20, 60], help="labelled images in a draw")
    parser.add_argument("--draws", type=int, default=20)
    args = parser.parse_args()

    print("| Data | Images | Draws | Lose the turns | Lose the horizontal flip |\n|---|---|---|---|---|")
    for label_file in args.labels:
        samples = read_labels(label_file, split="train" if list_splits(label_file) else None).samples
        for count in args.images:
            without_turns = without_flip = 0
            for seed in range(args.draws):
                drawn = np.random.default_rng(seed).permutation(len(samples))[:count]
                swaps = find_swapped_classes([samples[index] for index in drawn])
                without_turns += bool(swaps)
                without_flip += Orientation(mirror_x=True) in swaps
            print(f"| {label_file} | {count} | {args.draws} | {without_turns} | {without_flip} |", flush=True)


if __name__ == "__main__":
    main()
