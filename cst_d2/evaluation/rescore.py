"""`cst-d2 eval`: scores what `predict` gives, for each network of a run, on any labelled data."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cst_d2.datasets.classes import align_classes
from cst_d2.datasets.reading import read_truth
from cst_d2.datasets.summary import log_problems
from cst_d2.evaluation.scores import Results, at_threshold, require_scorable, score
from cst_d2.inference.default_network import best_of_rounds
from cst_d2.inference.run import TrainedEnsemble, TrainedRun, load_run
from cst_d2.inference.snapping import Snapped
from cst_d2.runs.folder import FUSED, RunFolder, read_rounds
from cst_d2.runs.history import warn_of_seen_images
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.detections import Detections

logger = logging.getLogger(__name__)
type _ByNetwork = dict[str, list[Detections]]  # for each network, the detections in each image before the threshold


def score_run(
    folder: Path,
    data: Path,
    split: str | None = None,
    images: Path | None = None,
    tile: int | None = None,
    corners: bool = False,
) -> Results:
    """Scores each network of a run, or an ensemble and its members, at the thresholds that validation chose.

    Args:
        folder: That of a training or of `cst-d2 rounds`.
        data: The labels, in any format.
        split: Which split of them; by default val.
        images: The images' folder, if it is not in a usual place.
        tile: The side of a large image's tiles; 0 sees every image whole. By default the run's setting.
        corners: Whether to score the default network a second time, after SAM 2 has corrected its boxes.

    Returns:
        The figures of each network. Those of the one that `predict` uses have `default`.
    """
    is_rounds = RunFolder(folder).rounds.exists()
    run = load_run(folder, FUSED if is_rounds else None, tile=tile)
    members = run.members if isinstance(run, TrainedEnsemble) else {}
    default = best_of_rounds(read_rounds(run.folder)) if is_rounds else run.network

    dataset = read_truth(data, split, images)
    warn_of_seen_images([member.folder for member in members.values()] or [run.folder], dataset)
    log_problems(dataset)
    dataset = _with_known_classes(dataset, run.classes)
    require_scorable(dataset, run.classes)
    # SAM 2 is loaded before the long work, since that may fail.
    snapped = Snapped(load_run(folder, tile=tile) if default in members else run) if corners else None

    if isinstance(run, TrainedEnsemble):
        results, detections = _score_rounds(run, dataset)
    else:
        results, detections = _score_training(run, dataset)
    if snapped:
        moved = snapped.snap_all(detections[default], dataset.samples)
        results[f"{default}+corners"] = _score_network(dataset, moved, snapped.threshold, snapped.thresholds)
    results[default]["default"] = True
    return results


def _score_training(run: TrainedRun, dataset: Dataset) -> tuple[Results, _ByNetwork]:
    """Returns the figures and the detections of each network."""
    detections = run.detect_by_network(dataset.samples)
    results = {}
    for network, by_image in detections.items():
        figures = _score_network(dataset, by_image, run.threshold_of(network), run.thresholds_of(network))
        results[network] = figures | {"step": run.step}
    return results, detections


def _score_rounds(ensemble: TrainedEnsemble, dataset: Dataset) -> tuple[Results, _ByNetwork]:
    """Returns the figures and the detections of each member, and of their fusion."""
    results, detections = {}, {}
    for name, member in ensemble.members.items():
        detections[name] = member.detect_all(dataset.samples)
        thresholds = member.threshold_of(member.network), member.thresholds_of(member.network)
        results[name] = _score_network(dataset, detections[name], *thresholds)
    # An ensemble may fill an image that its threshold leaves empty, so the kept boxes are fused on their own.
    members_by_image = list(zip(*detections.values(), strict=True))
    detections[FUSED] = [ensemble.fuse(by_member, threshold=0) for by_member in members_by_image]
    kept = [ensemble.fuse(by_member, ensemble.threshold) for by_member in members_by_image]
    results[FUSED] = at_threshold(score(dataset, detections[FUSED]), dataset, kept, ensemble.threshold)
    return results, detections


def _score_network(
    dataset: Dataset, by_image: list[Detections], threshold: float, thresholds: np.ndarray
) -> dict[str, Any]:
    """Scores detections at the (K,) `thresholds` of the classes. The common `threshold` is only reported."""
    kept = [detections.above(thresholds[detections.classes]) for detections in by_image]
    figures = at_threshold(score(dataset, by_image), dataset, kept, threshold)
    return figures | {"thresholds": dict(zip(dataset.classes, thresholds.tolist(), strict=True))}


def _with_known_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """Numbers the labels by a run's `classes`, and leaves out those of other classes."""
    dataset = align_classes(dataset, classes)
    unknown = dataset.classes[len(classes) :]
    if unknown:
        logger.warning("The run knows only %s. Left out: the boxes of %s.", classes, unknown)
    known = dataset.map_annotations(lambda label: label if label.category < len(classes) else None)
    return replace(known, classes=classes)
