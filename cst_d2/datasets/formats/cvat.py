"""Reads CVAT's own XML, as its export "CVAT for images" writes it."""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from cst_d2.datasets.formats.finder import Finder
from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.parsers import flag, looks_like, parsing, read_xml, stated_size
from cst_d2.datasets.paths import descend
from cst_d2.datasets.review import UNREVIEWED, Reviewed, is_sealed
from cst_d2.datasets.shapes import Box, Shape, as_objects, ellipse, enclosing, rotated_box
from cst_d2.datasets.split_names import split_name
from cst_d2.utils.errors import UserError

_SIGN = rb"<annotations[\s>][\s\S]*<(meta|image|track)[\s>]"
_MEGABYTES = 500  # one file holds a whole project
_FEW_FILES = 20
_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


def find(path: Path, files: Files) -> list[Path]:
    """Returns CVAT's XML files. Among many, as in Pascal VOC, only those that CVAT would have named are opened."""
    candidates = files[".xml"]
    if len(candidates) >= _FEW_FILES:
        candidates = [file for file in candidates if file.stem.lower() == "annotations"]
    return [file for file in candidates if looks_like(file, _SIGN)]


def read(path: Path, finder: Finder) -> Labels:
    """Reads one export and finds its images, less those that are still as a model labelled them."""
    root = read_xml(path, _MEGABYTES)
    if root.find("track") is not None:
        raise UserError(f'{path} is in the format "CVAT for video". Export it as "CVAT for images" or as COCO.')
    labels = Labels(path)
    has_review_tag = _declare_classes(labels, root)
    begun_tasks = {image.get("task_id") for image in root.iterfind("image") if len(image)}  # a project has several

    subsets: dict[str, list[Record]] = defaultdict(list)
    untouched: list[Record] = []
    for number, image in enumerate(root.iterfind("image"), start=1):
        with labels.skipping(path, f"image {number}"):
            is_reviewed = has_review_tag and image.get("task_id") in begun_tasks
            record = _read_image(labels, image, Reviewed if is_reviewed else Record)
            subsets[image.get("subset", "").strip()].append(record)
            if _is_untouched(image, record, labels.classes):
                untouched.append(record)
            else:
                labels.records.append(record)

    for subset, records in subsets.items():
        _attach_images(path, subset, records, finder)
        split = split_name(subset)
        if split and len(subsets) > 1:
            for record in records:
                record.add_split(split)
    is_video_task = root.findtext("meta//mode", "").strip() == "interpolation"
    if is_video_task and labels.records and not any(record.file for record in labels.records):
        raise UserError(
            f"{path} labels the frames of a video, such as {labels.records[0].name}, and they were not found as "
            'images. Export it from CVAT with "Save images", or name the folder of its frames with --images.'
        )
    cause = f"images that still have the tag {UNREVIEWED}, and no box or only the model's, are left out"
    labels.leave_out((record.file or Path(record.name) for record in untouched), cause)
    return labels


def _declare_classes(labels: Labels, root: Element) -> bool:
    """Adds the project's labels that can have a box, and returns whether our tag for unreviewed images is listed."""
    has_review_tag = False
    for node in root.iterfind("meta//labels/label"):
        if node.findtext("name") == UNREVIEWED:
            has_review_tag = True
        elif node.findtext("type", "").strip().lower() not in _WITHOUT_AREA:
            with parsing(labels.path, "the list of labels"):
                labels.category(node.findtext("name"))
    return has_review_tag


def _is_untouched(image: Element, record: Record, classes: list[str]) -> bool:
    is_tagged = any(tag.get("label") == UNREVIEWED for tag in image.iter("tag"))
    return is_tagged and is_sealed([annotation for _, annotation in record.annotations], classes)


def _attach_images(path: Path, subset: str, records: list[Record], finder: Finder) -> None:
    places = [descend(path.parent, *route) for route in (("images", subset), (subset,), ("images",), ())]
    if finder.images:
        places.append(descend(finder.images, subset))
    names = [record.name for record in records]
    files = finder.locate(names, places, any_suffix=True)  # the frames of a video are named without one
    for record, file in zip(records, files, strict=True):
        record.file = file


def _read_image(labels: Labels, image: Element, record_type: type[Record]) -> Record:
    size = stated_size(image.get("width"), image.get("height"))
    record = record_type(labels.path, image.attrib["name"].strip(), size=size)
    shapes = []
    for number, node in enumerate(image, start=1):
        place = f"shape {number}"
        with labels.skipping(labels.path, f"{place} of {record.name}", record):
            if node.tag not in _WITHOUT_AREA:
                box, outline = _geometry(node)
                group = node.get("group_id") if outline and flag(node.get("group_id")) else None
                shapes.append(Shape(place, labels.category(node.attrib["label"]), box, outline, group))
            elif node.tag != "tag":
                record.note(f"{place} of {record.name} is of the kind {node.tag}, which has no box; left out")
    record.annotations = as_objects(shapes)
    return record


def _geometry(node: Element) -> tuple[Box, list[float]]:
    """Returns a shape's box, and its outline if it has one."""

    def numbers(*keys: str) -> list[float]:
        return [float(node.attrib[key]) for key in keys]

    degrees = float(node.get("rotation") or 0)
    match node.tag:
        case "polygon":
            outline = [float(value) for point in node.attrib["points"].split(";") for value in point.split(",")]
            return enclosing(outline), outline
        case "ellipse":
            x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
            return ellipse(x, y, radius_x, radius_y, degrees)
        case "mask":
            x, y, width, height = numbers("left", "top", "width", "height")
            return (x, y, x + width, y + height), []
    box = enclosing(numbers("xtl", "ytl", "xbr", "ybr"))
    return rotated_box(box, degrees), []
