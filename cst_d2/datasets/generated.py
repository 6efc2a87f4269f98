"""Generated pictures of shapes on cluttered backgrounds, so that the demo and the tests need no data."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cst_d2.structures.coco import writing_coco

_CORNERS = {"disc": 48, "square": 4, "triangle": 3}


def _scene(rng: np.random.Generator, size: int) -> tuple[np.ndarray, list[tuple[int, list[int]]]]:
    """A picture, and the class and COCO box of each shape in it. Colour says nothing about the class."""
    image = cv2.resize(rng.integers(20, 110, (4, 4, 3), dtype=np.uint8), (size, size), interpolation=cv2.INTER_CUBIC)
    for start, end in rng.integers(size, size=(4, 2, 2)).tolist():
        cv2.line(image, start, end, rng.integers(60, 200, 3).tolist(), 1, cv2.LINE_AA)
    shapes = []
    placed: list[tuple[np.ndarray, float]] = []
    for _ in range(rng.integers(2, 7)):
        radius = size * rng.uniform(0.1, 0.2)
        centre = rng.uniform(radius, size - radius, 2)
        if any(np.linalg.norm(centre - other) < 0.9 * (radius + reach) for other, reach in placed):
            continue
        placed.append((centre, radius))
        category = int(rng.integers(len(_CORNERS)))
        corners = list(_CORNERS.values())[category]
        angles = rng.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
        outline = (centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)).astype(np.int32)
        cv2.fillConvexPoly(image, outline, rng.integers(130, 256, 3).tolist(), cv2.LINE_AA)
        shapes.append((category, list(cv2.boundingRect(outline))))
    return (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8), shapes


def write_shapes(folder: Path, count: int, seed: int, size: int = 128) -> Path:
    """Write `count` pictures into `folder`, and their labels as COCO JSON beside it. Returns that file."""
    folder.mkdir(parents=True, exist_ok=True)
    labels = folder.with_suffix(".json")
    with writing_coco(labels, list(_CORNERS), info={}) as add:
        for number in range(1, count + 1):
            image, shapes = _scene(np.random.default_rng([seed, number]), size)
            name = f"{folder.name}/{number:04d}.png"
            Image.fromarray(image).save(folder.parent / name)
            entries = (
                {"category_id": at + 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0} for at, box in shapes
            )
            add(name, size, size, entries)
    return labels
