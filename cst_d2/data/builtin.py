"""Reads the COCO and VOC data sets that Detectron2's own functions have registered.

The images and objects are those that Detectron2's loaders give, in the same order, because published splits count
positions. Those loaders are not used themselves: COCO's holds every outline as lists, which takes 3 GB, and VOC's drops
the `difficult` flag. The readers in `cst_d2.datasets` would not do either, as they mend and reorder what they read.
"""

import logging
import os
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from detectron2.data import Metadata
from detectron2.structures import BoxMode

from cst_d2.data.dataset_dicts import annotation_from_dict
from cst_d2.datasets.formats import voc
from cst_d2.datasets.labels import Labels
from cst_d2.datasets.parsers import each_object, parse_lazily, parsing, read_xml
from cst_d2.media.images import read_header
from cst_d2.structures.dataset import Annotation, Sample
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


def coco_samples(metadata: Metadata, *, labeled: bool, masks: bool) -> list[Sample]:
    """Reads a data set from `register_coco_instances`, and sets its classes in `metadata` as Detectron2 would.

    Args:
        metadata: Names the JSON file and the image folder.
        labeled: Whether to read the annotations. If not, the images keep the file's order, as in Unbiased Teacher.
        masks: Whether to keep the masks.
    """
    path = Path(metadata.json_file)
    with parsing(path):
        content = parse_lazily(path.read_bytes())
        image_list = content.pop("images")
        if labeled:
            image_list = sorted(image_list, key=itemgetter("id"))
        images = {image["id"]: image for image in image_list}
        files = {key: os.path.join(metadata.image_root, image["file_name"]) for key, image in images.items()}  # noqa: PTH118
        annotations = _coco_annotations(metadata, content, files, masks) if labeled else {}
        return [
            Sample(files[key], image["width"], image["height"], tuple(annotations.get(key, ())))
            for key, image in images.items()
        ]


def _coco_annotations(
    metadata: Metadata, content: dict[str, Any], files: dict[Any, str], masks: bool
) -> dict[Any, list[Annotation]]:
    """Returns the annotations in a COCO file's `content` by image id. `files` has the image file for each id."""
    path = Path(metadata.json_file)
    class_names = dict(sorted((category["id"], category["name"]) for category in content["categories"]))
    class_positions = {category_id: position for position, category_id in enumerate(class_names)}
    metadata.set(thing_classes=list(class_names.values()), thing_dataset_id_to_contiguous_id=class_positions)

    annotations: dict[Any, list[Annotation]] = {image_id: [] for image_id in files}
    left_out = 0
    for entry in each_object(path, content.pop("annotations", [])):
        if entry.get("ignore"):
            raise ValueError('Detectron2\'s catalogue does not support "ignore"; name the file by its path instead')
        image_id = entry["image_id"]
        if image_id not in files or _has_only_broken_outlines(entry):
            left_out += 1
            continue
        category = class_positions.get(entry["category_id"])
        if category is None:
            raise ValueError(f"the category_id {entry['category_id']} is not among its categories")
        annotation = annotation_from_dict(entry, category, BoxMode.XYWH_ABS, files[image_id], masks=masks)
        annotations[image_id].append(annotation)
    if left_out:
        logger.warning("Left out: %d annotations of %s without a listed image or a valid outline.", left_out, path)
    return annotations


def _has_only_broken_outlines(entry: dict[str, Any]) -> bool:
    """Says whether Detectron2 would drop this object, because none of its polygons has three whole points."""
    outlines = entry.get("segmentation")
    if not outlines or not isinstance(outlines, list):
        return False
    return not any(len(outline) >= 6 and len(outline) % 2 == 0 for outline in outlines)


def voc_image_list(metadata: Metadata) -> Path:
    """Returns the text file that lists the images of a data set from `register_pascal_voc`."""
    return Path(metadata.dirname, "ImageSets", "Main", f"{metadata.split}.txt")


def voc_samples(metadata: Metadata) -> list[Sample]:
    """Reads a data set from `register_pascal_voc`."""
    image_list = voc_image_list(metadata)
    labels = Labels(image_list, list(metadata.thing_classes))
    samples = []
    for stem in image_list.read_text().split():
        label_file = Path(metadata.dirname, "Annotations", f"{stem}.xml")
        record = voc.parse(label_file, read_xml(label_file), labels)
        if labels.errors:
            raise UserError(labels.errors[0])
        unknown_classes = labels.classes[len(metadata.thing_classes) :]
        if unknown_classes:
            raise UserError(f"{label_file} has the class {unknown_classes[0]}, which {metadata.name} does not have.")
        image_file = Path(metadata.dirname, "JPEGImages", f"{stem}.jpg")
        width, height = record.size if all(record.size) else read_header(image_file)[:2]
        annotations = tuple(_counted_from_zero(annotation) for _, annotation in record.annotations)
        samples.append(Sample(str(image_file), int(width), int(height), annotations))
    return samples


def _counted_from_zero(annotation: Annotation) -> Annotation:
    """Converts a box from VOC's pixels, which count from 1 and include both ends."""
    x1, y1, x2, y2 = annotation.box
    return replace(annotation, box=(x1 - 1, y1 - 1, x2, y2))
