"""`cst-d2 eval`: scores what `predict` gives, for each network of a run, on any labelled data."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from cst_d2.datasets.check import log_problems
from cst_d2.datasets.classes import align_classes
from cst_d2.datasets.given import read_truth
from cst_d2.evaluation.scores import Results, at_threshold, require_scorable, score
from cst_d2.inference.run import TrainedEnsemble, TrainedRun, load_run
from cst_d2.inference.snapping import Snapped
from cst_d2.runs.folder import FUSED
from cst_d2.splitting.history import warn_of_seen_images
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.detections import Detections

logger = logging.getLogger(__name__)


def score_run(
    folder: Path,
    data: Path,
    split: str | None = None,
    images: Path | None = None,
    tile: int | None = None,
    corners: bool = False,
) -> Results:
    """The figures of each network, or of an ensemble and its members, at the thresholds that validation chose.

    With `corners`, also those of the default network after SAM 2 has corrected its boxes.
    """
    run = load_run(folder, tile=tile)
    dataset = read_truth(data, split, images)
    parts = run.members.values() if isinstance(run, TrainedEnsemble) else [run]
    warn_of_seen_images([part.folder for part in parts], dataset)
    log_problems(dataset)
    dataset = _known_classes(align_classes(dataset, run.classes), run.classes)
    require_scorable(dataset, run.classes)
    snapped = Snapped(run) if corners else None
    if isinstance(run, TrainedEnsemble):
        results, own = _score_ensemble(run, dataset)
    else:
        run = cast(TrainedRun, run)
        found = run.detect_by_network(dataset.samples)
        results = {
            name: _score_network(dataset, found[name], run.threshold_of(name)) | {"step": run.step} for name in found
        }
        own = found[run.network]
    if snapped:
        results[snapped.network] = _score_network(dataset, snapped.snap_all(own, dataset.samples), run.threshold)
    results[run.network]["default"] = True
    return results


def _score_network(dataset: Dataset, found: list[Detections], threshold: float) -> dict[str, Any]:
    return at_threshold(score(dataset, found), dataset, [each.above(threshold) for each in found], threshold)


def _score_ensemble(run: TrainedEnsemble, dataset: Dataset) -> tuple[Results, list[Detections]]:
    """The figures, and the fused detections before the threshold."""
    found = {name: member.detect_all(dataset.samples) for name, member in run.members.items()}
    images = list(zip(*found.values(), strict=True))
    fused, kept = ([run.fuse(image, threshold) for image in images] for threshold in (0, run.threshold))
    return {
        name: _score_network(dataset, found[name], member.threshold_of(member.network))
        for name, member in run.members.items()
    } | {FUSED: at_threshold(score(dataset, fused), dataset, kept, run.threshold)}, fused


def _known_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    if unknown := dataset.classes[len(classes) :]:
        logger.warning("The run knows only %s. Left out: the boxes of %s.", classes, unknown)
    known = dataset.map_annotations(lambda label: label if label.category < len(classes) else None)
    return replace(known, classes=classes)
