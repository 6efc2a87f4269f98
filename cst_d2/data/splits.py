"""Loads the data sets that a config names, and says which training images are labelled and which unlabelled.

As in Unbiased Teacher, there are two ways. With DATASETS.CROSS_DATASET, the two kinds are different data sets.
Otherwise DATALOADER.SUP_PERCENT of DATASETS.TRAIN keep their labels, chosen by a published split or drawn from a seed.
"""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode

from cst_d2.config.schedule import uses_unlabeled
from cst_d2.data.catalog import (
    WHERE_DATA_GOES,
    data_path,
    load_dataset,
    load_datasets,
    missing_paths,
    require_same_classes,
)
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.errors import UserError


@dataclass
class TrainingData:
    """The images that a run trains on.

    Attributes:
        classes: The class names, in the order of the labels' categories.
        labeled: The images with true labels.
        unlabeled: The images without labels. Any that they had have been removed.
        model_labeled: Images that another model has labelled. They are trained on like the labelled ones.
    """

    classes: list[str]
    labeled: list[Sample]
    unlabeled: list[Sample]
    model_labeled: list[Sample] = field(default_factory=list)

    def with_labels(self, labeled_share: float) -> list[Sample]:
        """Returns one epoch of the labelled and the model-labelled images.

        The labelled ones are repeated until they make up at least the share `labeled_share` of it.
        """
        wanted_count = labeled_share / (1 - labeled_share) * len(self.model_labeled)
        repeats = max(1, math.ceil(wanted_count / len(self.labeled)))
        return self.labeled * repeats + self.model_labeled


def require_data(cfg: CfgNode, *, training: bool) -> None:
    """Raises one `UserError` that lists all missing files of the test sets and, if `training`, of the training data."""
    names = list(cfg.DATASETS.TEST)
    if training:
        names = [*_labeled_names(cfg), *cfg.DATASETS.MODEL_LABELED, *_unlabeled_names(cfg), *names]
    missing = [f"{path} (the data set {name})" for name in names for path in missing_paths(name)]
    split_file = _split_file(cfg)
    if training and split_file and not split_file.is_file():
        missing.append(f'{split_file} (the published split; DATALOADER.RANDOM_DATA_SEED_PATH "" draws one instead)')
    if missing:
        raise UserError("\n  ".join(["Data is missing:", *missing]) + f"\n{WHERE_DATA_GOES}")


def load_training_data(cfg: CfgNode, drawn_before: Collection[str] = ()) -> TrainingData:
    """Loads the training images, and splits them into labelled and unlabelled ones.

    Args:
        cfg: Names the data sets and the split.
        drawn_before: The labelled files of a run that is resumed. They are kept, because one image that has been lost
            since would change a whole new draw.
    """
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
        positions = _labeled_positions(cfg, samples, drawn_before)
        labeled = [sample for position, sample in enumerate(samples) if position in positions]
        unlabeled = [sample for position, sample in enumerate(samples) if position not in positions]

    if not any(sample.objects for sample in labeled):
        raise UserError(f"The {len(labeled)} labelled images taken from {dataset.name} have no box to train on.")
    if not unlabeled and uses_unlabeled(cfg):
        raise UserError("There are no unlabelled images. SEMISUPNET.UNSUP_LOSS_WEIGHT 0 trains without them.")
    data = TrainingData(dataset.classes, labeled, [sample.without_labels() for sample in unlabeled])
    if cfg.DATASETS.MODEL_LABELED:
        model_labeled = load_datasets(cfg.DATASETS.MODEL_LABELED, masks=cfg.MODEL.MASK_ON)
        require_same_classes(dataset, model_labeled)
        data.model_labeled = [sample for sample in model_labeled.samples if sample.objects]
    return data


def load_test_sets(cfg: CfgNode) -> list[Dataset]:
    """Loads each data set of DATASETS.TEST."""
    return [load_datasets([name], masks=cfg.MODEL.MASK_ON, scoring=True) for name in cfg.DATASETS.TEST]


def drawn_split(size: int, count: int, seed: int) -> set[int]:
    """Draws `count` positions below `size`. With the same seed, a smaller draw is part of a larger one."""
    return set(np.random.RandomState(seed).permutation(size)[:count].tolist())


def published_split(file: Path, size: int, percent: float, seed: int) -> set[int]:
    """Reads the positions of the labelled images from a file in Unbiased Teacher's format.

    Args:
        file: JSON that maps a percentage to a seed, and that to a list of positions.
        size: The number of images in the data set. A file that was made for another size is refused.
        percent: Which percentage to read.
        seed: Which of its seeds to read.
    """
    try:
        splits = {float(key): by_seed for key, by_seed in json.loads(file.read_bytes()).items()}
        draws = [(share, positions) for share, by_seed in splits.items() for positions in by_seed.values()]
        # The file does not state the size of its data set, but its positions and their counts bound it.
        least_size = max(max(max(positions) + 1, round(len(positions) * 100 / share)) for share, positions in draws)
    except (ValueError, AttributeError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"{file} is not a split file (JSON of percent → seed → positions): {error}") from error
    counts_fit = all(len(positions) == int(share / 100 * size) for share, positions in draws)
    if size < least_size or not counts_fit:
        raise UserError(
            f"{file} was made for a data set of about {least_size:,} images, but this one has {size:,} with usable "
            'boxes. Set DATALOADER.RANDOM_DATA_SEED_PATH "" to draw a split instead.'
        )
    if str(seed) not in splits.get(percent, {}):
        offered = ", ".join(f"{share:g}% (seeds {', '.join(by_seed)})" for share, by_seed in splits.items())
        raise UserError(f"{file} has no split of {percent:g}% with seed {seed}. It has {offered}.")
    return set(splits[percent][str(seed)])


def _labeled_positions(cfg: CfgNode, samples: list[Sample], drawn_before: Collection[str]) -> set[int]:
    """Returns the positions of the samples that keep their labels."""
    percent, seed = cfg.DATALOADER.SUP_PERCENT, cfg.DATALOADER.RANDOM_DATA_SEED
    split_file = _split_file(cfg)
    if split_file:
        positions = published_split(split_file, len(samples), percent, seed)
    else:
        positions = drawn_split(len(samples), int(percent / 100 * len(samples)), seed)
    earlier_positions = {position for position, sample in enumerate(samples) if sample.file in drawn_before}
    # If most of the earlier files are not among the samples, the data has moved, and only the positions still hold.
    return earlier_positions if len(earlier_positions) > len(drawn_before) / 2 else positions


def _labeled_names(cfg: CfgNode) -> tuple[str, ...]:
    return cfg.DATASETS.TRAIN_LABEL if cfg.DATASETS.CROSS_DATASET else cfg.DATASETS.TRAIN


def _unlabeled_names(cfg: CfgNode) -> tuple[str, ...]:
    return cfg.DATASETS.TRAIN_UNLABEL if cfg.DATASETS.CROSS_DATASET and uses_unlabeled(cfg) else ()


def _split_file(cfg: CfgNode) -> Path | None:
    """Returns the file of the published split, if the config uses one."""
    name = cfg.DATALOADER.RANDOM_DATA_SEED_PATH
    if cfg.DATASETS.CROSS_DATASET or cfg.DATALOADER.SUP_PERCENT == 100 or not name:
        return None
    return data_path(name)
