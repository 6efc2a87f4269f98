#!/usr/bin/env python
"""The AP of a run's fused teachers on its validation set, for each TEST.FUSION_IOU."""

import argparse
from pathlib import Path

from cst_d2.data.catalog import load_datasets
from cst_d2.ensemble.fusion import fuse
from cst_d2.ensemble.pairing import fuse_detections_in_pairs
from cst_d2.evaluation.scores import score
from cst_d2.inference.run import TrainedRun


def main() -> None:
    """Print the AP of each teacher, and of their fusion at each IoU."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = TrainedRun(parser.parse_args().run, "fused")
    dataset = load_datasets(run.cfg.DATASETS.TEST, scoring=True)
    detections = run.detect_by_network(dataset.samples)
    for name in ("teacher1", "teacher2"):
        print(f"{name}  {score(dataset, detections[name])['AP']:.2f}")

    pairs = list(zip(detections["teacher1"], detections["teacher2"], strict=True))
    for iou in (0.5, 0.55, 0.6, 0.65, 0.7, 0.8):
        if run.cfg.MODEL.FUSE_IN_PAIRS:
            uncapped = [fuse_detections_in_pairs(first, second, iou) for first, second in pairs]
        else:
            uncapped = [fuse(pair, iou=iou) for pair in pairs]
        fused = [in_image[: run.cfg.TEST.DETECTIONS_PER_IMAGE] for in_image in uncapped]
        print(f"IoU {iou:.2f}  {score(dataset, fused)['AP']:.2f}")


if __name__ == "__main__":
    main()
