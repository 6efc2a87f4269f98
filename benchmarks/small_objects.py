#!/usr/bin/env python
"""Generates frames of 640×512 pixels with objects of about 20, which the default detector sees in tiles.

python benchmarks/small_objects.py frames
cst-d2 train --labeled frames/labeled.json --val frames/val.json --out RUN
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cst_d2.structures.coco import Entry, writing_coco

FRAME_COUNTS = {"labeled": 40, "val": 12}
_WIDTH, _HEIGHT = 640, 512
_CORNER_COUNTS = {"disc": 24, "square": 4, "triangle": 3}  # each class is a regular polygon


def _draw_frame(rng: np.random.Generator) -> tuple[np.ndarray, list[Entry]]:
    """Returns a cluttered frame, and the COCO annotation of each of its 4 to 16 objects."""
    frame = cv2.resize(rng.integers(20, 130, (16, 20, 3), dtype=np.uint8), (_WIDTH, _HEIGHT))
    for start, end in rng.integers((_WIDTH, _HEIGHT), size=(25, 2, 2)).tolist():
        cv2.line(frame, start, end, rng.integers(60, 200, 3).tolist(), 1, cv2.LINE_AA)

    annotations = []
    for centre in rng.uniform(16, (_WIDTH - 16, _HEIGHT - 16), (rng.integers(4, 17), 2)):
        category = int(rng.integers(len(_CORNER_COUNTS)))
        corner_count = list(_CORNER_COUNTS.values())[category]
        angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, corner_count, endpoint=False)
        directions = np.column_stack([np.cos(angles), np.sin(angles)])
        outline = (centre + rng.uniform(9, 13) * directions).astype(np.int32)
        cv2.fillConvexPoly(frame, outline, rng.integers(110, 256, 3).tolist(), cv2.LINE_AA)
        annotations.append({"category_id": category + 1, "bbox": list(cv2.boundingRect(outline))})
    noisy = frame + rng.normal(0, 8, frame.shape)
    return noisy.clip(0, 255).astype(np.uint8), annotations


def main() -> None:
    """Writes the labelled and the validation frames."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder to write into")
    out = parser.parse_args().out
    for seed, (split, count) in enumerate(FRAME_COUNTS.items()):
        (out / split).mkdir(parents=True, exist_ok=True)
        with writing_coco(out / f"{split}.json", list(_CORNER_COUNTS), info={}) as add_image:
            for number in range(count):
                pixels, annotations = _draw_frame(np.random.default_rng([seed, number]))
                name = f"{split}/{number:04d}.png"
                Image.fromarray(pixels).save(out / name)
                add_image(name, _WIDTH, _HEIGHT, annotations)


if __name__ == "__main__":
    main()
