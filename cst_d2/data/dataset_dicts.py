"""Converts Detectron2's dataset dicts to this project's samples, which take far less memory."""

import logging
from typing import Any

from detectron2.structures import BoxMode

from cst_d2.media.images import read_header
from cst_d2.structures.dataset import Annotation, Sample
from cst_d2.structures.masks import read_mask

logger = logging.getLogger(__name__)


def sample_from_dict(dataset_dict: dict[str, Any], *, masks: bool) -> Sample:
    """Converts one image in Detectron2's dataset format, keeping its objects' masks only if `masks`.

    If the dict states no size, that is read from the image file.
    """
    file = str(dataset_dict["file_name"])
    if "width" in dataset_dict:
        width, height = dataset_dict["width"], dataset_dict["height"]
    else:
        width, height = read_header(file)[:2]
    annotations = tuple(
        annotation_from_dict(entry, entry["category_id"], entry["bbox_mode"], file, masks=masks)
        for entry in dataset_dict.get("annotations", ())
    )
    return Sample(file, width, height, annotations)


def annotation_from_dict(entry: dict[str, Any], category: int, mode: BoxMode, file: str, *, masks: bool) -> Annotation:
    """Converts one object of a dataset dict or of a COCO file.

    Args:
        entry: Has `bbox`, and perhaps `iscrowd`, `difficult`, `area` and `segmentation`.
        category: The position of its class among the data set's.
        mode: Whether `bbox` ends in a second corner, or in a width and a height.
        file: The image, to be named if the mask cannot be read.
        masks: Whether to keep the mask.
    """
    x1, y1, x2, y2 = map(float, entry["bbox"])
    if mode == BoxMode.XYWH_ABS:
        x2, y2 = x1 + x2, y1 + y2
    mask = None
    if masks:
        try:
            mask = read_mask(entry.get("segmentation"))
        except ValueError as error:
            logger.warning("A mask of %s cannot be read (%s); its box is kept.", file, error)
    crowd, difficult = bool(entry.get("iscrowd")), bool(entry.get("difficult"))
    return Annotation((x1, y1, x2, y2), category, crowd, difficult, entry.get("area"), mask)
