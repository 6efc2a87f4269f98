"""`cst-d2 eval`: a run's teachers on any labelled data."""

import logging
from dataclasses import replace
from pathlib import Path

from cst_d2.data.check import align_classes, log_problems
from cst_d2.data.dataset import Dataset
from cst_d2.data.readers import read_labels
from cst_d2.data.selection import read_split
from cst_d2.evaluation.evaluate import evaluate, require_scorable
from cst_d2.evaluation.scores import Results
from cst_d2.inference.limits import make_room
from cst_d2.inference.run import TrainedRun
from cst_d2.modeling.weights import load_teachers


def score_run(folder: Path, data: Path, split: str | None = None, images: Path | None = None) -> Results:
    run = TrainedRun(folder, threshold=0)
    dataset = read_labels(data, split=split, images=images) if split else read_split(data, ("val", "test"), images)
    log_problems(dataset)
    dataset = _known_classes(align_classes(dataset, run.classes), run.classes)
    require_scorable(dataset, run.classes)
    make_room(run.cfg, max(len(sample.objects) for sample in dataset.samples))
    evaluation = evaluate(run.cfg, load_teachers(run.cfg, run.weights), dataset)
    assert evaluation  # this is the first process
    return {network: figures | {"step": run.step} for network, figures in evaluation.results.items()}


def _known_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    if unknown := dataset.classes[len(classes) :]:
        logging.getLogger(__name__).warning("The run knows only %s. Left out: the boxes of %s.", classes, unknown)
    samples = [
        replace(sample, annotations=tuple(label for label in sample.annotations if label.category < len(classes)))
        for sample in dataset.samples
    ]
    return replace(dataset, classes=classes, samples=samples)
