"""Loads and checks a run's data, prepares its folder, and turns common failures into messages."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from cst_d2.config.checks import check_config, refuse_idle_settings
from cst_d2.config.files import dump_config
from cst_d2.config.schedule import epochs_to_steps
from cst_d2.data.splits import TrainingData, load_test_sets, load_training_data, require_data
from cst_d2.engine.trackers import require_trackers
from cst_d2.evaluation.scores import require_scorable
from cst_d2.runs.folder import RunFolder
from cst_d2.runs.resuming import earlier_draw, record_images, require_same_run, scored_alike
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import write_text
from cst_d2.utils.locking import locked

logger = logging.getLogger(__name__)


def fit_config(cfg: CfgNode, classes: list[str], *, masks: bool, labeled_images: int = 0) -> CfgNode:
    """A frozen copy, in which the data has decided the classes, the mask heads and the length of an epoch."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(classes)
    cfg.MODEL.MASK_ON &= masks
    if labeled_images:
        epochs_to_steps(cfg, labeled_images)
    cfg.freeze()
    return cfg


def refuse_overwriting(folder: RunFolder) -> None:
    if folder.has_checkpoint():
        raise UserError(f"{folder.path} already holds a run. Go on with --resume, or choose another OUTPUT_DIR.")


def load_run_data(cfg: CfgNode) -> tuple[CfgNode, TrainingData, list[Dataset]]:
    """The fitted config, the training data and the test sets. If OUTPUT_DIR holds a run, they must be that run's."""
    folder = RunFolder(Path(cfg.OUTPUT_DIR))
    check_config(cfg)
    require_trackers(cfg)
    if folder.config.exists() and comm.is_main_process():
        with locked(folder.path, "training"):  # a second job is refused before it takes the first one's memory
            pass
    if started := folder.has_checkpoint():
        folder.require_known_format()
    else:
        refuse_idle_settings(cfg)
    require_data(cfg, training=True)
    data, test_sets = load_training_data(cfg, earlier_draw(folder, cfg) if started else ()), load_test_sets(cfg)
    for each in test_sets:
        require_scorable(each, data.classes)
    masks = any(label.mask for sample in data.labeled for label in sample.objects)
    if cfg.MODEL.MASK_ON and not masks:
        logger.warning("No labelled object has a mask, so this run has no mask heads and finds boxes alone.")
    epoch = len(data.with_labels(cfg.DATALOADER.LABELED_SHARE))
    cfg = fit_config(cfg, data.classes, masks=masks, labeled_images=epoch)
    if started:
        require_same_run(folder, cfg, data, test_sets)
    return cfg, data, test_sets


def record_start(
    folder: RunFolder, cfg: CfgNode, data: TrainingData, test_sets: Sequence[Dataset], *, resumed: bool
) -> None:
    """Store the config and the images, and remove scores that are not of these weights and settings."""
    if not (resumed and scored_alike(folder, cfg)):
        for file in (folder.results, folder.evidence, *folder.path.glob("inference/*/results.json")):
            file.unlink(missing_ok=True)
    if not (resumed and folder.seen.exists()):
        record_images(folder, cfg, data, test_sets)
    write_text(folder.config, dump_config(cfg))


@contextmanager
def explaining_failures(cfg: CfgNode) -> Iterator[None]:
    """Turns a full GPU, a full disk and a dead loader worker into a `UserError` that names the remedy."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if cfg.INPUT.CACHE.MEGABYTES:
            raise UserError(
                f"The GPU ran out of memory. Lower INPUT.CACHE.MEGABYTES (now {cfg.INPUT.CACHE.MEGABYTES}), "
                f"TEST.CACHE_MEGABYTES (now {cfg.TEST.CACHE_MEGABYTES}) or SOLVER.IMG_PER_PASS "
                f"(now {cfg.SOLVER.IMG_PER_PASS}). Then go on with --resume."
            ) from error
        raise UserError(
            f"The GPU ran out of memory. Lower SOLVER.IMG_PER_PASS (now {cfg.SOLVER.IMG_PER_PASS}), which keeps the "
            "batch. If a micro-batch is down to one labelled image, lower SOLVER.IMG_PER_BATCH_UNLABEL, or the sizes "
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
