"""From the shapes that labelling tools draw to boxes and outlines. Points are flat lists: x, y, x, y, ..."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cst_d2.structures.dataset import Annotation
from cst_d2.structures.masks import Polygons

Box = tuple[float, float, float, float]


class Shape(NamedTuple):
    place: str  # in its file
    category: int
    box: Box
    outline: Sequence[float] = ()
    group: object = None  # shapes with one class and one group are parts of one object


def enclosing(coordinates: Iterable[Any]) -> Box:
    """The box around the points."""
    values = [float(value) for value in coordinates]
    if len(values) % 2:
        raise ValueError("an outline has an odd number of coordinates")
    if not all(map(math.isfinite, values)):
        return math.nan, math.nan, math.nan, math.nan
    xs, ys = values[::2] or [0.0], values[1::2] or [0.0]
    return min(xs), min(ys), max(xs), max(ys)


def rotated(points: Sequence[float], degrees: float, pivot: Sequence[float]) -> list[float]:
    """Clockwise as seen on the image."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = ((x - pivot[0], y - pivot[1]) for x, y in zip(points[::2], points[1::2], strict=True))
    return [round(v, 6) for x, y in offsets for v in (pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos)]


def rotated_box(box: Box, degrees: float, pivot: Sequence[float] = ()) -> Box:
    """The box around a rectangle that is rotated about `pivot`, by default its centre."""
    x1, y1, x2, y2 = box
    corners = x1, y1, x2, y1, x2, y2, x1, y2
    return enclosing(rotated(corners, degrees, pivot or ((x1 + x2) / 2, (y1 + y2) / 2))) if degrees else box


def stated_rotation(attributes: Any) -> float:
    """The degrees in the attributes that CVAT exports. A user's own attribute of that name may be any text."""
    try:
        return float(attributes["rotation"])
    except KeyError, TypeError, ValueError:
        return 0


def ellipse(x: float, y: float, across: float, down: float, degrees: float = 0) -> tuple[Box, list[float]]:
    """The box and the outline of an ellipse with this centre and these radii."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    wide, high = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
    angles = (step * math.tau / 32 for step in range(32))
    outline = [value for angle in angles for value in (x + across * math.cos(angle), y + down * math.sin(angle))]
    return (x - wide, y - high, x + wide, y + high), rotated(outline, degrees, (x, y)) if degrees else outline


def as_objects(shapes: Iterable[Shape]) -> list[tuple[str, Annotation]]:
    """Each object with the place of its first shape."""
    groups: dict[object, list[Shape]] = defaultdict(list)
    for shape in shapes:
        groups[shape.place if shape.group is None else (shape.category, str(shape.group))].append(shape)
    objects = []
    for group in groups.values():
        box = enclosing(value for shape in group for value in shape.box)
        mask = Polygons.of(shape.outline for shape in group) if all(abs(value) < 1e6 for value in box) else None
        objects.append((group[0].place, Annotation(box, group[0].category, mask=mask)))
    return objects
