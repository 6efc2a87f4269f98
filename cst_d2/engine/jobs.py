"""The two things a process can be started for: to train, and to score a checkpoint."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode

from cst_d2.data.splits import load_test_sets, require_data
from cst_d2.engine.runs import explaining_failures, fit_config, refuse_overwriting
from cst_d2.engine.trainer import CycleTrainer
from cst_d2.evaluation.evaluate import Evaluation, EvaluatorBuilder, evaluate_each
from cst_d2.evaluation.results import default_network, save_results
from cst_d2.evaluation.scores import format_results, require_scorable
from cst_d2.runs.folder import RunFolder, marked_network
from cst_d2.runs.resuming import scored_alike
from cst_d2.runs.weight_files import Weights, read_weights
from cst_d2.runs.weights import load_teachers
from cst_d2.utils.errors import UserError
from cst_d2.utils.locking import locked

logger = logging.getLogger(__name__)


def build_trainer(cfg: CfgNode, *, resume: bool = False) -> CycleTrainer:
    """A trainer with its weights loaded."""
    if not resume:  # before the data is read
        refuse_overwriting(RunFolder(Path(cfg.OUTPUT_DIR)))
    trainer = CycleTrainer(cfg)
    trainer.resume_or_load(resume=resume)
    return trainer


def train(cfg: CfgNode, *, resume: bool = False) -> CycleTrainer:
    trainer = build_trainer(cfg, resume=resume)
    trainer.train()
    return trainer


def _save_beside(cfg: CfgNode, weights: Weights, evaluations: list[Evaluation]) -> Path:
    """Write results.json, and return its path. It goes to eval/NAME where it would replace a run's other results."""
    run, source, first = RunFolder(Path(cfg.OUTPUT_DIR)), Path(weights.source), evaluations[0]
    validated = RunFolder(source.parent).read_results()
    if (before := validated.get("teacher1", {})).get("step") != weights.step or not before:
        default, owned = default_network(cfg, first.results), False
    else:  # the run's validation has chosen the network
        default = marked_network(validated) or "teacher1"
        owned = source.resolve().parent == run.path.resolve() and before.get("dataset") == first.dataset.name
    if (owned and scored_alike(run, cfg)) or not (run.has_checkpoint() or run.split.exists()):
        with suppress(UserError), locked(run.path, "training"):
            save_results(run, evaluations, weights.step, default)
            return run.results
    save_results(folder := RunFolder(run.path / "eval" / source.stem), evaluations, weights.step, default)
    return folder.results


def evaluate_weights(cfg: CfgNode, build_evaluator: EvaluatorBuilder = CycleTrainer.build_evaluator) -> None:
    """Score the teachers in MODEL.WEIGHTS on each of DATASETS.TEST, into results.json."""
    if not cfg.MODEL.WEIGHTS:
        raise UserError("--eval-only needs MODEL.WEIGHTS, the checkpoint to score.")
    require_data(cfg, training=False)
    if not (test_sets := load_test_sets(cfg)):
        raise UserError("--eval-only needs DATASETS.TEST.")
    weights = read_weights(cfg.MODEL.WEIGHTS)
    for each in test_sets:
        require_scorable(each, weights.classes or test_sets[0].classes)
    cfg = fit_config(cfg, test_sets[0].classes, masks=weights.has_masks)
    with explaining_failures(cfg):
        detectors, pairs = (
            load_teachers(cfg, replace(weights, networks=weights.networks + weights.controls)),
            len(weights.networks),
        )
        evaluations = evaluate_each(cfg, detectors[:pairs], test_sets, build_evaluator, detectors[pairs:])
    for done in evaluations:
        logger.info("%s on %s:\n%s", weights.source, done.dataset.name, format_results(done.results))
    if evaluations:
        logger.info("The figures are in %s.", _save_beside(cfg, weights, evaluations))
