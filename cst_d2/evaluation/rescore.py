"""`cst-d2 eval`: a run's teachers on any labelled data."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from cst_d2.data.check import align_classes, log_problems, shared_images
from cst_d2.data.dataset import Dataset, Sample
from cst_d2.data.selection import read_split
from cst_d2.errors import UserError
from cst_d2.evaluation.evaluate import evaluate, require_scorable
from cst_d2.evaluation.scores import Results
from cst_d2.inference.limits import make_room
from cst_d2.inference.run import TrainedRun
from cst_d2.modeling.weights import load_teachers

logger = logging.getLogger(__name__)


def score_run(folder: Path, data: Path, split: str | None = None, images: Path | None = None) -> Results:
    run = TrainedRun(folder, threshold=0)
    found, dataset = read_split(data, (split,) if split else ("val", "test"), images)
    if split and found != split:
        raise UserError(f"{data} has no split named {split}.")
    if run.folder.split.exists():
        trained = json.loads(run.folder.split.read_text())["labeled"]
        samples = [Sample(file, 0, 0) for file in trained if Path(file).is_file()]
        if seen := shared_images(replace(dataset, samples=samples), dataset):
            logger.warning("The run was trained on %d of these %d images.", len(seen), len(dataset.samples))
    log_problems(dataset)
    dataset = _known_classes(align_classes(dataset, run.classes), run.classes)
    require_scorable(dataset, run.classes)
    make_room(run.cfg, max(len(sample.objects) for sample in dataset.samples))
    evaluation = evaluate(run.cfg, load_teachers(run.cfg, run.weights), dataset)
    assert evaluation  # this is the first process
    return {network: figures | {"step": run.step} for network, figures in evaluation.results.items()}


def _known_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    if unknown := dataset.classes[len(classes) :]:
        logger.warning("The run knows only %s. Left out: the boxes of %s.", classes, unknown)
    samples = [
        replace(sample, annotations=tuple(label for label in sample.annotations if label.category < len(classes)))
        for sample in dataset.samples
    ]
    return replace(dataset, classes=classes, samples=samples)
