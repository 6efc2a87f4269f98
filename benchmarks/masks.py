#!/usr/bin/env python
"""How well `cst-d2 masks` recovers true masks from their boxes alone: the mean IoU over all objects."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from pycocotools import mask as rle

from cst_d2.datasets.reading import read_labels
from cst_d2.datasets.snapshot import write_coco
from cst_d2.pseudo_masks.segmenters import DEFAULT_MODEL, ELLIPSE
from cst_d2.pseudo_masks.write import write_masks


def main() -> None:
    """Print a row of a Markdown table for each data set and model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="label files with true masks")
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL, ELLIPSE])
    args = parser.parse_args()
    print("| Data | Model | Objects | Mean IoU | Seconds an image |\n|---|---|---|---|---|")
    for data in args.data:
        dataset = read_labels(data)
        labels = [(sample, label) for sample in dataset.samples for label in sample.annotations]
        for model in args.models:
            with tempfile.TemporaryDirectory() as scratch:
                boxes, out = Path(scratch, "boxes.json"), Path(scratch, "masks.json")
                write_coco(dataset, boxes, masks=False)
                start = time.perf_counter()
                write_masks(boxes, out, model)
                seconds = (time.perf_counter() - start) / len(dataset.samples)
                entries = json.loads(out.read_bytes())["annotations"]
            ious = [
                rle.iou([entry["segmentation"]], [label.mask.encoded(sample.height, sample.width)], [0]).item()
                for entry, (sample, label) in zip(entries, labels, strict=True)
                if label.mask and not label.crowd
            ]
            print(f"| {data.name} | {model} | {len(ious)} | {np.mean(ious):.3f} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
