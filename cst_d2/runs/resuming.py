"""What a run records at its start, so that it is resumed only with the same network and images."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

from cst_d2.config.files import load_config
from cst_d2.config.schedule import uses_unlabeled
from cst_d2.data.splits import TrainingData
from cst_d2.runs.changes import refused_changes, scoring_settings
from cst_d2.runs.folder import FORMAT_VERSION, RunFolder
from cst_d2.splitting import history
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json


def _by_role(cfg: CfgNode, data: TrainingData, test_sets: Sequence[Dataset]) -> tuple[list[Sample], ...]:
    """The labelled, unlabelled and validation images that a run sees."""
    unlabeled = data.unlabeled if uses_unlabeled(cfg) else []
    return data.labeled + data.model_labeled, unlabeled, [sample for each in test_sets for sample in each.samples]


def record_images(folder: RunFolder, cfg: CfgNode, data: TrainingData, test_sets: Sequence[Dataset]) -> None:
    history.record_images(folder, *_by_role(cfg, data, test_sets), weights=cfg.MODEL.WEIGHTS)
    counts = {"unlabeled_images": len(data.unlabeled), "model_labeled_images": len(data.model_labeled)}
    write_json(folder.split, {"cst_d2_format": FORMAT_VERSION, "labeled": [s.file for s in data.labeled], **counts})


def earlier_draw(folder: RunFolder, cfg: CfgNode) -> set[str]:
    """The run's labelled files, unless `cfg` asks for another split."""
    first = load_config(folder.config) if folder.config.exists() else cfg
    keys = "SUP_PERCENT", "RANDOM_DATA_SEED", "RANDOM_DATA_SEED_PATH"
    same = all(first.DATALOADER[key] == cfg.DATALOADER[key] for key in keys)
    return set(load_json(folder.split).get("labeled", ()) if same else ())


def scored_alike(folder: RunFolder, cfg: CfgNode) -> bool:
    """Whether the run's stored config would give the same weights the same scores as `cfg`."""
    stored = scoring_settings(load_config(folder.config)) if folder.config.exists() else {}
    return scoring_settings(cfg).items() <= stored.items()


def require_same_run(folder: RunFolder, cfg: CfgNode, data: TrainingData, test_sets: Sequence[Dataset]) -> None:
    if folder.config.exists() and (changed := refused_changes(load_config(folder.config), cfg)):
        before, after = (", ".join(f"{each[0]} {each[side]}" for each in changed[:6]) for side in (1, 2))
        raise UserError(
            f"{folder.path} already holds a run. It was started with {before}, so it cannot be resumed with {after}."
        )

    advice = "Resume with the data and the DATASETS and DATALOADER settings that the run was started with."
    if split := load_json(folder.split):
        known = {Path(file).name for file in split["labeled"]}
        if new := [sample.file for sample in data.labeled if Path(sample.file).name not in known]:
            raise UserError(f"{len(new)} labelled images, such as {new[0]}, are not in {folder.split}. {advice}")
    history.require_same_images(folder, *_by_role(cfg, data, test_sets))
