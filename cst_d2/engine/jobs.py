"""The two things a process can be started for: to train, and to score a checkpoint."""

import json
import logging
from contextlib import nullcontext
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from cst_d2.config import burn_in_steps, dump_config
from cst_d2.console import logging_to_file
from cst_d2.data.splits import load_test_data, load_training_data, require_data
from cst_d2.engine.trainer import CycleTrainer, save_results
from cst_d2.errors import UserError
from cst_d2.evaluation.evaluate import evaluate, require_scorable
from cst_d2.evaluation.scores import format_results
from cst_d2.files import write_json, write_text
from cst_d2.modeling.weight_files import read_weights
from cst_d2.modeling.weights import load_teachers
from cst_d2.run_folder import RunFolder

logger = logging.getLogger(__name__)


def _with_classes(cfg: CfgNode, classes: list[str]) -> CfgNode:
    """The data decides the number of classes, whatever the config says."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(classes)
    cfg.freeze()
    return cfg


def build_trainer(cfg: CfgNode, *, resume: bool = False) -> CycleTrainer:
    """Read and check the data, and only then build the networks."""
    require_data(cfg, training=True)
    data, test = load_training_data(cfg), load_test_data(cfg)
    if test:
        require_scorable(test, data.classes)
    return CycleTrainer(_with_classes(cfg, data.classes), data, test, resume=resume)


def train(cfg: CfgNode, *, resume: bool = False) -> CycleTrainer:
    folder, main = RunFolder(Path(cfg.OUTPUT_DIR)), comm.is_main_process()
    if not resume and any(folder.path.glob("model_*.pth")):
        raise UserError(f"{folder.path} already holds a run. Go on with --resume, or choose another OUTPUT_DIR.")
    trainer = build_trainer(cfg, resume=resume)
    cfg, data = trainer.cfg, trainer.data
    if main:
        folder.path.mkdir(parents=True, exist_ok=True)
        write_text(folder.config, dump_config(cfg))
        split = {"labeled": [sample.file for sample in data.labeled], "unlabeled_images": len(data.unlabeled)}
        write_json(folder.split, split)

    with logging_to_file(folder.log) if main else nullcontext():
        images = f"{len(data.labeled):,} labelled and {len(data.unlabeled):,} unlabelled images"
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
        logger.info("The run is in %s.", folder.path)
    return trainer


def evaluate_weights(cfg: CfgNode) -> None:
    """Score the teachers in MODEL.WEIGHTS on DATASETS.TEST, into results.json."""
    if not cfg.MODEL.WEIGHTS:
        raise UserError("--eval-only needs MODEL.WEIGHTS, the checkpoint to score.")
    require_data(cfg, training=False)
    if not (test := load_test_data(cfg)):
        raise UserError("--eval-only needs DATASETS.TEST.")
    weights = read_weights(cfg.MODEL.WEIGHTS)
    require_scorable(test, weights.classes or test.classes)
    cfg = _with_classes(cfg, test.classes)
    if evaluation := evaluate(cfg, load_teachers(cfg, weights), test):
        folder = RunFolder(Path(cfg.OUTPUT_DIR))
        folder.path.mkdir(parents=True, exist_ok=True)
        save_results(folder, evaluation, weights.step)
        logger.info("%s on %s:\n%s", weights.source, test.name, format_results(evaluation.results))
        logger.info("The figures are in %s.", folder.results)
