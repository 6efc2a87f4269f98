#!/usr/bin/env python
"""Generates pictures of arrows, whose four classes differ only in the direction that they point in.

    python benchmarks/arrows.py arrows
    cst-d2 train --labeled arrows/labeled.json --unlabeled arrows/unlabeled --val arrows/val.json --out RUN

A run that flips or turns its images cannot tell these classes apart.
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

DIRECTIONS = {"right": 0, "down": 90, "left": 180, "up": 270}  # degrees, clockwise in the picture
IMAGE_COUNTS = {"labeled": 40, "unlabeled": 200, "val": 60}
_MOST_TILT_DEGREES = 12


def _arrow_outline(degrees: float, rng: np.random.Generator) -> np.ndarray:
    """Returns the (7, 2) corners of an arrow of length 2 around the origin, with random proportions."""
    shaft = rng.uniform(0.15, 0.3)
    head = rng.uniform(0.5, 0.75)
    neck = rng.uniform(0.0, 0.35)
    outline = np.array([(-1, -shaft), (neck, -shaft), (neck, -head), (1, 0), (neck, head), (neck, shaft), (-1, shaft)])
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return outline @ np.array([[cosine, sine], [-sine, cosine]])


def _draw_picture(size: int, rng: np.random.Generator) -> tuple[np.ndarray, list[tuple[int, list[int]]]]:
    """Returns a cluttered (size, size, 3) picture, and the class and the COCO box of each arrow in it."""
    colours = rng.integers(20, 110, (4, 4, 3), dtype=np.uint8)
    image = cv2.resize(colours, (size, size), interpolation=cv2.INTER_CUBIC)
    for start, end in rng.integers(size, size=(4, 2, 2)).tolist():
        cv2.line(image, start, end, rng.integers(60, 200, 3).tolist(), 1, cv2.LINE_AA)

    arrows = []
    placed: list[tuple[np.ndarray, float]] = []
    for _ in range(rng.integers(3, 8)):
        radius = size * rng.uniform(0.09, 0.17)
        centre = rng.uniform(1.1 * radius, size - 1.1 * radius, 2)
        if any(np.linalg.norm(centre - other) < radius + other_radius for other, other_radius in placed):
            continue
        placed.append((centre, radius))
        category = int(rng.integers(len(DIRECTIONS)))
        degrees = list(DIRECTIONS.values())[category] + rng.uniform(-_MOST_TILT_DEGREES, _MOST_TILT_DEGREES)
        outline = (centre + radius * _arrow_outline(degrees, rng)).round().astype(np.int32)
        cv2.fillPoly(image, [outline], rng.integers(130, 256, 3).tolist(), cv2.LINE_AA)
        arrows.append((category, list(cv2.boundingRect(outline))))
    noisy = image + rng.normal(0, 6, image.shape)
    return noisy.clip(0, 255).astype(np.uint8), arrows


def write_arrows(folder: Path, count: int, seed: int, size: int = 160) -> Path:
    """Writes `count` pictures into `folder`, and returns the COCO file with their labels, which lies beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    images = []
    annotations: list[dict[str, object]] = []
    for number in range(1, count + 1):
        pixels, arrows = _draw_picture(size, np.random.default_rng([seed, number]))
        name = f"{folder.name}/{number:04d}.png"
        Image.fromarray(pixels).save(folder.parent / name)
        images.append({"id": number, "file_name": name, "width": size, "height": size})
        for category, box in arrows:
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": category, "bbox": box})
    categories = [{"id": category, "name": name} for category, name in enumerate(DIRECTIONS)]
    label_file = folder.with_suffix(".json")
    label_file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return label_file


def main() -> None:
    """Writes the labelled, unlabelled and validation pictures."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder to write into")
    out = parser.parse_args().out
    for seed, (name, count) in enumerate(IMAGE_COUNTS.items()):
        write_arrows(out / name, count, seed)
    (out / "unlabeled.json").unlink()


if __name__ == "__main__":
    main()
