"""Scores teachers on a data set, each process taking its share of the images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from detectron2.config import CfgNode
from detectron2.utils import comm

from cst_d2.evaluation.scores import Results, score
from cst_d2.inference.predictor import Predictor
from cst_d2.modeling.detector import Detector
from cst_d2.structures.dataset import MAY_VANISH, Dataset
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError


@dataclass
class Evaluation:
    dataset: Dataset  # the images that could be read
    detections: dict[str, list[Detections]]  # by network, then by image
    results: Results


def evaluate(cfg: CfgNode, teachers: Sequence[Detector], dataset: Dataset) -> Evaluation | None:
    """Every process must call this. The first one gets the evaluation, and the others None."""
    predictor = Predictor(cfg, teachers)
    positions = range(comm.get_rank(), len(dataset.samples), comm.get_world_size())
    outputs = predictor.stream([dataset.samples[position].file for position in positions])
    shards = comm.gather({position: found for position, found in zip(positions, outputs, strict=True) if found})
    if not comm.is_main_process():
        return None

    merged = dict(sorted(item for shard in shards for item in shard.items()))
    if not merged or (count := len(dataset.samples)) - len(merged) > max(10, MAY_VANISH * count):
        raise UserError(f"Only {len(merged):,} of the {len(dataset.samples):,} images of {dataset.name} could be read.")
    dataset = replace(dataset, samples=[dataset.samples[position] for position in merged])
    detections = {network: [found[network] for found in merged.values()] for network in predictor.networks}
    results = {network: score(dataset, found) for network, found in detections.items()}
    return Evaluation(dataset, detections, results)
