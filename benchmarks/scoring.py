#!/usr/bin/env python
"""Fuses two teachers' generated detections and scores all three, beside one plain pycocotools evaluation."""

import argparse
import contextlib
import io
import time

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cst_d2.ensemble.fusion import fuse
from cst_d2.evaluation.scores import score
from cst_d2.structures.dataset import Annotation, Dataset, Sample
from cst_d2.structures.detections import Detections

CLASSES, OBJECTS, BOXES = 80, 7, 100


def scene(rng: np.random.Generator) -> tuple[Sample, Detections, Detections]:
    """Seven objects of three classes. Both teachers see the same 100 things, among them the objects, with noise."""
    corners = rng.uniform(0, 400, (BOXES, 2))
    boxes = np.hstack([corners, corners + rng.uniform(15, 240, (BOXES, 2))])
    likely = rng.choice(CLASSES, 12, replace=False)
    classes = np.concatenate([rng.choice(likely[:3], OBJECTS), rng.choice(likely, BOXES - OBJECTS)])
    labels = tuple(map(Annotation, map(tuple, boxes[:OBJECTS].tolist()), classes.tolist()))
    noise, sure = 0.06 * np.tile(boxes[:, 2:] - boxes[:, :2], 2), 0.4 * (np.arange(BOXES) < OBJECTS)
    first, second = (Detections(rng.normal(boxes, noise), sure + rng.uniform(0.05, 0.6, BOXES), classes) for _ in "12")
    return Sample("", 640, 640, labels), first, second


def plain_evaluation(samples: list[Sample], found: list[Detections]) -> tuple[float, float]:
    """Its seconds, from records in memory, and its AP."""

    def record(image: int, box: list[float], category: int) -> dict:
        width, height = box[2] - box[0], box[3] - box[1]
        return {"image_id": image, "category_id": category, "bbox": [*box[:2], width, height], "area": width * height}

    labels = [record(n, list(a.box), a.category) for n, sample in enumerate(samples) for a in sample.annotations]
    results = [
        record(n, box, category) | {"score": value}
        for n, each in enumerate(found)
        for box, value, category in zip(each.boxes.tolist(), each.scores.tolist(), each.classes.tolist(), strict=True)
    ]
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": n} for n in range(len(samples))],
            "categories": [{"id": n} for n in range(CLASSES)],
            "annotations": [label | {"id": n + 1, "iscrowd": 0} for n, label in enumerate(labels)],
        }
        truth.createIndex()
        scorer = COCOeval(truth, truth.loadRes(results), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return time.perf_counter() - start, 100 * scorer.stats[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    rng = np.random.default_rng(0)
    samples, first, second = map(list, zip(*(scene(rng) for _ in range(parser.parse_args().images)), strict=True))
    dataset = Dataset("generated", list(map(str, range(CLASSES))), samples)

    start = time.perf_counter()
    fused = [fuse(pair, iou=0.6)[:BOXES] for pair in zip(first, second, strict=True)]
    fusing = time.perf_counter() - start
    figures = [score(dataset, found) for found in (first, second, fused)]
    ours = time.perf_counter() - start
    plain, ap = plain_evaluation(samples, first)
    print(f"one plain evaluation {plain:.1f} s, AP {ap:.4f}")
    print(f"fusing {fusing:.1f} s, scoring three {ours - fusing:.1f} s: {ours / plain:.2f}×, AP {figures[0]['AP']:.4f}")


if __name__ == "__main__":
    main()
