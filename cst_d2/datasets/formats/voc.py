"""Pascal VOC XML."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from cst_d2.datasets.formats.sidecars import attach_images
from cst_d2.datasets.labels import Files, Labels, Record, flag, looks_like, read_lines, read_xml, stated_size
from cst_d2.datasets.paths import descend, walk
from cst_d2.datasets.review import UNREVIEWED
from cst_d2.datasets.shapes import Box, enclosing, rotated_box, stated_rotation
from cst_d2.structures.dataset import Annotation
from cst_d2.utils.errors import UserError

SIGN = rb"<(\w+:)?annotation[\s>]"


def find(path: Path, files: Files) -> list[Path]:
    return [path] if path.is_dir() and any(looks_like(file, SIGN) for file in files[".xml"]) else []


def read(root: Path, images: Path | None) -> Labels:
    labels = Labels(root)
    folder = annotations if (annotations := descend(root, "Annotations")).is_dir() else root
    for file in sorted(walk(folder, {".xml"}), key=str):
        with labels.skipping(file):
            if (element := read_xml(file)).tag == "annotation":
                # VOC counts pixels from 1, but CVAT, Label Studio and LabelImg write the same corners as in their
                # other formats. Only Roboflow adds 1, to all four.
                offset = int(element.findtext("source/database", "").strip().lower().startswith("roboflow"))
                labels.records.append(parse(file, element, labels, offset))
    if not labels.records and not labels.errors:
        raise UserError(f"{root} has no Pascal VOC file: none of its XML files starts with <annotation>.")
    labels.reorder(sorted(labels.classes))
    if (listed := root / "labelmap.txt").is_file() and any(
        line.startswith(f"{UNREVIEWED}:") for line in read_lines(listed)
    ):
        labels.category(UNREVIEWED)  # as CVAT's COCO and YOLO exports list it, by which untouched boxes are looked for
    attach_images(labels, images)
    return labels


def parse(file: Path, root: Element, labels: Labels, offset: int = 0) -> Record:
    """One file's objects, with `offset` taken off each corner. Their classes are added to `labels`."""
    size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
    record = Record(file, root.findtext("filename", "").strip(), size=size)
    for number, node in enumerate(root.findall("object"), start=1):
        with labels.skipping(file, place := f"object {number}", record):
            box, difficult = enclosing(value - offset for value in _box(node)), flag(node.findtext("difficult"))
            record.annotations.append(
                (place, Annotation(box, labels.category(node.findtext("name")), False, difficult))
            )
    return record


def _box(node: Element) -> Box:
    if values := {child.tag: child.text or "" for child in node.findall("robndbox/*")}:  # roLabelImg's
        x, y, width, height, angle = (float(values[key]) for key in ("cx", "cy", "w", "h", "angle"))
        return rotated_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle))
    corners = {child.tag: child.text or "" for child in node.findall("bndbox/*")}
    if not corners and (points := [each for each in node.iterfind("polygon//*") if each.tag[0] in "xy"]):
        axes = ([point.text for point in points if point.tag[0] == axis] for axis in "xy")
        return enclosing(value for point in zip(*axes, strict=True) for value in point)
    attributes = {  # CVAT's
        each.findtext("name", "").strip().lower(): each.findtext("value")
        for each in node.findall("attributes/attribute")
    }
    box = enclosing(corners[key] for key in ("xmin", "ymin", "xmax", "ymax"))
    return rotated_box(box, stated_rotation(attributes))
