"""The two things that a process can be started for: to train, and to score a checkpoint."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode

from cst_d2.data.splits import load_test_sets, require_data
from cst_d2.engine.failures import explaining_failures
from cst_d2.engine.startup import fit_config, refuse_overwriting
from cst_d2.engine.timeouts import fit_timeouts
from cst_d2.engine.trainer import Trainer
from cst_d2.evaluation.evaluate import Evaluation, EvaluatorBuilder, evaluate_each
from cst_d2.evaluation.results import default_network, save_results
from cst_d2.evaluation.scores import Results, format_results, require_scorable
from cst_d2.runs.folder import RunFolder, marked_network
from cst_d2.runs.resuming import scored_alike
from cst_d2.runs.weight_files import Weights, read_weights
from cst_d2.runs.weights import load_teachers
from cst_d2.utils.errors import UserError
from cst_d2.utils.locking import locked

logger = logging.getLogger(__name__)


def build_trainer(cfg: CfgNode, *, resume: bool = False, trainer_class: type[Trainer] = Trainer) -> Trainer:
    """Returns a `trainer_class` for `cfg` with its weights loaded: with `resume`, those of the latest checkpoint."""
    if not resume:  # before the data is read
        refuse_overwriting(RunFolder(Path(cfg.OUTPUT_DIR)))
    trainer = trainer_class(cfg)
    trainer.resume_or_load(resume=resume)
    return trainer


def train(cfg: CfgNode, *, resume: bool = False, trainer_class: type[Trainer] = Trainer) -> Trainer:
    """Trains the run that `cfg` describes to its end, and returns the trainer. See `build_trainer`."""
    trainer = build_trainer(cfg, resume=resume, trainer_class=trainer_class)
    trainer.train()
    return trainer


def evaluate_weights(cfg: CfgNode, build_evaluator: EvaluatorBuilder = Trainer.build_evaluator) -> None:
    """Scores the teachers in MODEL.WEIGHTS on each of DATASETS.TEST, and writes results.json.

    Args:
        cfg: The config of the network. The figures go to its OUTPUT_DIR, or to eval/NAME in it if they would replace
            a run's own.
        build_evaluator: From the config and a data set's name, gives further `DatasetEvaluator`s to run.
    """
    if not cfg.MODEL.WEIGHTS:
        raise UserError("--eval-only needs MODEL.WEIGHTS, the checkpoint to score.")
    require_data(cfg, training=False)
    test_sets = load_test_sets(cfg)
    if not test_sets:
        raise UserError("--eval-only needs DATASETS.TEST.")
    fit_timeouts(test_sets)
    weights = read_weights(cfg.MODEL.WEIGHTS)
    for dataset in test_sets:
        require_scorable(dataset, weights.classes or test_sets[0].classes)
    cfg = fit_config(cfg, test_sets[0].classes, has_masks=weights.has_masks)

    with explaining_failures(cfg):
        # They are loaded in one call, so that they share one frozen part.
        detectors = load_teachers(cfg, replace(weights, networks=weights.networks + weights.controls))
        teachers = detectors[: len(weights.networks)]
        controls = detectors[len(weights.networks) :]
        evaluations = evaluate_each(cfg, teachers, test_sets, build_evaluator, controls)
    for evaluation in evaluations:
        logger.info("%s on %s:\n%s", weights.source, evaluation.dataset.name, format_results(evaluation.results))
    if evaluations:
        logger.info("The figures are in %s.", _save_results(cfg, weights, evaluations))


def _save_results(cfg: CfgNode, weights: Weights, evaluations: list[Evaluation]) -> Path:
    """Writes results.json where it replaces no figures of other weights, data or settings, and returns its path."""
    output = RunFolder(Path(cfg.OUTPUT_DIR))
    weights_file = Path(weights.source)
    run = RunFolder(weights_file.parent)
    validation = run.read_results()
    validated = validation.get("teacher1")
    if validated and validated.get("step") == weights.step:  # the run's own validation has chosen a network
        network = marked_network(validation) or "teacher1"
        is_same_folder = weights_file.resolve().parent == output.path.resolve()
        is_same_data = validated.get("dataset") == evaluations[0].dataset.name
        is_scored_alike = is_same_data and scored_alike(run, cfg)
        if is_scored_alike:
            _keep_thresholds(evaluations[0].results, validation)
        repeats_validation = is_same_folder and is_scored_alike
    else:
        network = default_network(cfg, evaluations[0].results)
        repeats_validation = False

    holds_run = output.has_checkpoint() or output.split.exists()
    if repeats_validation or not holds_run:
        with suppress(UserError), locked(output.path, "training"):  # unless a job is training there
            save_results(output, evaluations, weights.step, network)
            return output.results
    beside = RunFolder(output.path / "eval" / weights_file.stem)
    save_results(beside, evaluations, weights.step, network)
    return beside.results


def _keep_thresholds(results: Results, validation: Results) -> None:
    """Gives `results` the thresholds of a run's `validation`, which training images may have helped to set.

    Scoring a run again must not change what `predict` finds with it.
    """
    for network in results.keys() & validation.keys():
        for key in ("F1", "threshold", "thresholds", "cross_validated"):
            if key in validation[network]:
                results[network][key] = validation[network][key]
            else:
                del results[network][key]
