"""What a run records at its start, so that it is resumed only with the same network and images."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

from cst_d2.config.files import load_config
from cst_d2.config.schedule import uses_unlabeled
from cst_d2.data.splits import TrainingData
from cst_d2.runs import history
from cst_d2.runs.changes import refused_changes, scoring_settings
from cst_d2.runs.folder import FORMAT_VERSION, RunFolder
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json

_SPLIT_KEYS = ("SUP_PERCENT", "RANDOM_DATA_SEED", "RANDOM_DATA_SEED_PATH")  # under DATALOADER
_MOST_NAMED_CHANGES = 6


def _samples_by_role(
    cfg: CfgNode, data: TrainingData, test_sets: Sequence[Dataset]
) -> tuple[list[Sample], list[Sample], list[Sample]]:
    """Returns the labelled, the unlabelled and the validation images that a run sees."""
    labeled = data.labeled + data.model_labeled
    unlabeled = data.unlabeled if uses_unlabeled(cfg) else []
    validation = [sample for test_set in test_sets for sample in test_set.samples]
    return labeled, unlabeled, validation


def record_images(folder: RunFolder, cfg: CfgNode, data: TrainingData, test_sets: Sequence[Dataset]) -> None:
    """Writes a run's record of the images that it sees, and its split.json."""
    history.record_images(folder, *_samples_by_role(cfg, data, test_sets), weights=cfg.MODEL.WEIGHTS)
    split = {
        "cst_d2_format": FORMAT_VERSION,
        "labeled": [sample.file for sample in data.labeled],
        "unlabeled_images": len(data.unlabeled),
        "model_labeled_images": len(data.model_labeled),
    }
    write_json(folder.split, split)


def earlier_draw(folder: RunFolder, cfg: CfgNode) -> set[str]:
    """Returns the files that a run drew as its labelled images, or none if `cfg` asks for another split."""
    first = load_config(folder.config) if folder.config.exists() else cfg
    if any(first.DATALOADER[key] != cfg.DATALOADER[key] for key in _SPLIT_KEYS):
        return set()
    return set(load_json(folder.split).get("labeled", ()))


def scored_alike(folder: RunFolder, cfg: CfgNode) -> bool:
    """Says whether `cfg` scores a network as the run's stored config does, so that the run's results still hold."""
    stored = scoring_settings(load_config(folder.config)) if folder.config.exists() else {}
    return scoring_settings(cfg).items() <= stored.items()


def require_same_run(folder: RunFolder, cfg: CfgNode, data: TrainingData, test_sets: Sequence[Dataset]) -> None:
    """Raises a `UserError` unless the run in `folder` can be resumed with this config and these images."""
    changes = refused_changes(load_config(folder.config), cfg) if folder.config.exists() else []
    if changes:
        before = ", ".join(f"{key} {first}" for key, first, _ in changes[:_MOST_NAMED_CHANGES])
        after = ", ".join(f"{key} {now}" for key, _, now in changes[:_MOST_NAMED_CHANGES])
        raise UserError(
            f"{folder.path} already holds a run. It was started with {before}, so it cannot be resumed with {after}."
        )

    split = load_json(folder.split)
    if split:
        known_names = {Path(file).name for file in split["labeled"]}
        new_files = [sample.file for sample in data.labeled if Path(sample.file).name not in known_names]
        if new_files:
            raise UserError(
                f"{len(new_files)} labelled images, such as {new_files[0]}, are not in {folder.split}. "
                "Resume with the data and the DATASETS and DATALOADER settings that the run was started with."
            )
    history.require_same_images(folder, *_samples_by_role(cfg, data, test_sets))
