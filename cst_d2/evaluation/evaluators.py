"""Feeds a user's Detectron2 evaluators with the standard inputs and outputs that they expect."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators
from detectron2.structures import BoxMode, Instances

from cst_d2.inference.predictor import as_instances, prepare_image
from cst_d2.media.images import read_image
from cst_d2.structures.dataset import Annotation, Dataset
from cst_d2.structures.detections import Detections
from cst_d2.structures.mask_grids import under_box


class _LazyInput(dict[str, Any]):
    """Detectron2's input for one image. Its `image` is read only if an evaluator asks for it."""

    def __init__(self, cfg: CfgNode, record: dict[str, Any]) -> None:
        super().__init__(record)
        self._cfg = cfg

    def __missing__(self, key: str) -> torch.Tensor:
        if key != "image":
            raise KeyError(key)
        tensor, _ = prepare_image(self._cfg, read_image(self["file_name"]))
        return tensor


def standard_inputs(cfg: CfgNode, dataset: Dataset) -> list[dict[str, Any]]:
    """Returns Detectron2's input for each image of a data set.

    The `image_id` is that of a registered data set's record, VOC's file stem, or else the image's position.
    """
    registered_records = {}
    if dataset.name in DatasetCatalog and not dataset.voc_year:
        registered_records = {record["file_name"]: record for record in DatasetCatalog.get(dataset.name)}
    inputs: list[dict[str, Any]] = []
    for position, sample in enumerate(dataset.samples):
        record = {
            "file_name": sample.file,
            "height": sample.height,
            "width": sample.width,
            "annotations": [_standard_annotation(label) for label in sample.annotations],
            "image_id": Path(sample.file).stem if dataset.voc_year else position,
        }
        inputs.append(_LazyInput(cfg, record | registered_records.get(sample.file, {})))
    return inputs


def run_evaluators(
    evaluators: list[DatasetEvaluator], images: Sequence[tuple[dict[str, Any], Detections]]
) -> dict[str, Any]:
    """Runs evaluators for one network. Every process must call this.

    Args:
        evaluators: They are reset first.
        images: This process's images, each as its standard input with the network's detections.

    Returns:
        Their figures as JSON can hold them: NumPy's and PyTorch's numbers become Python's, and NaN becomes None.
    """
    evaluator = DatasetEvaluators(evaluators)
    evaluator.reset()
    for image_input, detections in images:
        instances = _standard_instances(detections, image_input["height"], image_input["width"])
        evaluator.process([image_input], [{"instances": instances}])
    as_json = json.dumps(evaluator.evaluate(), default=lambda array: array.tolist())
    return json.loads(as_json, parse_constant=lambda _: None)


def _standard_annotation(label: Annotation) -> dict[str, Any]:
    return {
        "bbox": list(label.box),
        "bbox_mode": BoxMode.XYXY_ABS,
        "category_id": label.category,
        "iscrowd": int(label.crowd),
    }


def _standard_instances(detections: Detections, height: int, width: int) -> Instances:
    """Returns detections in Detectron2's form, with any masks as (N, H, W) bitmaps of the whole image."""
    instances = as_instances(detections, (height, width))
    if detections.masks is not None:
        bitmaps = np.zeros((len(detections), height, width), bool)
        for bitmap, grid, box in zip(bitmaps, detections.masks, detections.boxes, strict=True):
            window, inside = under_box(grid, box, height, width)
            bitmap[window] = inside
        instances.pred_masks = torch.from_numpy(bitmaps)
    return instances
