"""Generated pictures of discs that bear distorted letters, the data of the miniature. See miniature.py."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

from cst_d2.structures.coco import Entry, writing_coco

SIDE = 64  # of a picture, in pixels
# Each letter's strokes, as paths over the keys of a telephone: 1 2 3 at the top, and 7 8 9 at the bottom.
LETTERS = {
    "A": "729 46",
    "E": "3179 45",
    "H": "17 39 46",
    "K": "17 349",
    "O": "13971",
    "P": "71364",
    "T": "13 28",
    "U": "1793",
    "X": "19 37",
    "Z": "1379",
}
_KEYS = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)], dtype=float)
_ZOOM = 4  # pictures are drawn this much larger, so that strokes may have any width and position
_MOST_TURN = np.radians(35)
_WOBBLE = 0.1  # the standard deviation of a key's position, where neighbouring keys are 1 apart
_PLACING_TRIES = 30


def write_glyphs(folder: Path, count: int, seed: int) -> Path:
    """Writes pictures of discs, each with a letter that is turned, mirrored, stretched and bent. That is its class.

    Args:
        folder: Where the pictures go.
        count: How many there are.
        seed: Decides what they show.

    Returns:
        The COCO file with their labels, which lies beside `folder` and appears last.
    """
    folder.mkdir(parents=True, exist_ok=True)
    label_file = folder.with_suffix(".json")
    with writing_coco(label_file, list(LETTERS), info={}) as add_image:
        for number in range(1, count + 1):
            rng = np.random.default_rng([seed, number])
            canvas = _background(rng)
            annotations = list(_draw_discs(rng, canvas))
            name = f"{folder.name}/{number:04d}.png"
            cv2.imwrite(str(folder.parent / name), cv2.resize(canvas, (SIDE, SIDE), interpolation=cv2.INTER_AREA))
            add_image(name, SIDE, SIDE, annotations)
    return label_file


def _background(rng: np.random.Generator) -> np.ndarray:
    """Returns a canvas of dark patches of colour, crossed by three thin lines."""
    side = SIDE * _ZOOM
    patches = rng.integers(0, 110, (5, 5, 3), dtype=np.uint8)
    canvas = cv2.resize(patches, (side, side), interpolation=cv2.INTER_CUBIC)
    for start, end in rng.integers(side, size=(3, 2, 2)).tolist():
        cv2.line(canvas, start, end, rng.integers(40, 180, 3).tolist(), _ZOOM)
    return canvas


def _draw_discs(rng: np.random.Generator, canvas: np.ndarray) -> Iterator[Entry]:
    """Draws as many discs as find room, all with different letters, and yields the COCO annotation of each."""
    unused_classes = rng.permutation(len(LETTERS)).tolist()
    discs: list[tuple[np.ndarray, int]] = []
    for _ in range(_PLACING_TRIES):
        radius = round(rng.uniform(9, 12) * _ZOOM)
        centre = rng.integers(radius, len(canvas) - radius, 2)
        if any(np.linalg.norm(centre - other) < radius + other_radius for other, other_radius in discs):
            continue
        discs.append((centre, radius))
        category = unused_classes.pop()
        cv2.circle(canvas, centre.tolist(), radius, rng.integers(150, 256, 3).tolist(), cv2.FILLED)
        _draw_letter(rng, canvas, list(LETTERS.values())[category], centre, radius)
        left, top = ((centre - radius) / _ZOOM).tolist()
        side = 2 * radius / _ZOOM
        yield {"category_id": category + 1, "bbox": [left, top, side, side], "area": side**2, "iscrowd": 0}


def _draw_letter(rng: np.random.Generator, canvas: np.ndarray, strokes: str, centre: np.ndarray, radius: int) -> None:
    """Draws one distorted letter in dark ink, on the disc that has this (x, y) `centre` and `radius`."""
    half_height = radius * rng.uniform(0.5, 0.65)
    half_width = half_height * rng.uniform(0.6, 1.0) * rng.choice([-1, 1])  # mirrored, so a flip keeps the class
    angle = rng.uniform(-_MOST_TURN, _MOST_TURN)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    keys = (_KEYS + rng.normal(0, _WOBBLE, _KEYS.shape)) * (half_width, half_height) @ rotation
    points = (keys + centre).round().astype(int).tolist()

    ink = rng.integers(0, 90, 3).tolist()
    thickness = round(rng.uniform(1.2, 2.5) * _ZOOM)
    for path in strokes.split():
        for start, end in pairwise(points[int(key) - 1] for key in path):
            cv2.line(canvas, start, end, ink, thickness)
