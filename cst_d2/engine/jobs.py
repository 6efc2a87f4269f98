"""The two things a process can be started for: to train, and to score a checkpoint."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from cst_d2.checkpoint.resuming import earlier_draw, record_images, require_same_run
from cst_d2.checkpoint.weight_files import Weights, read_weights
from cst_d2.checkpoint.weights import load_teachers
from cst_d2.config.checks import refuse_idle_settings
from cst_d2.config.files import dump_config
from cst_d2.config.schedule import burn_in_steps, epochs_to_steps
from cst_d2.data.splits import load_test_data, load_training_data, require_data
from cst_d2.engine.trainer import CycleTrainer, save_results
from cst_d2.evaluation.evaluate import Evaluation, evaluate
from cst_d2.evaluation.scores import format_results, require_scorable
from cst_d2.report import write_report
from cst_d2.utils.console import logging_to_file
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_text
from cst_d2.utils.locking import locked
from cst_d2.utils.run_folder import RunFolder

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
    folder = RunFolder(Path(cfg.OUTPUT_DIR))
    if started := resume and folder.has_checkpoint():
        folder.require_known_format()
    else:
        refuse_idle_settings(cfg)
    require_data(cfg, training=True)
    data, test = load_training_data(cfg, earlier_draw(folder, cfg) if started else ()), load_test_data(cfg)
    if test:
        require_scorable(test, data.classes)
    masks = any(label.mask for sample in data.labeled for label in sample.objects)
    if cfg.MODEL.MASK_ON and not masks:
        logger.warning("No labelled object has a mask, so this run has no mask heads and finds boxes alone.")
    epoch = len(data.with_labels(cfg.DATALOADER.LABELED_SHARE))
    cfg = _fitted(cfg, data.classes, masks=masks, labeled_images=epoch)
    if started:
        require_same_run(folder, cfg, data, test)
    return CycleTrainer(cfg, data, test, resume=resume)


def train(cfg: CfgNode, *, resume: bool = False) -> CycleTrainer:
    folder = RunFolder(Path(cfg.OUTPUT_DIR))
    with locked(folder.path, "training") if comm.is_main_process() else nullcontext(), _naming_the_remedy(cfg):
        if not resume and folder.has_checkpoint():
            raise UserError(f"{folder.path} already holds a run. Go on with --resume, or choose another OUTPUT_DIR.")
        return _train(build_trainer(cfg, resume=resume), folder)


@contextmanager
def _naming_the_remedy(cfg: CfgNode) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The GPU ran out of memory. Lower SOLVER.IMG_PER_PASS (now {cfg.SOLVER.IMG_PER_PASS}), which keeps the "
            "batch. If a pass is down to one labelled image, lower SOLVER.IMG_PER_BATCH_UNLABEL, or the image sizes "
            "INPUT.MAX_SIZE_TRAIN and INPUT.MAX_SIZE_TEST. Then go on with --resume."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        where = error.filename or cfg.OUTPUT_DIR + " or /dev/shm" * (cfg.DATALOADER.NUM_WORKERS > 0)
        raise UserError(
            f"{where} cannot be written: {error.strerror}. The earlier checkpoints are intact; go on with --resume."
        ) from error
    except RuntimeError as error:
        if "DataLoader worker" not in str(error):
            raise
        raise UserError(
            f"{str(error).strip().rstrip('.')}. If memory, or /dev/shm, is short, lower DATALOADER.NUM_WORKERS "
            f"(now {cfg.DATALOADER.NUM_WORKERS}). Go on with --resume."
        ) from error


def _train(trainer: CycleTrainer, folder: RunFolder) -> CycleTrainer:
    cfg, data, main = trainer.cfg, trainer.data, comm.is_main_process()
    comm.synchronize()
    if main:
        trainer.checkpoints.settle(trainer.step, final=trainer.step == cfg.SOLVER.MAX_ITER)
        write_text(folder.config, dump_config(cfg))
        if not (trainer.step and folder.marks.exists()):
            record_images(folder, data, trainer.test)

    with logging_to_file(folder.log) if main else nullcontext():
        further = f", {len(data.model_labeled):,} model-labelled" * bool(data.model_labeled)
        images = f"{len(data.labeled):,} labelled{further} and {len(data.unlabeled):,} unlabelled images"
        steps = f"{cfg.SOLVER.MAX_ITER:,} steps, {burn_in_steps(cfg):,} of them on labelled images alone"
        logger.info("%s, %d classes. %s.", images, len(data.classes), steps)
        logger.info(
            f"Device: {cfg.MODEL.DEVICE}, {str(trainer.updater.dtype or 'float32').removeprefix('torch.')}. "
            f"Processes: {comm.get_world_size()}. Micro-batches per update: {trainer.passes.per_step}."
        )
        if trainer.train():
            results = load_json(folder.results)
            scored = f"The {cfg.TEST.RESULT} checkpoint, of step {results['teacher1']['step']}"
            logger.info("%s, on %d images:\n%s", scored, results["teacher1"]["images"], format_results(results))
        elif main:
            trainer.save_evidence()
        if main:
            logger.info("The run is in %s. Its report: %s", folder.path, write_report([folder.path]))
    return trainer


def _save_beside(run: RunFolder, weights: Weights, evaluation: Evaluation) -> Path:
    """In OUTPUT_DIR; but figures that a run in it does not own, or while it trains, in eval/ and the weights' name."""
    source, own = Path(weights.source), load_json(run.results).get("teacher1", {})
    scored_before = own.get("step") == weights.step and own.get("dataset") == evaluation.dataset.name
    owned = scored_before and source.resolve().parent == run.path.resolve()
    if owned or not (run.has_checkpoint() or run.split.exists()):
        with suppress(UserError), locked(run.path, "training"):
            save_results(run, evaluation, weights.step)
            return run.results
    (folder := RunFolder(run.path / "eval" / source.stem)).path.mkdir(parents=True, exist_ok=True)
    save_results(folder, evaluation, weights.step)
    return folder.results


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
    with _naming_the_remedy(cfg):
        evaluation = evaluate(cfg, load_teachers(cfg, weights), test)
    if evaluation:
        logger.info("%s on %s:\n%s", weights.source, test.name, format_results(evaluation.results))
        logger.info("The figures are in %s.", _save_beside(RunFolder(Path(cfg.OUTPUT_DIR)), weights, evaluation))
