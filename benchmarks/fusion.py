#!/usr/bin/env python
"""The AP of a run's fused teachers on its validation set, for each TEST.FUSION_IOU."""

import argparse
from pathlib import Path

from cst_d2.data.catalog import load_datasets
from cst_d2.ensemble.fusion import fuse
from cst_d2.evaluation.evaluate import evaluate
from cst_d2.evaluation.scores import score
from cst_d2.inference.run import TrainedRun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = TrainedRun(parser.parse_args().run, "fused")
    evaluation = evaluate(run.cfg, run.teachers, load_datasets(run.cfg.DATASETS.TEST, scoring=True))
    assert evaluation
    cap, teachers = run.cfg.TEST.DETECTIONS_PER_IMAGE, ("teacher1", "teacher2")
    print(*(f"{name}  {evaluation.results[name]['AP']:.2f}" for name in teachers), sep="\n")
    for iou in (0.5, 0.55, 0.6, 0.65, 0.7, 0.8):
        pairs = zip(*(evaluation.detections[name] for name in teachers), strict=True)
        print(f"IoU {iou:.2f}  {score(evaluation.dataset, [fuse(pair, iou=iou)[:cap] for pair in pairs])['AP']:.2f}")


if __name__ == "__main__":
    main()
