"""LabelMe JSON."""

import math
from pathlib import Path
from typing import Any

from cst_d2.datasets.formats.sidecars import attach_images
from cst_d2.datasets.labels import Files, Labels, Record, looks_like, read_json, stated_size
from cst_d2.datasets.paths import walk
from cst_d2.datasets.shapes import Shape, as_objects, ellipse, enclosing

SIGN = rb'"shapes"\s*:'
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_RESERVED = ("__ignore__", "_background_")


def find(path: Path, files: Files) -> list[Path]:
    jsons = files[".json"] if path.is_dir() and len(files[".json"]) > len(files[".xml"]) else []
    return [path] if any(looks_like(file, SIGN) for file in jsons) else []


def read(root: Path, images: Path | None) -> Labels:
    labels, embedded = Labels(root), []
    for file in sorted(walk(root, {".json"}), key=str):
        with labels.skipping(file):
            if isinstance(content := read_json(file), dict) and "shapes" in content:
                labels.records.append(record := _record(file, content, labels))
                embedded += [record] * bool(content.get("imageData"))
    labels.reorder(sorted(labels.classes))
    attach_images(labels, images)
    for record in embedded:
        if record.file is None:
            record.note("has its picture only in imageData, and embedded pictures are not read; save it as a file")
    return labels


def _record(file: Path, content: dict[str, Any], labels: Labels) -> Record:
    size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
    record, shapes = Record(file, str(content.get("imagePath") or "").strip(), size=size), []
    for number, shape in enumerate(content["shapes"] or [], start=1):
        with labels.skipping(file, place := f"shape {number}", record):
            if (kind := (shape.get("shape_type") or "polygon").strip().lower()) in _WITHOUT_AREA:
                record.note(f"{place} is a {kind}, which has no box; left out")
            elif (name := str(shape["label"]).strip().lower()) in _RESERVED:
                record.note(f"{place} has LabelMe's reserved label {name}, which is no class; left out")
            else:
                points = [float(value) for x, y in shape["points"] for value in (x, y)]
                box, outline = enclosing(points), points if kind == "polygon" else []
                if kind == "circle":
                    radius = math.dist(points[:2], points[2:4])
                    box, outline = ellipse(points[0], points[1], radius, radius)
                group = None if kind == "rectangle" else shape.get("group_id")
                shapes.append(Shape(place, labels.category(shape["label"]), box, outline, group))
    record.annotations = as_objects(shapes)
    return record
