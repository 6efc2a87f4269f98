#!/usr/bin/env python
"""Compares the ways to run a detector: their file's size, their AP, and their CPU time for an image on one core.

The ways take turns on each image, so a busy machine slows them alike. Start-up and decoding are left out.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
import torch
from tabulate import tabulate

from cst_d2.datasets.classes import align_classes
from cst_d2.datasets.reading import read_truth
from cst_d2.evaluation.scores import score
from cst_d2.export.run import export_run
from cst_d2.export.runner import OnnxDetector
from cst_d2.inference.predictor import Predictor
from cst_d2.inference.run import TrainedRun
from cst_d2.media.images import read_image
from cst_d2.structures.detections import Detections

type Detect = Callable[[np.ndarray], Detections]


def in_pytorch(run: TrainedRun, *, amp: bool) -> Detect:
    """Returns the run's default network without a threshold, with this value of TEST.AMP."""
    cfg = run.cfg.clone()
    cfg.TEST.AMP = amp
    predictor = Predictor(cfg, run.teachers, run.controls)
    return lambda image: predictor(image, run.network)[run.network]


def in_onnx_runtime(file: Path) -> Detect:
    """Returns the detector of an exported file without a threshold, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with patch("onnxruntime.SessionOptions", return_value=options):
        return OnnxDetector(file, threshold=0)


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run")
    parser.add_argument("data", type=Path, help="labels with the run's classes")
    parser.add_argument("--split", default="test")
    parser.add_argument("--count", type=int, help="of the first images; by default all")
    args = parser.parse_args()
    torch.set_num_threads(1)
    run = TrainedRun(args.run, device="cpu")
    dataset = align_classes(read_truth(args.data, args.split, None), run.classes)
    dataset = replace(dataset, samples=dataset.samples[: args.count])

    ways = {"PyTorch, float32": in_pytorch(run, amp=False), "PyTorch, TEST.AMP": in_pytorch(run, amp=True)}
    megabytes = {}
    for name, int8 in (("ONNX", False), ("ONNX, --int8", True)):
        with tempfile.TemporaryDirectory() as scratch:
            (file,) = export_run(run, "onnx", Path(scratch, "model.onnx"), int8=int8)
            megabytes[name] = file.stat().st_size / 1e6
            ways[name] = in_onnx_runtime(file)

    seconds = dict.fromkeys(ways, 0.0)
    detections: dict[str, list[Detections]] = {name: [] for name in ways}
    for detect in ways.values():  # to warm up
        detect(read_image(dataset.samples[0].file))
    for sample in dataset.samples:
        image = read_image(sample.file)
        for name, detect in ways.items():
            start = time.process_time()
            detections[name].append(detect(image))
            seconds[name] += time.process_time() - start

    count = len(dataset.samples)
    lines = [
        [name, megabytes.get(name), score(dataset, detections[name])["AP"], seconds[name] / count] for name in ways
    ]
    print(f"{run.network} on {count} images")
    print(tabulate(lines, ["Way", "MB", "AP", "Seconds"], "github", floatfmt=("", ".1f", ".2f", ".3f")))


if __name__ == "__main__":
    main()
