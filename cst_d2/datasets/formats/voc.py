"""Reads Pascal VOC's XML, which has one file for each image."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from cst_d2.datasets.formats.finder import Finder
from cst_d2.datasets.formats.sidecars import attach_images
from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.parsers import flag, looks_like, read_lines, read_xml, stated_size
from cst_d2.datasets.paths import descend, walk
from cst_d2.datasets.review import UNREVIEWED
from cst_d2.datasets.shapes import Box, centred_box, enclosing, rotated_box, stated_rotation
from cst_d2.structures.dataset import Annotation
from cst_d2.utils.errors import UserError

_SIGN = rb"<(\w+:)?annotation[\s>]"


def find(path: Path, files: Files) -> list[Path]:
    """Returns the folder if it holds Pascal VOC files."""
    return [path] if path.is_dir() and any(looks_like(file, _SIGN) for file in files[".xml"]) else []


def read(root: Path, finder: Finder) -> Labels:
    """Reads the VOC files at any depth in a folder's `Annotations/`, or else in the folder, and finds their images."""
    labels = Labels(root)
    annotations_folder = descend(root, "Annotations")
    folder = annotations_folder if annotations_folder.is_dir() else root
    for file in sorted(walk(folder, {".xml"}), key=str):
        with labels.skipping(file):
            element = read_xml(file)
            if element.tag == "annotation":
                # VOC counts pixels from 1, but CVAT, Label Studio and LabelImg write the same corners as in their
                # other formats. Only Roboflow adds 1, to all four.
                is_roboflow = element.findtext("source/database", "").strip().lower().startswith("roboflow")
                labels.records.append(parse(file, element, labels, offset=1 if is_roboflow else 0))
    if not labels.records and not labels.errors:
        raise UserError(f"{root} has no Pascal VOC file: none of its XML files starts with <annotation>.")
    labels.reorder(sorted(labels.classes))

    label_map = root / "labelmap.txt"  # CVAT's
    if label_map.is_file():
        labels.used.add(label_map)
        if any(line.startswith(f"{UNREVIEWED}:") for line in read_lines(label_map)):
            labels.category(UNREVIEWED)  # as in CVAT's COCO and YOLO exports: the sign that a model's boxes may remain
    attach_images(labels, finder)
    return labels


def parse(file: Path, root: Element, labels: Labels, offset: int = 0) -> Record:
    """Returns the objects in one VOC file, as a record without its image.

    Args:
        file: The label file.
        root: Its content, as `read_xml` gives it.
        labels: The data set, which gets any new class and any error.
        offset: What is taken off each coordinate.
    """
    size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
    record = Record(file, root.findtext("filename", "").strip(), size=size)
    for number, node in enumerate(root.iterfind("object"), start=1):
        place = f"object {number}"
        with labels.skipping(file, place, record):
            box = enclosing(value - offset for value in _box(node))
            category = labels.category(node.findtext("name"))
            record.annotations.append((place, Annotation(box, category, difficult=flag(node.findtext("difficult")))))
    return record


def _box(node: Element) -> Box:
    """Returns the upright box of an object that is a box, a rotated box or a polygon."""
    rotated = _child_texts(node, "robndbox")  # roLabelImg's
    if rotated:
        x, y, width, height, radians = (float(rotated[key]) for key in ("cx", "cy", "w", "h", "angle"))
        return rotated_box(centred_box(x, y, width, height), math.degrees(radians))

    corners = _child_texts(node, "bndbox")
    if not corners:
        xs = [child.text for child in node.iterfind("polygon//*") if child.tag.startswith("x")]
        ys = [child.text for child in node.iterfind("polygon//*") if child.tag.startswith("y")]
        if xs or ys:
            return enclosing(value for point in zip(xs, ys, strict=True) for value in point)

    attributes = {  # CVAT's
        attribute.findtext("name", "").strip().lower(): attribute.findtext("value")
        for attribute in node.iterfind("attributes/attribute")
    }
    box = enclosing(corners[key] for key in ("xmin", "ymin", "xmax", "ymax"))
    return rotated_box(box, stated_rotation(attributes))


def _child_texts(node: Element, tag: str) -> dict[str, str]:
    return {child.tag: child.text or "" for child in node.iterfind(f"{tag}/*")}
