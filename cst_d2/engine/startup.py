"""What comes before a run's first step: reading and checking its data, and recording the start in its folder."""

import logging
from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from cst_d2.config.caches import with_fitted_caches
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


def load_run_data(cfg: CfgNode) -> tuple[CfgNode, TrainingData, list[Dataset]]:
    """Checks `cfg`, and reads the data that it names. Every process must call this.

    Returns:
        The config as the data and the free memory complete it, the training data, and the test sets.

    Raises:
        UserError: If the config or the data is faulty, or if OUTPUT_DIR holds a run with other settings or images.
    """
    check_config(cfg)
    require_trackers(cfg)
    folder = RunFolder(Path(cfg.OUTPUT_DIR))
    if folder.config.exists() and comm.is_main_process():
        with locked(folder.path, "training"):  # a second job is refused before it takes the first one's memory
            pass
    has_started = folder.has_checkpoint()
    if has_started:
        folder.require_known_format()
    else:
        refuse_idle_settings(cfg)

    require_data(cfg, training=True)
    data = load_training_data(cfg, earlier_draw(folder, cfg) if has_started else ())
    test_sets = load_test_sets(cfg)
    for dataset in test_sets:
        require_scorable(dataset, data.classes)

    has_masks = any(label.mask for sample in data.labeled for label in sample.objects)
    if cfg.MODEL.MASK_ON and not has_masks:
        logger.warning("No labelled object has a mask, so this run has no mask heads and finds boxes alone.")
    images_per_epoch = len(data.with_labels(cfg.DATALOADER.LABELED_SHARE))
    cfg = with_fitted_caches(cfg)  # to the memory that the labels have left
    cfg = fit_config(cfg, data.classes, has_masks=has_masks, images_per_epoch=images_per_epoch)
    if has_started:
        require_same_run(folder, cfg, data, test_sets)
    return cfg, data, test_sets


def fit_config(cfg: CfgNode, classes: list[str], *, has_masks: bool, images_per_epoch: int = 0) -> CfgNode:
    """Returns a frozen copy of `cfg` that is completed from the data.

    Args:
        cfg: The config as the user gave it.
        classes: The names of the classes, whose number sizes the heads.
        has_masks: Without masks there are no mask heads, whatever MODEL.MASK_ON says.
        images_per_epoch: Turns SOLVER.EPOCHS into steps. At 0 the schedule is left alone.
    """
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(classes)
    cfg.MODEL.MASK_ON &= has_masks
    if images_per_epoch:
        epochs_to_steps(cfg, images_per_epoch)
    cfg.freeze()
    return cfg


def refuse_overwriting(folder: RunFolder) -> None:
    """Raises a `UserError` if `folder` holds a run."""
    if folder.has_checkpoint():
        raise UserError(f"{folder.path} already holds a run. Go on with --resume, or choose another OUTPUT_DIR.")


def record_start(
    folder: RunFolder, cfg: CfgNode, data: TrainingData, test_sets: Sequence[Dataset], *, resumed: bool
) -> None:
    """Stores the config and the list of images in `folder`, and removes scores of other weights or settings."""
    if not (resumed and scored_alike(folder, cfg)):
        for file in (folder.results, folder.evidence, *folder.path.glob("inference/*/results.json")):
            file.unlink(missing_ok=True)
    if not (resumed and folder.seen.exists()):
        record_images(folder, cfg, data, test_sets)
    write_text(folder.config, dump_config(cfg))
