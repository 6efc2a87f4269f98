"""Finds a data set by the name that a config gives it.

A name is one in Detectron2's `DatasetCatalog`, one of Unbiased Teacher's two unlabelled COCO sets, or a path to labels.
"""

import contextlib
import io
import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from detectron2.data import DatasetCatalog, Metadata, MetadataCatalog
from detectron2.data.datasets import register_coco_instances, register_pascal_voc

from cst_d2.data.builtin import coco_samples, voc_image_list, voc_samples
from cst_d2.data.dataset_dicts import sample_from_dict
from cst_d2.datasets.reading import read_named_split
from cst_d2.datasets.review import without_model_labels
from cst_d2.datasets.split_names import SCORING, TRAINING
from cst_d2.datasets.summary import log_problems
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import collector_paused

logger = logging.getLogger(__name__)

WHERE_DATA_GOES = "datasets/README.md says where the data goes; DETECTRON2_DATASETS moves the root."
# The image list and the image folder of each, under the root of the data sets.
_UNLABELED_COCO = {
    "coco_2017_unlabel": ("coco/annotations/image_info_unlabeled2017.json", "coco/unlabeled2017"),
    "coco_2017_for_voc20": ("coco/annotations/image_info_train2017_voc20.json", "coco/train2017"),
}
_MOST_MISSING = 0.001  # the share of a data set's images that may be missing


def datasets_root() -> Path:
    """Returns the folder in which Detectron2 looks for its data sets."""
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()


def data_path(name: str) -> Path:
    """Returns the path `name` as it is if it exists, and otherwise under `datasets_root`."""
    return Path(name) if Path(name).exists() else datasets_root() / name


def missing_paths(name: str) -> list[Path]:
    """Returns those of a data set's label files and image folders that do not exist. It reads none of them."""
    metadata = _catalog_metadata(name)
    if metadata is None:
        paths = [data_path(name)]
    elif _is_registered_by(register_pascal_voc, name):
        paths = [voc_image_list(metadata), Path(metadata.dirname, "Annotations"), Path(metadata.dirname, "JPEGImages")]
    elif _is_registered_by(register_coco_instances, name):
        paths = [Path(metadata.json_file), Path(metadata.image_root)]
    else:
        paths = []  # only the user's own function knows its files
    return [path for path in paths if not path.exists()]


def load_datasets(names: Sequence[str], *, masks: bool = False, scoring: bool = False) -> Dataset:
    """Loads several labelled data sets with the same classes as one. The options are those of `load_dataset`."""
    datasets = [load_dataset(name, masks=masks, scoring=scoring) for name in names]
    first = datasets[0]
    for other in datasets[1:]:
        require_same_classes(first, other)
    samples = [sample for dataset in datasets for sample in dataset.samples]
    return Dataset(" + ".join(names), first.classes, samples, first.voc_year)


def require_same_classes(first: Dataset, second: Dataset) -> None:
    """Raises a `UserError` unless two data sets have the same classes in the same order."""
    if first.classes != second.classes:
        raise UserError(f"{first.name} and {second.name} have different classes: {first.classes}, {second.classes}")


def load_dataset(name: str, *, masks: bool = False, scoring: bool = False) -> Dataset:
    """Loads the labels of one data set.

    Args:
        name: A name in the catalogue, or a path to labels.
        masks: Whether to keep the masks of a catalogued set. COCO's take a gigabyte.
        scoring: Whether the labels are to be scored against. A path then stands for its val or test split, not for its
            train split, and images that only a model has labelled are left out.
    """
    metadata = _catalog_metadata(name)
    if metadata is None:
        dataset = read_named_split(data_path(name), None, SCORING if scoring else TRAINING, None, decode=False)
        log_problems(dataset)
        return without_model_labels(dataset) if scoring else dataset
    try:
        samples = _samples(name, metadata, masks)
    except (json.JSONDecodeError, AssertionError, KeyError) as error:  # from a function of the user's own
        raise UserError(f"The data set {name} ({metadata.get('json_file')}) cannot be read: {error!r}") from error
    _check_images(name, samples)
    voc_year = metadata.get("year") if metadata.get("evaluator_type") == "pascal_voc" else None
    return Dataset(name, list(metadata.get("thing_classes", [])), samples, voc_year)


def _catalog_metadata(name: str) -> Metadata | None:
    """Returns Detectron2's metadata of a data set, or None if the name is not in its catalogue."""
    if name in _UNLABELED_COCO and name not in DatasetCatalog:
        image_list, image_folder = _UNLABELED_COCO[name]
        register_coco_instances(name, {}, str(datasets_root() / image_list), str(datasets_root() / image_folder))
    return MetadataCatalog.get(name) if name in DatasetCatalog else None


def _is_registered_by(register: Callable[..., None], name: str) -> bool:
    """Says whether one of Detectron2's own functions registered a data set.

    Only then do the files in its metadata say what it holds. A function of the user's own may give a subset of them.
    """
    return getattr(DatasetCatalog[name], "__module__", None) == register.__module__


@collector_paused()
def _samples(name: str, metadata: Metadata, masks: bool) -> list[Sample]:
    if _is_registered_by(register_pascal_voc, name):
        return voc_samples(metadata)
    if _is_registered_by(register_coco_instances, name):
        return coco_samples(metadata, labeled=name not in _UNLABELED_COCO, masks=masks)
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        dataset_dicts = DatasetCatalog.get(name)
    return [sample_from_dict(dataset_dict, masks=masks) for dataset_dict in dataset_dicts]


def _check_images(name: str, samples: list[Sample]) -> None:
    """Refuses a data set that lacks its images. A few missing ones stay listed, because a split counts positions."""
    if not samples:
        raise UserError(f"The data set {name} has no images.")
    missing = [sample.file for sample in samples if not os.path.isfile(sample.file)]  # noqa: PTH113  (Path is slow)
    if not missing:
        return
    message = f"{len(missing)} images of {name} are missing, the first being {missing[0]}."
    if len(missing) > _MOST_MISSING * len(samples):
        raise UserError(f"{message} {WHERE_DATA_GOES}")
    logger.warning("%s They are passed over.", message)
