"""Generated pictures of shapes on cluttered backgrounds, so that the demo and the tests need no data."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cst_d2.structures.coco import Entry, writing_coco

_CORNER_COUNTS = {"disc": 48, "square": 4, "triangle": 3}  # each class is a regular polygon


def write_shapes(folder: Path, count: int, seed: int, size: int = 128) -> Path:
    """Writes pictures of discs, squares and triangles, whose colours say nothing about their classes.

    Args:
        folder: Where the pictures go.
        count: How many there are.
        seed: Decides what they show.
        size: The side of each, in pixels.

    Returns:
        The COCO file with their labels, which lies beside `folder`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    label_file = folder.with_suffix(".json")
    with writing_coco(label_file, list(_CORNER_COUNTS), info={}) as add_image:
        for number in range(1, count + 1):
            rng = np.random.default_rng([seed, number])
            image = _background(rng, size)
            annotations = list(_draw_shapes(rng, image))
            noisy = (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8)
            name = f"{folder.name}/{number:04d}.png"
            Image.fromarray(noisy).save(folder.parent / name)
            add_image(name, size, size, annotations)
    return label_file


def _background(rng: np.random.Generator, size: int) -> np.ndarray:
    """Draws dark patches of colour, crossed by four lines."""
    patches = rng.integers(20, 110, (4, 4, 3), dtype=np.uint8)
    image = cv2.resize(patches, (size, size), interpolation=cv2.INTER_CUBIC)
    for start, end in rng.integers(size, size=(4, 2, 2)).tolist():
        cv2.line(image, start, end, rng.integers(60, 200, 3).tolist(), 1, cv2.LINE_AA)
    return image


def _draw_shapes(rng: np.random.Generator, image: np.ndarray) -> Iterator[Entry]:
    """Draws up to six shapes that hardly overlap, and yields the COCO annotation of each."""
    size = len(image)
    circles: list[tuple[np.ndarray, float]] = []  # around the shapes so far
    for _ in range(rng.integers(2, 7)):
        radius = size * rng.uniform(0.1, 0.2)
        centre = rng.uniform(radius, size - radius, 2)
        if any(np.linalg.norm(centre - other) < 0.9 * (radius + other_radius) for other, other_radius in circles):
            continue
        circles.append((centre, radius))
        category = int(rng.integers(len(_CORNER_COUNTS)))
        corner_count = list(_CORNER_COUNTS.values())[category]
        angles = rng.uniform(0, 2 * np.pi) + np.arange(corner_count) * 2 * np.pi / corner_count
        directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        outline = (centre + radius * directions).astype(np.int32)
        cv2.fillConvexPoly(image, outline, rng.integers(130, 256, 3).tolist(), cv2.LINE_AA)
        x, y, width, height = cv2.boundingRect(outline)
        yield {"category_id": category + 1, "bbox": [x, y, width, height], "area": width * height, "iscrowd": 0}
