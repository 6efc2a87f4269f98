"""Runs the teachers over data sets and feeds `DatasetEvaluator`s. Each process takes its share of the images."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators
from detectron2.structures import BoxMode, Instances
from detectron2.utils import comm

from cst_d2.evaluation.scores import Results, score
from cst_d2.inference.predictor import Predictor, as_instances, prepare_image
from cst_d2.media.images import read_image
from cst_d2.modeling.detector import Detector
from cst_d2.structures.dataset import MAY_VANISH, Dataset
from cst_d2.structures.detections import Detections
from cst_d2.structures.mask_grids import under_box
from cst_d2.utils.errors import UserError

type Evaluators = DatasetEvaluator | list[DatasetEvaluator]
EvaluatorBuilder = Callable[[CfgNode, str], Evaluators]


@dataclass
class Evaluation:
    dataset: Dataset  # the images that could be read
    detections: dict[str, list[Detections]]  # by network, then by image
    results: Results


class ScoreEvaluator(DatasetEvaluator):
    """This project's own scores. It takes an input's `position` in `dataset`, and an output's `detections`."""

    def __init__(self, dataset: Dataset) -> None:
        self._whole = dataset

    def reset(self) -> None:
        self._found: dict[int, Detections] = {}

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        self._found |= {one["position"]: other["detections"] for one, other in zip(inputs, outputs, strict=True)}

    def evaluate(self) -> dict[str, Any]:
        """On the first process, also sets `dataset` to the images that were processed, and their `detections`."""
        shards, samples = comm.gather(self._found), self._whole.samples
        if not comm.is_main_process():
            return {}
        merged = dict(sorted(item for shard in shards for item in shard.items()))
        if not merged or len(samples) - len(merged) > max(10, MAY_VANISH * len(samples)):
            raise UserError(f"Only {len(merged):,} of the {len(samples):,} images of {self._whole.name} could be read.")
        self.dataset = replace(self._whole, samples=[samples[position] for position in merged])
        self.detections = list(merged.values())
        return score(self.dataset, self.detections)


class _Input(dict[str, Any]):
    """Detectron2's input for one image. Its `image` is read if it is asked for."""

    cfg: CfgNode

    def __missing__(self, key: str) -> torch.Tensor:
        if key != "image":
            raise KeyError(key)
        return prepare_image(self.cfg, read_image(self["file_name"]))[0]


def _standard_inputs(cfg: CfgNode, dataset: Dataset) -> list[_Input]:
    """The `image_id` is that of a registered data set's records, VOC's file stem, or else the image's position."""
    registered = dataset.name in DatasetCatalog and not dataset.voc_year
    records = {record["file_name"]: record for record in DatasetCatalog.get(dataset.name)} if registered else {}
    inputs = []
    for position, sample in enumerate(dataset.samples):
        labels = [
            {"bbox": list(a.box), "bbox_mode": BoxMode.XYXY_ABS, "category_id": a.category, "iscrowd": int(a.crowd)}
            for a in sample.annotations
        ]
        image_id = Path(sample.file).stem if dataset.voc_year else position
        own = _Input(file_name=sample.file, height=sample.height, width=sample.width, annotations=labels)
        own.update({"image_id": image_id} | records.get(sample.file, {}))
        own.cfg = cfg
        inputs.append(own)
    return inputs


def _standard_output(found: Detections, height: int, width: int) -> dict[str, Instances]:
    instances = as_instances(found, (height, width))
    if found.masks is not None:
        masks = np.zeros((len(found), height, width), bool)
        for mask, grid, box in zip(masks, found.masks, found.boxes, strict=True):
            window, inside = under_box(grid, box, height, width)
            mask[window] = inside
        instances.pred_masks = torch.from_numpy(masks)
    return {"instances": instances}


def _plain(figures: dict[str, Any]) -> dict[str, Any]:
    """As JSON can hold them: NumPy's and PyTorch's numbers become Python's, and NaN becomes None."""
    return json.loads(json.dumps(figures, default=lambda value: value.tolist()), parse_constant=lambda _: None)


def evaluate(
    cfg: CfgNode,
    teachers: Sequence[Detector],
    dataset: Dataset,
    evaluators: Evaluators | None = None,
    controls: Sequence[Detector] = (),
) -> Evaluation | None:
    """Every process must call this. The first one gets the evaluation, and the others None.

    `evaluators` get Detectron2's standard inputs and outputs, for one network after the other. Their figures are added
    to this project's own. `controls` are scored as the network `supervised`.
    """
    predictor = Predictor(cfg, teachers, controls)
    positions = range(comm.get_rank(), len(dataset.samples), comm.get_world_size())
    outputs = predictor.stream([dataset.samples[position].file for position in positions])
    shard = {positions[at]: found for at, found in outputs}

    own = ScoreEvaluator(dataset)
    others = DatasetEvaluators(evaluators if isinstance(evaluators, list) else [evaluators])
    inputs = _standard_inputs(cfg, dataset) if evaluators else []
    detections, results = {}, {}
    for network in predictor.networks:
        own.reset()
        own.process([{"position": each} for each in shard], [{"detections": each[network]} for each in shard.values()])
        figures, more = own.evaluate(), {}
        if evaluators:
            others.reset()
            for position, found in shard.items():
                image = inputs[position]
                others.process([image], [_standard_output(found[network], image["height"], image["width"])])
            more = _plain(others.evaluate())
        if comm.is_main_process():
            if taken := more.keys() & {*figures, "step", "default"}:  # as if the evaluator had given a task's name
                more = {key: more[key] for key in more if key not in taken} | {"evaluator": {k: more[k] for k in taken}}
            detections[network], results[network] = own.detections, figures | more
    return Evaluation(own.dataset, detections, results) if results else None


def evaluate_each(
    cfg: CfgNode,
    teachers: Sequence[Detector],
    datasets: Sequence[Dataset],
    build_evaluator: EvaluatorBuilder,
    controls: Sequence[Detector] = (),
) -> list[Evaluation]:
    """`evaluate` on each data set. The list is empty on all processes but the first."""
    found = (evaluate(cfg, teachers, each, build_evaluator(cfg, each.name), controls) for each in datasets)
    return list(filter(None, found))
