"""CVAT's own XML, as "CVAT for images" writes it."""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from cst_d2.datasets.finder import Finder
from cst_d2.datasets.labels import Files, Labels, Record, flag, looks_like, parsing, read_xml, stated_size
from cst_d2.datasets.paths import descend
from cst_d2.datasets.review import UNREVIEWED, Reviewed, is_sealed
from cst_d2.datasets.shapes import Box, Shape, as_objects, ellipse, enclosing, rotated_box
from cst_d2.datasets.split_names import split_name
from cst_d2.utils.errors import UserError

SIGN = rb"<annotations[\s>][\s\S]*<(meta|image|track)[\s>]"
_MEGABYTES = 500  # one file holds a whole project
_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


def find(path: Path, files: Files) -> list[Path]:
    # Among thousands of Pascal VOC files, only those that CVAT would have named are opened.
    xmls = [file for file in files[".xml"] if len(files[".xml"]) < 20 or file.stem.lower() == "annotations"]
    return [file for file in xmls if looks_like(file, SIGN)]


def read(path: Path, images: Path | None) -> Labels:
    labels, root = Labels(path), read_xml(path, _MEGABYTES)
    if root.find("track") is not None:
        raise UserError(f'{path} is in the format "CVAT for video". Export it as "CVAT for images" or as COCO.')
    has_tag = False
    for node in root.iterfind("meta//labels/label"):
        if node.findtext("name") == UNREVIEWED:
            has_tag = True
        elif node.findtext("type", "").strip().lower() not in _WITHOUT_AREA:
            with parsing(path, "the list of labels"):
                labels.category(node.findtext("name"))
    subsets: dict[str, list[Record]] = defaultdict(list)
    untouched: list[Record] = []
    begun = {image.get("task_id") for image in root.iterfind("image") if len(image)}  # a project may have other tasks
    for number, image in enumerate(root.findall("image"), start=1):
        with labels.skipping(path, f"image {number}"):
            record = _record(Reviewed if has_tag and image.get("task_id") in begun else Record, path, image, labels)
            is_tagged = any(tag.get("label") == UNREVIEWED for tag in image.iter("tag"))
            is_untouched = is_tagged and is_sealed([label for _, label in record.annotations], labels.classes)
            (untouched if is_untouched else labels.records).append(record)
            subsets[image.get("subset", "").strip()].append(record)
    finder = Finder(any_suffix=True)  # the frames of a video are named without one
    for subset, records in subsets.items():
        steps = (("images", subset), (subset,), ("images",), ())
        places = [descend(path.parent, *step) for step in steps] + ([descend(images, subset)] if images else [])
        for record, file in zip(records, finder.locate([each.name for each in records], places, images), strict=True):
            record.file = file
            if len(subsets) > 1 and (split := split_name(subset)):
                record.splits = (split,)
    cause = f"images that still have the tag {UNREVIEWED}, and no box or only the model's, are left out"
    labels.leave_out((record.file or Path(record.name) for record in untouched), cause)
    return labels


def _record(kind: type[Record], path: Path, image: Element, labels: Labels) -> Record:
    record = kind(path, image.attrib["name"].strip(), size=stated_size(image.get("width"), image.get("height")))
    shapes = []
    for number, node in enumerate(image, start=1):
        place = f"shape {number}"
        with labels.skipping(path, f"{place} of {record.name}", record):
            if node.tag not in _WITHOUT_AREA:
                box, outline = _geometry(node)
                group = node.get("group_id") if outline and flag(node.get("group_id")) else None
                shapes.append(Shape(place, labels.category(node.attrib["label"]), box, outline, group))
            elif node.tag != "tag":
                record.note(f"{place} of {record.name} is of the kind {node.tag}, which has no box; left out")
    record.annotations = as_objects(shapes)
    return record


def _geometry(node: Element) -> tuple[Box, list[float]]:
    def numbers(*keys: str) -> list[float]:
        return [float(node.attrib[key]) for key in keys]

    degrees = float(node.get("rotation") or 0)
    if node.tag == "polygon":
        outline = [float(value) for point in node.attrib["points"].split(";") for value in point.split(",")]
        return enclosing(outline), outline
    if node.tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        return ellipse(x, y, across, down, degrees)
    if node.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return (x, y, x + width, y + height), []
    return rotated_box(enclosing(numbers("xtl", "ytl", "xbr", "ybr")), degrees), []
