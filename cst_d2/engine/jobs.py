"""The two things a process can be started for: to train, and to score a checkpoint."""

import json
import logging
from contextlib import nullcontext
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from cst_d2.config import burn_in_steps, dump_config, epochs_to_steps, load_config
from cst_d2.console import logging_to_file
from cst_d2.data.splits import TrainingData, load_test_data, load_training_data, require_data
from cst_d2.engine.trainer import CycleTrainer, save_results
from cst_d2.errors import UserError
from cst_d2.evaluation.evaluate import evaluate
from cst_d2.evaluation.report import write_report
from cst_d2.evaluation.scores import format_results, require_scorable
from cst_d2.files import write_json, write_text
from cst_d2.modeling.weight_files import Weights, read_weights
from cst_d2.modeling.weights import load_teachers
from cst_d2.run_folder import RunFolder

logger = logging.getLogger(__name__)


def _fitted(cfg: CfgNode, classes: list[str], *, masks: bool, labeled_images: int = 0) -> CfgNode:
    """The data decides the number of classes, whatever the config says; and whether there are mask heads."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(classes)
    cfg.MODEL.MASK_ON &= masks
    if labeled_images:
        epochs_to_steps(cfg, labeled_images)
    cfg.freeze()
    return cfg


def build_trainer(cfg: CfgNode, *, resume: bool = False) -> CycleTrainer:
    """Read and check the data, and only then build the networks."""
    require_data(cfg, training=True)
    data, test = load_training_data(cfg), load_test_data(cfg)
    if test:
        require_scorable(test, data.classes)
    masks = any(label.mask for sample in data.labeled for label in sample.objects)
    if cfg.MODEL.MASK_ON and not masks:
        logger.warning("No labelled object has a mask, so this run has no mask heads and finds boxes alone.")
    epoch = len(data.with_labels(cfg.DATALOADER.LABELED_SHARE))
    return CycleTrainer(_fitted(cfg, data.classes, masks=masks, labeled_images=epoch), data, test, resume=resume)


def train(cfg: CfgNode, *, resume: bool = False) -> CycleTrainer:
    folder, main = RunFolder(Path(cfg.OUTPUT_DIR)), comm.is_main_process()
    if not resume and any(folder.path.glob("model_*.pth")):
        raise UserError(f"{folder.path} already holds a run. Go on with --resume, or choose another OUTPUT_DIR.")
    trainer = build_trainer(cfg, resume=resume)
    cfg, data = trainer.cfg, trainer.data
    if trainer.step:
        _require_same_draw(cfg, data, folder)
    comm.synchronize()
    if main:
        folder.path.mkdir(parents=True, exist_ok=True)
        write_text(folder.config, dump_config(cfg))
        split = {"labeled": [sample.file for sample in data.labeled], "unlabeled_images": len(data.unlabeled)}
        if not trainer.step:
            write_json(folder.split, split | {"model_labeled_images": len(data.model_labeled)})

    with logging_to_file(folder.log) if main else nullcontext():
        further = f", {len(data.model_labeled):,} model-labelled" * bool(data.model_labeled)
        images = f"{len(data.labeled):,} labelled{further} and {len(data.unlabeled):,} unlabelled images"
        steps = f"{cfg.SOLVER.MAX_ITER:,} steps, {burn_in_steps(cfg):,} of them on labelled images alone"
        logger.info("%s, %d classes. %s.", images, len(data.classes), steps)
        logger.info(
            f"Device: {cfg.MODEL.DEVICE}, {str(trainer.updater.dtype or 'float32').removeprefix('torch.')}. "
            f"Processes: {comm.get_world_size()}. Passes per update: {trainer.passes.per_step}."
        )
        if trainer.train():
            results = json.loads(folder.results.read_text())
            scored = f"The {cfg.TEST.RESULT} checkpoint, of step {results['teacher1']['step']}"
            logger.info("%s, on %d images:\n%s", scored, results["teacher1"]["images"], format_results(results))
        elif main:
            trainer.save_evidence()
        if main:
            logger.info("The run is in %s. Its report: %s", folder.path, write_report([folder.path]))
    return trainer


def _require_same_draw(cfg: CfgNode, data: TrainingData, folder: RunFolder) -> None:
    """A resumed run that got another seed or split would have seen more labels than its records say."""
    if folder.config.exists() and (seed := load_config(folder.config).SEED) != cfg.SEED:
        raise UserError(f"{folder.path} was started with SEED {seed}, so it cannot be resumed with SEED {cfg.SEED}.")
    if folder.split.exists():
        known = {Path(file).name for file in json.loads(folder.split.read_text())["labeled"]}  # data may be moved
        if new := [sample.file for sample in data.labeled if Path(sample.file).name not in known]:
            raise UserError(
                f"{len(new)} labelled images, such as {new[0]}, are not in {folder.split}. "
                "Resume with the DATASETS and DATALOADER settings that the run was started with."
            )


def _results_folder(run: RunFolder, weights: Weights, dataset: str) -> RunFolder:
    """OUTPUT_DIR; but figures that a run in it does not own go beside it, in eval/ and the weights' name."""
    source = Path(weights.source)
    if not any(run.path.glob("model_*.pth")):
        return run
    own = json.loads(run.results.read_text())["teacher1"] if run.results.exists() else {}
    if source.resolve().parent == run.path.resolve() and (own.get("step"), own.get("dataset")) == (
        weights.step,
        dataset,
    ):
        return run
    return RunFolder(run.path / "eval" / source.stem)


def evaluate_weights(cfg: CfgNode) -> None:
    """Score the teachers in MODEL.WEIGHTS on DATASETS.TEST, into results.json."""
    if not cfg.MODEL.WEIGHTS:
        raise UserError("--eval-only needs MODEL.WEIGHTS, the checkpoint to score.")
    require_data(cfg, training=False)
    if not (test := load_test_data(cfg)):
        raise UserError("--eval-only needs DATASETS.TEST.")
    weights = read_weights(cfg.MODEL.WEIGHTS)
    require_scorable(test, weights.classes or test.classes)
    cfg = _fitted(cfg, test.classes, masks=weights.has_masks)
    if evaluation := evaluate(cfg, load_teachers(cfg, weights), test):
        folder = _results_folder(RunFolder(Path(cfg.OUTPUT_DIR)), weights, test.name)
        folder.path.mkdir(parents=True, exist_ok=True)
        save_results(folder, evaluation, weights.step)
        logger.info("%s on %s:\n%s", weights.source, test.name, format_results(evaluation.results))
        logger.info("The figures are in %s.", folder.results)
