"""The writers of what Label Studio and CVAT import. Neither names a path of this computer."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring
from zipfile import ZipFile

from cst_d2.datasets.parsers import class_name
from cst_d2.datasets.paths import absolute, folded
from cst_d2.datasets.review import UNREVIEWED
from cst_d2.datasets.seal import CVAT, seal
from cst_d2.ensemble.fusion import prune
from cst_d2.outputs.names import flat_name
from cst_d2.outputs.prediction import Prediction, Write
from cst_d2.structures.coco import MODEL_LABELLED
from cst_d2.structures.detections import Detections
from cst_d2.utils.files import replacing, write_text
from cst_d2.utils.output_folders import IMAGES, SLASH

_PLACEHOLDER_CLASSES = ["object"]  # both tools need a class before a box can be drawn
_SAME_OBJECT_IOU = 0.5
_LONGEST_FILE_NAME = 255  # in bytes, on the usual file systems


def one_box_per_object(detections: Detections) -> Detections:
    """Keeps the best of the boxes that lie on one object, whatever their classes.

    AP rewards a second guess at an object's class or corners. A person would have to find it under the first one.
    """
    return prune(detections, _SAME_OBJECT_IOU)


@contextmanager
def label_studio(out: Path, classes: list[str]) -> Iterator[Write]:
    """Writes `tasks.json` and `label_config.xml` into `out`.

    The boxes are predictions, which become labels when a person submits them. Label Studio serves the images as local
    files, from the folder that holds `out`.
    """
    out = absolute(out)
    write_text(out / "label_config.xml", _xml_text(_label_studio_view(classes or _PLACEHOLDER_CLASSES)))
    separator = "\n"

    def write(image: Prediction) -> None:
        nonlocal separator
        served_path = PurePosixPath(*image.copy_for_browser(out).relative_to(out.parent).parts)
        task: dict[str, Any] = {"data": {"image": f"/data/local-files/?d={quote(bytes(served_path))}"}}
        if classes:
            regions = _label_studio_regions(image, classes)
            task["predictions"] = [{"model_version": MODEL_LABELLED["description"], "result": regions}]
        file.write(f"{separator}{json.dumps(task)}".encode())
        separator = ",\n"

    with replacing(out / "tasks.json") as file:
        file.write(b"[")
        yield write
        file.write(b"\n]\n")


def _label_studio_view(classes: list[str]) -> Element:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    labels = SubElement(view, "RectangleLabels", name="label", toName="image", canRotate="false")
    for name in classes:
        SubElement(labels, "Label", value=name)
    return view


def _label_studio_regions(image: Prediction, classes: list[str]) -> list[dict[str, Any]]:
    """Returns a region for each object. Its coordinates are percentages of the image's sides."""
    width, height = image.size
    detections = one_box_per_object(image.detections)
    rows = zip(detections.boxes.tolist(), detections.scores.tolist(), detections.classes.tolist(), strict=True)
    return [
        {
            "id": f"box{number}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "score": round(score, 5),
            "value": {
                "x": 100 * x1 / width,
                "y": 100 * y1 / height,
                "width": 100 * (x2 - x1) / width,
                "height": 100 * (y2 - y1) / height,
                "rotation": 0,
                "rectanglelabels": [classes[category]],
            },
        }
        for number, ((x1, y1, x2, y2), score, category) in enumerate(rows)
    ]


@contextmanager
def cvat(out: Path, classes: list[str]) -> Iterator[Write]:
    """Writes `cvat.zip` into `out`: a data set in the format "CVAT for images 1.1".

    CVAT's exports do not say which images a person has looked at. So each image gets a tag, and its boxes are sealed.
    """
    stems: set[str] = set()
    image_count = 0

    def write(image: Prediction) -> None:
        nonlocal image_count
        copy = image.copy_for_browser(out)
        name = _cvat_name(copy.relative_to(out).as_posix().removeprefix(f"{IMAGES}/"), image_count, stems)
        archive.write(copy, f"images/{name}")
        image_nodes.write(_xml_text(_cvat_image(image, image_count, name, classes)).encode())
        image_count += 1

    with (
        replacing(out / "cvat.zip") as file,
        ZipFile(file, "w", strict_timestamps=False) as archive,
        TemporaryFile(dir=out) as image_nodes,  # a zip file is written one member at a time, and the XML comes last
    ):
        yield write
        with archive.open("annotations.xml", "w", force_zip64=True) as xml:
            xml.write(b'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n')
            xml.write(_xml_text(_cvat_meta(classes or _PLACEHOLDER_CLASSES, image_count)).encode())
            image_nodes.seek(0)
            xml.writelines(image_nodes)
            xml.write(b"</annotations>\n")


def _cvat_name(path: str, number: int, taken_stems: set[str]) -> str:
    """Names an image in the archive by its `path`, and adds the name's stem to `taken_stems`.

    If the name is taken, or too long to be unpacked, the image's `number` takes the place of its outer folders.
    """
    name = flat_name(path)
    if _folded_stem(name) in taken_stems or len(name.encode()) > _LONGEST_FILE_NAME:
        prefix = f"{number}{SLASH}"
        while len(f"{prefix}{name}".encode()) > _LONGEST_FILE_NAME:
            name = name.partition(SLASH)[2] or name[1:]
        name = prefix + name
    taken_stems.add(_folded_stem(name))
    return name


def _folded_stem(name: str) -> str:
    return folded(PurePosixPath(name).stem)


def _cvat_image(image: Prediction, number: int, name: str, classes: list[str]) -> Element:
    width, height = image.size
    node = Element("image", id=str(number), name=name, width=str(width), height=str(height))
    detections = seal(one_box_per_object(image.detections), classes, image.size, CVAT)
    for box, category in zip(detections.boxes, detections.classes, strict=True):
        corners = {key: f"{value:.2f}" for key, value in zip(("xtl", "ytl", "xbr", "ybr"), box, strict=True)}
        SubElement(node, "box", corners, label=class_name(classes[category]), source="auto", occluded="0", z_order="0")
    SubElement(node, "tag", label=UNREVIEWED, source="auto")
    return node


def _cvat_meta(classes: list[str], image_count: int) -> Element:
    meta = Element("meta")
    task = SubElement(meta, "task")
    SubElement(task, "size").text = str(image_count)
    SubElement(task, "mode").text = "annotation"
    labels = SubElement(task, "labels")
    for name, label_type in [*((name, "any") for name in classes), (UNREVIEWED, "tag")]:
        label = SubElement(labels, "label")
        SubElement(label, "name").text = name
        SubElement(label, "type").text = label_type
    return meta


def _xml_text(node: Element) -> str:
    indent(node)
    return tostring(node, encoding="unicode") + "\n"
