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

from cst_d2.data.readers.cvat import UNREVIEWED, checksum
from cst_d2.data.readers.paths import SLASH, absolute
from cst_d2.inference.prediction import Prediction, Write
from cst_d2.structures.coco import MODEL_LABELLED
from cst_d2.utils.files import replacing, write_json, write_text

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
    """`cvat.zip`, a data set in the format "CVAT for images 1.1", and `cvat_labels.json` for a new project's labels.

    CVAT's exports do not say which images a person has looked at. So each image gets a tag with the checksum of its
    boxes, by which our reader knows the untouched ones.
    """

    def write(image: Prediction) -> None:
        placed = image.place_for_browser(out)
        name = re.sub(r"[\x00-\x1f\ud800-\udfff]", "_", placed.relative_to(out).as_posix().removeprefix("images/"))
        name = name.replace("/", SLASH)  # a project's import looks for images in one folder only
        archive.write(placed, f"images/{name}")
        width, height = map(str, image.size)
        node = Element("image", id=str(next(numbers)), name=name, width=width, height=height)
        for box, _, category in image.rows():
            corners = {key: f"{value:.2f}" for key, value in zip(("xtl", "ytl", "xbr", "ybr"), box, strict=True)}
            SubElement(node, "box", corners, label=classes[category], source="auto", occluded="0", z_order="0")
        tag = SubElement(node, "tag", label=UNREVIEWED, source="auto")
        SubElement(tag, "attribute", name="checksum").text = checksum(node)
        nodes.write(_xml(node).encode())

    attribute = {"name": "checksum", "mutable": False, "input_type": "text", "default_value": "", "values": [""]}
    labels = [{"name": name, "type": "any", "attributes": []} for name in classes or _PLACEHOLDER]
    labels.append({"name": UNREVIEWED, "type": "tag", "attributes": [attribute]})
    write_json(out / "cvat_labels.json", labels)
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
        node.extend([_tree(tag[:-1], item) for item in content if item])
    else:
        node.text = str(content)
    return node


def _xml(node: Element) -> str:
    indent(node)
    return tostring(node, encoding="unicode") + "\n"
