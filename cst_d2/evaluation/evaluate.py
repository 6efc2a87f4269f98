"""Scores the networks of a run on data sets. Each process detects in its share of the images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from cst_d2.evaluation.evaluators import run_evaluators, standard_inputs
from cst_d2.evaluation.matching import Verdicts
from cst_d2.evaluation.scores import Results, score, tune_thresholds
from cst_d2.inference.predictor import Predictor
from cst_d2.modeling.detector import Detector
from cst_d2.runs.folder import class_thresholds
from cst_d2.structures.dataset import MAY_VANISH, Dataset, Sample
from cst_d2.structures.detections import Detections
from cst_d2.tiling.detecting import ByNetwork
from cst_d2.utils.errors import UserError
from cst_d2.utils.progress import tracked

type Evaluators = DatasetEvaluator | list[DatasetEvaluator]
type EvaluatorBuilder = Callable[[CfgNode, str], Evaluators]  # takes the name of a data set
type _Share = dict[int, ByNetwork]  # what one process has detected, by the image's position
_FEW_IMAGES = 10  # may be unreadable, however small the data set is


@dataclass
class Evaluation:
    """What the networks of a run detected in one data set, and their figures."""

    dataset: Dataset  # the images that could be read
    detections: dict[str, list[Detections]]  # by network, then by image
    results: Results

    def kept(self, network: str) -> list[Detections]:
        """Returns a network's detections in each image that reach their class's threshold."""
        thresholds = class_thresholds(self.results[network], self.dataset.classes)
        return [detections.above(thresholds[detections.classes]) for detections in self.detections[network]]


def evaluate(
    cfg: CfgNode,
    teachers: Sequence[Detector],
    dataset: Dataset,
    evaluators: Evaluators | None = None,
    controls: Sequence[Detector] = (),
    trained: Sequence[Sample] = (),
) -> Evaluation | None:
    """Scores each teacher, their fusion and the control on a data set. Every process must call this.

    Args:
        cfg: The run's config.
        teachers: One or two detectors.
        dataset: The labelled images.
        evaluators: Detectron2 evaluators, which are run for one network after the other. Their figures are added to
            this project's own.
        controls: The detectors that are scored as the network `supervised`.
        trained: Labelled training images. They help to set the score thresholds, and enter no AP.

    Returns:
        The evaluation on the first process, and None on the others.
    """
    predictor = Predictor(cfg, teachers, controls)
    own_share = _detect_own_share(predictor, dataset.samples)
    shares = comm.gather(own_share)
    trained_shares = comm.gather(_detect_own_share(predictor, trained)) if trained else []
    evaluation = _score_shares(dataset, shares, trained, trained_shares) if comm.is_main_process() else None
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
    trained: Sequence[Sample] = (),
) -> list[Evaluation]:
    """Calls `evaluate` for each data set, with `trained` for the first. Only the first process gets any result."""
    evaluations = [
        evaluate(cfg, teachers, dataset, build_evaluator(cfg, dataset.name), controls, () if position else trained)
        for position, dataset in enumerate(datasets)
    ]
    return [evaluation for evaluation in evaluations if evaluation]


def _detect_own_share(predictor: Predictor, samples: Sequence[Sample]) -> _Share:
    own_positions = range(comm.get_rank(), len(samples), comm.get_world_size())
    stream = predictor.stream([samples[position].file for position in own_positions])
    if comm.is_main_process():
        stream = tracked(stream, "Scoring", len(own_positions))
    return {own_positions[index]: result for index, result in stream}


def _join_shares(samples: Sequence[Sample], shares: list[_Share]) -> tuple[list[Sample], list[ByNetwork]]:
    """Returns the samples that could be read, in their order, and the detections in each."""
    by_position = {position: result for share in shares for position, result in share.items()}
    positions = sorted(by_position)
    return [samples[position] for position in positions], [by_position[position] for position in positions]


def _score_shares(
    dataset: Dataset, shares: list[_Share], trained: Sequence[Sample], trained_shares: list[_Share]
) -> Evaluation:
    """Scores the detections of all processes, and chooses each network's thresholds."""
    samples, by_image = _join_shares(dataset.samples, shares)
    total = len(dataset.samples)
    if not samples or total - len(samples) > max(_FEW_IMAGES, MAY_VANISH * total):
        raise UserError(f"Only {len(samples):,} of the {total:,} images of {dataset.name} could be read.")
    trained, by_trained_image = _join_shares(trained, trained_shares)

    evaluation = Evaluation(replace(dataset, samples=samples), {}, {})
    for network in by_image[0]:
        detections = [result[network] for result in by_image]
        on_trained = Verdicts.of(trained, [result[network] for result in by_trained_image])
        thresholds = tune_thresholds(evaluation.dataset, detections, on_trained)
        evaluation.detections[network] = detections
        evaluation.results[network] = score(evaluation.dataset, detections) | thresholds
    return evaluation


def _add_figures(figures: dict[str, Any], further_figures: dict[str, Any]) -> None:
    """Adds an evaluator's figures to this project's own. Those whose names are taken go under `evaluator`."""
    taken_names = {*figures, "step", "default"}
    clashing = {name: value for name, value in further_figures.items() if name in taken_names}
    figures |= {name: value for name, value in further_figures.items() if name not in taken_names}
    if clashing:
        figures["evaluator"] = clashing
