"""`cst-d2 eval`: a run's teachers, or an ensemble and its members, on any labelled data."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import cast

from cst_d2.data.check import log_problems
from cst_d2.data.classes import align_classes
from cst_d2.data.identity import shared_images
from cst_d2.data.readers import read_named_split
from cst_d2.evaluation.evaluate import evaluate
from cst_d2.evaluation.scores import Results, require_scorable, score
from cst_d2.inference.limits import detection_cap
from cst_d2.inference.predictor import FUSED
from cst_d2.inference.run import TrainedEnsemble, TrainedRun, load_run
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.files import load_json
from cst_d2.utils.run_folder import RunFolder

logger = logging.getLogger(__name__)


def score_run(folder: Path, data: Path, split: str | None = None, images: Path | None = None) -> Results:
    run = load_run(folder, threshold=0)
    members = run.members if isinstance(run, TrainedEnsemble) else {"": cast(TrainedRun, run)}
    dataset = read_named_split(data, split, ("val", "test"), images)
    _warn_of_seen_images(next(iter(members.values())).folder, dataset)
    log_problems(dataset)
    dataset = _known_classes(align_classes(dataset, run.classes), run.classes)
    require_scorable(dataset, run.classes)
    for member in members.values():
        member.make_room(max(len(sample.objects) for sample in dataset.samples))
    if isinstance(run, TrainedEnsemble):
        if not run.folder.results.exists():
            logger.warning("This ensemble was fine-tuned on its validation images too, so they are not held out.")
        found = {name: member.detect_all(dataset.samples) for name, member in members.items()}
        found[FUSED] = [run.answer(each) for each in zip(*found.values(), strict=True)]
        cap = detection_cap(max(len(sample.objects) for sample in dataset.samples))
        return {name: score(dataset, each, cap) for name, each in found.items()}
    (only,) = members.values()
    evaluation = evaluate(only.cfg, only.teachers, dataset)
    assert evaluation  # this is the first process
    return {network: figures | {"step": only.step} for network, figures in evaluation.results.items()}


def _warn_of_seen_images(folder: RunFolder, dataset: Dataset) -> None:
    if folder.split.exists():
        trained = load_json(folder.split)["labeled"]
        samples = [Sample(file, 0, 0) for file in trained if Path(file).is_file()]
        if seen := shared_images(replace(dataset, samples=samples), dataset):
            logger.warning("The run was trained on %d of these %d images.", len(seen), len(dataset.samples))


def _known_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    if unknown := dataset.classes[len(classes) :]:
        logger.warning("The run knows only %s. Left out: the boxes of %s.", classes, unknown)
    samples = [
        replace(sample, annotations=tuple(label for label in sample.annotations if label.category < len(classes)))
        for sample in dataset.samples
    ]
    return replace(dataset, classes=classes, samples=samples)
