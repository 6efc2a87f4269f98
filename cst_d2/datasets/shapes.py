"""Turns the shapes that labelling tools draw into boxes and outlines.

Boxes are x1, y1, x2, y2, and points are flat lists: x, y, x, y, ... Angles are in degrees, clockwise on the image.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cst_d2.structures.dataset import Annotation
from cst_d2.structures.masks import Polygons

Box = tuple[float, float, float, float]

_ELLIPSE_POINTS = 32
_LARGEST_COORDINATE = 1e6  # of an outline that is kept; its box is reported when it meets the image


class Shape(NamedTuple):
    """One thing that a person drew, which is an object or a part of one."""

    place: str  # in its file, such as "shape 2"
    category: int
    box: Box
    outline: Sequence[float] = ()
    group: object = None  # shapes with one class and one group are parts of one object


def enclosing(coordinates: Iterable[Any]) -> Box:
    """Returns the box around some points, whose coordinates may be text. It is all NaN if any of them is not finite."""
    values = [float(value) for value in coordinates]
    if len(values) % 2:
        raise ValueError("an outline has an odd number of coordinates")
    if not all(map(math.isfinite, values)):
        return math.nan, math.nan, math.nan, math.nan
    xs = values[::2] or [0.0]
    ys = values[1::2] or [0.0]
    return min(xs), min(ys), max(xs), max(ys)


def centred_box(x: float, y: float, width: float, height: float) -> Box:
    """Returns the box with this centre and size."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def rotated(points: Sequence[float], degrees: float, pivot: Sequence[float]) -> list[float]:
    """Returns the points turned about `pivot`, which is an x and a y."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    pivot_x, pivot_y = pivot
    turned = []
    for x, y in zip(points[::2], points[1::2], strict=True):
        right, down = x - pivot_x, y - pivot_y
        turned.append(round(pivot_x + right * cos - down * sin, 6))
        turned.append(round(pivot_y + right * sin + down * cos, 6))
    return turned


def rotated_box(box: Box, degrees: float, pivot: Sequence[float] = ()) -> Box:
    """Returns the upright box around a rectangle that is turned about `pivot`, by default about its centre."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    corners = x1, y1, x2, y1, x2, y2, x1, y2
    centre = (x1 + x2) / 2, (y1 + y2) / 2
    return enclosing(rotated(corners, degrees, pivot or centre))


def stated_rotation(attributes: Any) -> float:
    """Returns the angle among the attributes that CVAT exports, or 0. A user's own attribute may have that name too."""
    try:
        return float(attributes["rotation"])
    except KeyError, TypeError, ValueError:
        return 0


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> tuple[Box, list[float]]:
    """Returns the box and the outline of an ellipse with this centre and these radii, turned about its centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    outline = []
    for step in range(_ELLIPSE_POINTS):
        angle = step * math.tau / _ELLIPSE_POINTS
        outline += [x + radius_x * math.cos(angle), y + radius_y * math.sin(angle)]
    if degrees:
        outline = rotated(outline, degrees, (x, y))
    return centred_box(x, y, 2 * half_width, 2 * half_height), outline


def as_objects(shapes: Iterable[Shape]) -> list[tuple[str, Annotation]]:
    """Joins the shapes of each group into one object, and returns every object with the place of its first shape."""
    groups: dict[object, list[Shape]] = defaultdict(list)
    for shape in shapes:
        key = shape.place if shape.group is None else (shape.category, str(shape.group))
        groups[key].append(shape)
    objects = []
    for group in groups.values():
        box = enclosing(value for shape in group for value in shape.box)
        is_plausible = all(abs(value) < _LARGEST_COORDINATE for value in box)
        mask = Polygons.of(shape.outline for shape in group) if is_plausible else None
        objects.append((group[0].place, Annotation(box, group[0].category, mask=mask)))
    return objects
