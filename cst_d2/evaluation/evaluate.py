"""Scores the networks of a run on data sets. Each process detects in its share of the images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from cst_d2.evaluation.evaluators import run_evaluators, standard_inputs
from cst_d2.evaluation.scores import Results, score
from cst_d2.inference.predictor import Predictor
from cst_d2.modeling.detector import Detector
from cst_d2.structures.dataset import MAY_VANISH, Dataset
from cst_d2.structures.detections import Detections
from cst_d2.tiling.detecting import ByNetwork
from cst_d2.utils.errors import UserError
from cst_d2.utils.progress import tracked

type Evaluators = DatasetEvaluator | list[DatasetEvaluator]
type EvaluatorBuilder = Callable[[CfgNode, str], Evaluators]  # takes the name of a data set
_FEW_IMAGES = 10  # may be unreadable, however small the data set is


@dataclass
class Evaluation:
    """What the networks of a run detected in one data set, and their figures."""

    dataset: Dataset  # the images that could be read
    detections: dict[str, list[Detections]]  # by network, then by image
    results: Results


def evaluate(
    cfg: CfgNode,
    teachers: Sequence[Detector],
    dataset: Dataset,
    evaluators: Evaluators | None = None,
    controls: Sequence[Detector] = (),
) -> Evaluation | None:
    """Scores each teacher, their fusion and the control on a data set. Every process must call this.

    Args:
        cfg: The run's config.
        teachers: One or two detectors.
        dataset: The labelled images.
        evaluators: Detectron2 evaluators, which are run for one network after the other. Their figures are added to
            this project's own.
        controls: The detectors that are scored as the network `supervised`.

    Returns:
        The evaluation on the first process, and None on the others.
    """
    predictor = Predictor(cfg, teachers, controls)
    own_positions = range(comm.get_rank(), len(dataset.samples), comm.get_world_size())
    own_files = [dataset.samples[position].file for position in own_positions]
    stream = predictor.stream(own_files)
    if comm.is_main_process():
        stream = tracked(stream, "Scoring", len(own_files))
    own_share = {own_positions[index]: result for index, result in stream}

    shares = comm.gather(own_share)
    evaluation = _score_shares(dataset, shares) if comm.is_main_process() else None
    if evaluators:
        inputs = standard_inputs(cfg, dataset)
        for network in predictor.networks:
            outputs = [(inputs[position], result[network]) for position, result in own_share.items()]
            further_figures = run_evaluators(evaluators if isinstance(evaluators, list) else [evaluators], outputs)
            if evaluation:
                _add_figures(evaluation.results[network], further_figures)
    return evaluation


def evaluate_each(
    cfg: CfgNode,
    teachers: Sequence[Detector],
    datasets: Sequence[Dataset],
    build_evaluator: EvaluatorBuilder,
    controls: Sequence[Detector] = (),
) -> list[Evaluation]:
    """Calls `evaluate` for each data set. The list is empty on all processes but the first."""
    evaluations = [
        evaluate(cfg, teachers, dataset, build_evaluator(cfg, dataset.name), controls) for dataset in datasets
    ]
    return [evaluation for evaluation in evaluations if evaluation]


def _score_shares(dataset: Dataset, shares: list[dict[int, ByNetwork]]) -> Evaluation:
    """Scores the detections of all processes. Each share has them by their image's position in the data set."""
    by_position = {position: result for share in shares for position, result in share.items()}
    positions = sorted(by_position)
    total = len(dataset.samples)
    if not positions or total - len(positions) > max(_FEW_IMAGES, MAY_VANISH * total):
        raise UserError(f"Only {len(positions):,} of the {total:,} images of {dataset.name} could be read.")
    readable = replace(dataset, samples=[dataset.samples[position] for position in positions])
    networks = by_position[positions[0]].keys()
    detections = {network: [by_position[position][network] for position in positions] for network in networks}
    return Evaluation(readable, detections, {network: score(readable, detections[network]) for network in networks})


def _add_figures(figures: dict[str, Any], further_figures: dict[str, Any]) -> None:
    """Adds an evaluator's figures to this project's own. Those whose names are taken go under `evaluator`."""
    taken_names = {*figures, "step", "default"}
    clashing = {name: value for name, value in further_figures.items() if name in taken_names}
    figures |= {name: value for name, value in further_figures.items() if name not in taken_names}
    if clashing:
        figures["evaluator"] = clashing
