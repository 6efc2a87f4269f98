"""LabelMe JSON."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from cst_d2.data.readers.labels import Box, Labels, Record, class_name, enclosing, parsing, read_json, stated_size
from cst_d2.data.readers.paths import walk
from cst_d2.data.readers.sidecars import gather, note_unlabeled
from cst_d2.structures.dataset import Annotation, Problem
from cst_d2.structures.masks import Polygons

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def is_labelme(content: object) -> bool:
    return isinstance(content, dict) and "shapes" in content


def read(root: Path, images: Path | None) -> Labels:
    names: dict[str, int] = {}
    problems: list[Problem] = []
    records = []
    for file in sorted(walk(root, {".json"}), key=str):
        if is_labelme(content := read_json(file)):
            with parsing(file):
                records.append(_record(file, content, names, problems))
    labels = gather(root, records, list(names), images)
    labels.problems += problems
    note_unlabeled(labels)
    return labels


def _record(file: Path, content: dict[str, Any], names: dict[str, int], problems: list[Problem]) -> Record:
    size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
    objects: dict[tuple[int, object], tuple[str, Box]] = {}
    outlines: dict[tuple[int, object], list[list[float]]] = defaultdict(list)
    for number, shape in enumerate(content["shapes"] or [], start=1):
        place = f"shape {number}"
        with parsing(file, place):
            if (kind := shape.get("shape_type")) in _WITHOUT_AREA:
                problems.append(Problem(str(file), f"{place} is a {kind}, which has no box; left out"))
                continue
            category = names.setdefault(class_name(shape["label"]), len(names))
            box = _box(kind, points := [(float(x), float(y)) for x, y in shape["points"]])
            # Outlines with one label and one group are parts of one object.
            group = shape.get("group_id")
            key = category, place if group is None or kind == "rectangle" else group
            place, earlier = objects.get(key, (place, box))
            objects[key] = place, enclosing(earlier + box)
            outlines[key].append(_outline(kind, points, box))
    annotations = [
        (place, Annotation(box, key[0], mask=Polygons.of(outlines[key]) if all(abs(v) < 1e6 for v in box) else None))
        for key, (place, box) in objects.items()
    ]
    return Record(file, str(content.get("imagePath") or ""), size=size, annotations=annotations)


def _box(kind: str | None, points: list[tuple[float, float]]) -> Box:
    if kind == "circle":
        (x, y), radius = points[0], math.dist(points[0], points[1])
        return x - radius, y - radius, x + radius, y + radius
    return enclosing(value for point in points for value in point)


def _outline(kind: str | None, points: list[tuple[float, float]], box: Box) -> list[float]:
    if kind == "circle":
        (x, y), radius, angles = points[0], (box[2] - box[0]) / 2, (step * math.tau / 32 for step in range(32))
        points = [(x + radius * math.cos(angle), y + radius * math.sin(angle)) for angle in angles]
    return [value for point in points for value in point] if kind in (None, "polygon", "circle") else []
