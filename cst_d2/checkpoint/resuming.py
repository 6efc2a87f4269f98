"""What a run records at its start, so that it is resumed only with the same network and images."""

import json
import zlib
from pathlib import Path

from detectron2.config import CfgNode

from cst_d2.config.files import load_config
from cst_d2.data.splits import TrainingData
from cst_d2.structures.dataset import MAY_VANISH, Dataset, Sample
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json
from cst_d2.utils.run_folder import FORMAT_VERSION, RunFolder

_FIXED = ("MODEL.", "SEED", "INPUT.FORMAT", "SEMISUPNET.PAIRS", "SOLVER.OPTIMIZER")
# Caps, sampling and losses leave the network as it is. The classes are compared by name, with the checkpoint's.
_FREE = ("MODEL.WEIGHTS", "DEVICE", "NUM_CLASSES", "TOPK", "THRESH", "BATCH_SIZE", "FRACTION", "LOSS", "GAMMA", "BETA")


def _marks(samples: list[Sample]) -> list[int]:
    """From each image's name and labels, but not its folder: data may be moved."""
    texts = (
        json.dumps([Path(each.file).name, [[*map(float, label.box), label.category] for label in each.annotations]])
        for each in samples
    )
    return [zlib.crc32(text.encode()) for text in texts]


def _by_role(data: TrainingData, test: Dataset | None) -> dict[str, list[Sample]]:
    labeled = data.labeled + data.model_labeled
    return {"labelled": labeled, "unlabelled": data.unlabeled, "validation": test.samples if test else []}


def record_images(folder: RunFolder, data: TrainingData, test: Dataset | None) -> None:
    write_json(folder.marks, {role: _marks(samples) for role, samples in _by_role(data, test).items()}, indent=None)
    counts = {"unlabeled_images": len(data.unlabeled), "model_labeled_images": len(data.model_labeled)}
    write_json(folder.split, {"cst_d2_format": FORMAT_VERSION, "labeled": [s.file for s in data.labeled], **counts})


def earlier_draw(folder: RunFolder, cfg: CfgNode) -> set[str]:
    """The run's labelled files, unless `cfg` asks for another split."""
    first = load_config(folder.config) if folder.config.exists() else cfg
    keys = "SUP_PERCENT", "RANDOM_DATA_SEED", "RANDOM_DATA_SEED_PATH"
    same = all(first.DATALOADER[key] == cfg.DATALOADER[key] for key in keys)
    return set(load_json(folder.split).get("labeled", ()) if same else ())


def require_same_run(folder: RunFolder, cfg: CfgNode, data: TrainingData, test: Dataset | None) -> None:
    if folder.config.exists():
        first, now = (dict(flatten(each)) for each in (load_config(folder.config), cfg))
        keys = [key for key in now if key.startswith(_FIXED) and not any(word in key for word in _FREE)]
        if changed := [key for key in keys if json.dumps(first[key]) != json.dumps(now[key])]:
            before, after = (", ".join(f"{key} {each[key]}" for key in changed[:6]) for each in (first, now))
            raise UserError(f"{folder.path} was started with {before}, so it cannot be resumed with {after}.")

    advice = "Resume with the data and the DATASETS and DATALOADER settings that the run was started with."
    if split := load_json(folder.split):
        known = {Path(file).name for file in split["labeled"]}
        if new := [sample.file for sample in data.labeled if Path(sample.file).name not in known]:
            raise UserError(f"{len(new)} labelled images, such as {new[0]}, are not in {folder.split}. {advice}")
    recorded = load_json(folder.marks)
    for role, samples in _by_role(data, test).items():
        if not (samples and (marks := set(recorded.get(role, ())))):  # a part that a run lacks may be added
            continue
        own = _marks(samples)
        if new := [sample.file for sample, mark in zip(samples, own, strict=True) if mark not in marks]:
            what = f"{len(new):,} {role} images, such as {new[0]},"
            raise UserError(f"{what} are new to {folder.path} or have other boxes than at its start. {advice}")
        if (gone := len(marks - set(own))) > max(1, MAY_VANISH * len(marks)):
            raise UserError(f"{gone:,} of the {len(marks):,} {role} images of {folder.path} are gone. {advice}")
