"""Reads LabelMe's JSON, which has one file for each image.

Polygons with one label and one group are one object. Points, lines, `__ignore__` shapes, and pictures that exist only
inside the JSON are reported and left out.
"""

import math
from pathlib import Path
from typing import Any

from cst_d2.datasets.formats.finder import Finder
from cst_d2.datasets.formats.sidecars import attach_images
from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.parsers import looks_like, read_json, stated_size
from cst_d2.datasets.paths import walk
from cst_d2.datasets.shapes import Box, Shape, as_objects, ellipse, enclosing

_SIGN = rb'"shapes"\s*:'
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_RESERVED_LABELS = ("__ignore__", "_background_")


def find(path: Path, files: Files) -> list[Path]:
    """Returns the folder if it holds LabelMe files, and more JSON files than XML files."""
    is_mostly_json = path.is_dir() and len(files[".json"]) > len(files[".xml"])
    return [path] if is_mostly_json and any(looks_like(file, _SIGN) for file in files[".json"]) else []


def read(root: Path, finder: Finder) -> Labels:
    """Reads the LabelMe files at any depth in a folder, and finds their images."""
    labels = Labels(root)
    with_embedded_picture = []
    for file in sorted(walk(root, {".json"}), key=str):
        with labels.skipping(file):
            content = read_json(file)
            if isinstance(content, dict) and "shapes" in content:
                record = _read_file(labels, file, content)
                labels.records.append(record)
                if content.get("imageData"):
                    with_embedded_picture.append(record)
    labels.reorder(sorted(labels.classes))
    attach_images(labels, finder)
    for record in with_embedded_picture:
        if record.file is None:
            record.note("has its picture only in imageData, and embedded pictures are not read; save it as a file")
    return labels


def _read_file(labels: Labels, file: Path, content: dict[str, Any]) -> Record:
    size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
    record = Record(file, str(content.get("imagePath") or "").strip(), size=size)
    shapes = []
    for number, shape in enumerate(content["shapes"] or [], start=1):
        place = f"shape {number}"
        with labels.skipping(file, place, record):
            kind = (shape.get("shape_type") or "polygon").strip().lower()
            if kind in _WITHOUT_AREA:
                record.note(f"{place} is a {kind}, which has no box; left out")
                continue
            name = str(shape["label"]).strip().lower()
            if name in _RESERVED_LABELS:
                record.note(f"{place} has LabelMe's reserved label {name}, which is no class; left out")
                continue
            box, outline = _geometry(kind, shape["points"])
            group = None if kind == "rectangle" else shape.get("group_id")
            shapes.append(Shape(place, labels.category(shape["label"]), box, outline, group))
    record.annotations = as_objects(shapes)
    return record


def _geometry(kind: str, points: list[Any]) -> tuple[Box, list[float]]:
    """Returns a shape's box, and its outline if it has one."""
    coordinates = [float(value) for x, y in points for value in (x, y)]
    if kind == "circle":  # its centre, and a point on it
        radius = math.dist(coordinates[:2], coordinates[2:4])
        return ellipse(coordinates[0], coordinates[1], radius, radius)
    return enclosing(coordinates), coordinates if kind == "polygon" else []
