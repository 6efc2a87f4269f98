"""Which images of a run are labelled, unlabelled and held out."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode

from cst_d2.config.schedule import uses_unlabeled
from cst_d2.data.catalog import WHERE_DATA_GOES, data_path, load_dataset, load_datasets, missing_paths
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.errors import UserError


@dataclass
class TrainingData:
    classes: list[str]
    labeled: list[Sample]
    unlabeled: list[Sample]  # without annotations
    model_labeled: list[Sample] = field(default_factory=list)

    def with_labels(self, labeled_share: float) -> list[Sample]:
        """One epoch: the model-labelled images, and the labelled ones as often as it takes to make up their share."""
        wanted = labeled_share / (1 - labeled_share) * len(self.model_labeled)
        return self.labeled * max(1, math.ceil(wanted / len(self.labeled))) + self.model_labeled


def _labeled_names(cfg: CfgNode) -> tuple[str, ...]:
    return cfg.DATASETS.TRAIN_LABEL if cfg.DATASETS.CROSS_DATASET else cfg.DATASETS.TRAIN


def _unlabeled_names(cfg: CfgNode) -> tuple[str, ...]:
    used = cfg.DATASETS.CROSS_DATASET and uses_unlabeled(cfg)
    return cfg.DATASETS.TRAIN_UNLABEL if used else ()


def _split_file(cfg: CfgNode) -> Path | None:
    given = cfg.DATALOADER.RANDOM_DATA_SEED_PATH
    if cfg.DATASETS.CROSS_DATASET or cfg.DATALOADER.SUP_PERCENT == 100 or not given:
        return None
    return data_path(given)


def require_data(cfg: CfgNode, *, training: bool) -> None:
    """Report everything that is missing at once, without reading a file."""
    trained = [*_labeled_names(cfg), *cfg.DATASETS.MODEL_LABELED, *_unlabeled_names(cfg)]
    names = [*trained * training, *cfg.DATASETS.TEST]
    missing = [f"{path} (the data set {name})" for name in names for path in missing_paths(name)]
    if training and (file := _split_file(cfg)) and not file.is_file():
        missing.append(f'{file} (the published split; DATALOADER.RANDOM_DATA_SEED_PATH "" draws one instead)')
    if missing:
        raise UserError("\n  ".join(["Data is missing:", *missing]) + f"\n{WHERE_DATA_GOES}")


def load_training_data(cfg: CfgNode, drawn_before: Collection[str] = ()) -> TrainingData:
    """`drawn_before` are the labelled files of a resumed run. One lost image would change the whole draw."""
    if not _labeled_names(cfg):
        raise UserError("No labelled data: set DATASETS.TRAIN, or DATASETS.TRAIN_LABEL with DATASETS.CROSS_DATASET.")
    dataset = load_datasets(_labeled_names(cfg), masks=cfg.MODEL.MASK_ON)
    samples = dataset.samples
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        samples = [sample for sample in samples if sample.objects]

    if cfg.DATASETS.CROSS_DATASET:
        labeled = samples
        unlabeled = [sample for name in _unlabeled_names(cfg) for sample in load_dataset(name).samples]
    else:
        percent, seed, file = cfg.DATALOADER.SUP_PERCENT, cfg.DATALOADER.RANDOM_DATA_SEED, _split_file(cfg)
        chosen = (
            published_split(file, len(samples), percent, seed)
            if file
            else drawn_split(len(samples), int(percent / 100 * len(samples)), seed)
        )
        earlier = {position for position, sample in enumerate(samples) if sample.file in drawn_before}
        chosen = earlier if 2 * len(earlier) > len(drawn_before) else chosen  # or else the data has moved
        labeled = [sample for position, sample in enumerate(samples) if position in chosen]
        unlabeled = [sample for position, sample in enumerate(samples) if position not in chosen]

    if not any(sample.objects for sample in labeled):
        raise UserError(f"The {len(labeled)} labelled images taken from {dataset.name} have no box to train on.")
    if not unlabeled and uses_unlabeled(cfg):
        raise UserError("There are no unlabelled images. SEMISUPNET.UNSUP_LOSS_WEIGHT 0 trains without them.")
    data = TrainingData(dataset.classes, labeled, [sample.without_labels() for sample in unlabeled])
    if cfg.DATASETS.MODEL_LABELED:
        more = load_datasets(cfg.DATASETS.MODEL_LABELED, masks=cfg.MODEL.MASK_ON)
        if more.classes != data.classes:
            raise UserError(f"{dataset.name} and {more.name} have different classes: {data.classes}, {more.classes}")
        data.model_labeled = [sample for sample in more.samples if sample.objects]
    return data


def load_test_sets(cfg: CfgNode) -> list[Dataset]:
    return [load_datasets([name], masks=cfg.MODEL.MASK_ON, scoring=True) for name in cfg.DATASETS.TEST]


def drawn_split(size: int, count: int, seed: int) -> set[int]:
    """`count` positions below `size`. With one seed, a smaller draw is part of a larger one."""
    return set(np.random.RandomState(seed).permutation(size)[:count].tolist())


def published_split(file: Path, size: int, percent: float, seed: int) -> set[int]:
    """Positions from a file in Unbiased Teacher's format: percent → seed → positions."""
    try:
        splits = {float(key): value for key, value in json.loads(file.read_bytes()).items()}
        draws = [(share, positions) for share, by_seed in splits.items() for positions in by_seed.values()]
        # The file does not state the size of its data set, but its positions and counts bound it.
        least = max(max(max(positions) + 1, round(len(positions) * 100 / share)) for share, positions in draws)
    except (ValueError, AttributeError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"{file} is not a split file (JSON of percent → seed → positions): {error}") from error
    if size < least or any(len(positions) != int(share / 100 * size) for share, positions in draws):
        raise UserError(
            f"{file} was made for a data set of about {least:,} images, but this one has {size:,} with usable boxes. "
            'Set DATALOADER.RANDOM_DATA_SEED_PATH "" to draw a split instead.'
        )
    if str(seed) not in splits.get(percent, {}):
        offered = ", ".join(f"{share:g}% (seeds {', '.join(by_seed)})" for share, by_seed in splits.items())
        raise UserError(f"{file} has no split of {percent:g}% with seed {seed}. It has {offered}.")
    return set(splits[percent][str(seed)])
