#!/usr/bin/env python
"""Peak memory and folder size of a default run on 100,000 unlabelled images, with both of its caches full."""

import argparse
import resource
import tempfile
from pathlib import Path

import cv2
import numpy as np

import cst_d2

# A short run, whose first steps already encode more views than the cache holds.
SETTINGS = {"SOLVER.MAX_ITER": 40, "INPUT.CACHE.FIRST_VIEWS": 350, "TEST.EVAL_PERIOD": 40, "SOLVER.PROBE_PERIOD": 20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="labelled photos with a validation split, such as the aquarium's")
    parser.add_argument("--images", type=int, default=100_000)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        (pool := Path(scratch, "pool")).mkdir()
        for _ in range(args.images):  # small files, which the run enlarges to its own image size
            pixels = cv2.resize(rng.integers(256, size=(6, 8, 3), dtype=np.uint8), (64, 48))
            cv2.imwrite(str(pool / f"{rng.bytes(8).hex()}.jpg"), pixels)
        run = cst_d2.train(labeled=args.data, unlabeled=pool, out=Path(scratch, "run"), settings=SETTINGS)
        size = sum(file.stat().st_size for file in run.rglob("*"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"Peak memory {peak / 1e9:.1f} GB, run folder {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
