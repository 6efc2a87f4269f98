"""Writers of what Label Studio and CVAT import. Neither names a path of this computer."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring
from zipfile import ZipFile

import numpy as np

from cst_d2.datasets.labels import class_name
from cst_d2.datasets.paths import absolute
from cst_d2.datasets.review import UNREVIEWED, sealed
from cst_d2.outputs.prediction import Prediction, Write
from cst_d2.structures.coco import MODEL_LABELLED
from cst_d2.utils.files import replacing, write_text
from cst_d2.utils.output_folders import SLASH

_PLACEHOLDER = ["object"]  # both tools need a class before a box can be drawn


@contextmanager
def label_studio(out: Path, classes: list[str]) -> Iterator[Write]:
    """`tasks.json` and `label_config.xml`. The boxes are predictions, which become labels when a person submits them.

    Label Studio serves the images as local files, from the folder that holds `out`.
    """

    def write(image: Prediction) -> None:
        path = image.place_for_browser(absolute(out)).relative_to(absolute(out).parent)
        task: dict[str, Any] = {"data": {"image": f"/data/local-files/?d={quote(bytes(path))}"}}
        if classes:
            task["predictions"] = [{"model_version": MODEL_LABELLED["description"], "result": _regions(image, classes)}]
        file.write(f"{',' * bool(next(numbers))}\n{json.dumps(task)}".encode())

    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    labels = SubElement(view, "RectangleLabels", name="label", toName="image", canRotate="false")
    for name in classes or _PLACEHOLDER:
        SubElement(labels, "Label", value=name)
    write_text(out / "label_config.xml", _xml(view))
    numbers = count()
    with replacing(out / "tasks.json") as file:
        file.write(b"[")
        yield write
        file.write(b"\n]\n")


def _regions(image: Prediction, classes: list[str]) -> list[dict[str, Any]]:
    """Coordinates are percentages of the image."""
    width, height = image.size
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
        for number, ((x1, y1, x2, y2), score, category) in enumerate(image.rows())
    ]


@contextmanager
def cvat(out: Path, classes: list[str]) -> Iterator[Write]:
    """`cvat.zip`, a data set in the format "CVAT for images 1.1".

    CVAT's exports do not say which images a person has looked at. So each image gets a tag, and its boxes are `sealed`.
    """

    def write(image: Prediction) -> None:
        placed = image.place_for_browser(out)
        name = re.sub(r"[\x00-\x1f\ud800-\udfff]", "_", placed.relative_to(out).as_posix().removeprefix("images/"))
        name = name.replace("/", SLASH)  # a project's import looks for images in one folder only
        archive.write(placed, f"images/{name}")
        width, height = map(str, image.size)
        node = Element("image", id=str(next(numbers)), name=name, width=width, height=height)
        names = [class_name(classes[category]) for category in image.found.classes]
        boxes = sealed(np.minimum(image.found.boxes, np.tile(image.size, 2) - 0.1), names)  # so that none is clipped
        for box, label in zip(boxes, names, strict=True):
            corners = {key: f"{value:.2f}" for key, value in zip(("xtl", "ytl", "xbr", "ybr"), box, strict=True)}
            SubElement(node, "box", corners, label=label, source="auto", occluded="0", z_order="0")
        SubElement(node, "tag", label=UNREVIEWED, source="auto")
        nodes.write(_xml(node).encode())

    labels = [{"name": name, "type": "any"} for name in classes or _PLACEHOLDER] + [{"name": UNREVIEWED, "type": "tag"}]
    numbers = count()
    with (
        replacing(out / "cvat.zip") as file,
        ZipFile(file, "w", strict_timestamps=False) as archive,
        TemporaryFile(dir=out) as nodes,  # a zip file is written one member at a time
    ):
        yield write
        meta = _tree("meta", {"task": {"size": next(numbers), "mode": "annotation", "labels": labels}})
        with archive.open("annotations.xml", "w", force_zip64=True) as xml:
            xml.write(b'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n')
            xml.write(_xml(meta).encode())
            nodes.seek(0)
            xml.writelines(nodes)
            xml.write(b"</annotations>\n")


def _tree(tag: str, content: Any) -> Element:
    """From JSON's types to XML. The items of a list such as `labels` are each a `label`."""
    node = Element(tag)
    if isinstance(content, dict):
        node.extend([_tree(*child) for child in content.items()])
    elif isinstance(content, list):
        node.extend([_tree(tag[:-1], item) for item in content])
    else:
        node.text = str(content)
    return node


def _xml(node: Element) -> str:
    indent(node)
    return tostring(node, encoding="unicode") + "\n"
