"""Data sets by name: Detectron2's catalogue, Unbiased Teacher's two unlabelled COCO sets, or a path to labels."""

import contextlib
import io
import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json, register_coco_instances, register_pascal_voc
from detectron2.structures import BoxMode

from cst_d2.data.check import log_problems
from cst_d2.data.images import read_header
from cst_d2.data.readers import SCORING, TRAINING, read_named_split, voc
from cst_d2.data.readers.labels import Labels, read_xml
from cst_d2.structures.dataset import Annotation, Dataset, Sample
from cst_d2.structures.masks import Mask, read_mask
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import collector_paused

logger = logging.getLogger(__name__)
_UNLABELED_COCO = {
    "coco_2017_unlabel": ("coco/annotations/image_info_unlabeled2017.json", "coco/unlabeled2017"),
    "coco_2017_for_voc20": ("coco/annotations/image_info_train2017_voc20.json", "coco/train2017"),
}
WHERE_DATA_GOES = "datasets/README.md says where the data goes; DETECTRON2_DATASETS moves the root."


def datasets_root() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()


def data_path(name: str) -> Path:
    """Under the current folder, or else under the data root."""
    return Path(name) if Path(name).exists() else datasets_root() / name


def _metadata(name: str) -> Any:
    if name in _UNLABELED_COCO and name not in DatasetCatalog:
        register_coco_instances(name, {}, *(str(datasets_root() / part) for part in _UNLABELED_COCO[name]))
    return MetadataCatalog.get(name) if name in DatasetCatalog else None


def _registered_by(register: Callable[..., None], metadata: Any) -> bool:
    """Only then do the metadata's files say what the set holds. A function of the user's own may give a subset."""
    return getattr(DatasetCatalog[metadata.name], "__module__", None) == register.__module__


def _is_voc(metadata: Any) -> bool:
    return _registered_by(register_pascal_voc, metadata)


def _is_coco(metadata: Any) -> bool:
    return _registered_by(register_coco_instances, metadata)


def _voc_list(metadata: Any) -> Path:
    return Path(metadata.dirname, "ImageSets", "Main", f"{metadata.split}.txt")


def missing_paths(name: str) -> list[Path]:
    """The label files and image folders of a data set that are not there. Reads none of them."""
    metadata = _metadata(name)
    paths = []
    if metadata is None:
        paths = [data_path(name)]
    elif _is_voc(metadata):
        paths = [_voc_list(metadata), Path(metadata.dirname, "Annotations"), Path(metadata.dirname, "JPEGImages")]
    elif _is_coco(metadata):
        paths = [Path(metadata.json_file), Path(metadata.image_root)]
    return [path for path in paths if not path.exists()]


def load_datasets(names: Sequence[str], *, masks: bool = False, scoring: bool = False) -> Dataset:
    """Several labelled data sets with the same classes, as one."""
    first, *others = [load_dataset(name, masks=masks, scoring=scoring) for name in names]
    for other in others:
        if other.classes != first.classes:
            raise UserError(f"{first.name} and {other.name} have different classes: {first.classes}, {other.classes}")
    samples = [sample for dataset in (first, *others) for sample in dataset.samples]
    return Dataset(" + ".join(names), first.classes, samples, first.voc_year)


def load_dataset(name: str, *, masks: bool = False, scoring: bool = False) -> Dataset:
    """A path to data with splits stands for its train split, or with `scoring` for its val or test split.

    Without `masks`, those of a catalogued set are not kept: COCO's take a gigabyte.
    """
    metadata = _metadata(name)
    if metadata is None:
        dataset = read_named_split(data_path(name), None, SCORING if scoring else TRAINING, None, decode=False)
        log_problems(dataset)
        return dataset
    try:
        samples = _samples(name, metadata, masks)
    except (json.JSONDecodeError, AssertionError, KeyError) as error:
        raise UserError(f"The data set {name} ({metadata.get('json_file')}) cannot be read: {error!r}") from error
    if not samples:
        raise UserError(f"The data set {name} has no images.")
    if missing := [sample.file for sample in samples if not Path(sample.file).is_file()]:
        message = f"{len(missing)} images of {name} are missing, the first being {missing[0]}."
        if len(missing) > len(samples) / 1000:
            raise UserError(f"{message} {WHERE_DATA_GOES}")
        logger.warning("%s They are passed over.", message)  # but stay listed, for a split counts positions
    year = metadata.get("year") if metadata.get("evaluator_type") == "pascal_voc" else None
    return Dataset(name, list(metadata.get("thing_classes", [])), samples, year)


@collector_paused()
def _samples(name: str, metadata: Any, masks: bool) -> list[Sample]:
    return _voc_samples(metadata) if _is_voc(metadata) else [_sample(each, masks) for each in _records(name, metadata)]


def _records(name: str, metadata: Any) -> list[dict[str, Any]]:
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools chatters
        if not _is_coco(metadata):
            return DatasetCatalog.get(name)
        if name in _UNLABELED_COCO:
            images = json.loads(Path(metadata.json_file).read_bytes())["images"]
            return [image | {"file_name": str(Path(metadata.image_root, image["file_name"]))} for image in images]
        # The catalogue's own loader drops the areas, which the official small, medium and large ranges need.
        return load_coco_json(metadata.json_file, metadata.image_root, name, extra_annotation_keys=["area"])


def _sample(record: dict[str, Any], masks: bool) -> Sample:
    annotations = tuple(
        Annotation(
            _corners(entry["bbox"], entry["bbox_mode"]),
            entry["category_id"],
            crowd=bool(entry.get("iscrowd")),
            difficult=bool(entry.get("difficult")),
            area=entry.get("area"),
            mask=_mask(entry, record["file_name"]) if masks else None,
        )
        for entry in record.get("annotations", ())
    )
    file = str(record["file_name"])
    width, height = (record["width"], record["height"]) if "width" in record else read_header(file)[:2]
    return Sample(file, width, height, annotations)


def _mask(entry: dict[str, Any], file: str) -> Mask | None:
    try:
        return read_mask(entry.get("segmentation"))
    except ValueError as error:
        logger.warning("A mask of %s cannot be read (%s); its box is kept.", file, error)
        return None


def _corners(box: Sequence[float], mode: BoxMode) -> tuple[float, float, float, float]:
    x, y, a, b = map(float, box)
    return (x, y, x + a, y + b) if mode == BoxMode.XYWH_ABS else (x, y, a, b)


def _voc_samples(metadata: Any) -> list[Sample]:
    """Stands in for Detectron2 0.6's VOC loader, which calls `np.str` and drops the `difficult` flag."""
    labels, samples = Labels(_voc_list(metadata), list(metadata.thing_classes)), []
    for stem in labels.path.read_text().split():
        file = Path(metadata.dirname, "Annotations", f"{stem}.xml")
        record = voc.parse(file, read_xml(file), labels)
        if labels.errors:
            raise UserError(labels.errors[0])
        if unknown := labels.classes[len(metadata.thing_classes) :]:
            raise UserError(f"{file} has the class {unknown[0]}, which {metadata.name} does not have.")
        # VOC counts pixels from 1 and includes both ends.
        annotations = (replace(a, box=(a.box[0] - 1, a.box[1] - 1, *a.box[2:])) for _, a in record.annotations)
        image = Path(metadata.dirname, "JPEGImages", f"{stem}.jpg")
        width, height = record.size if all(record.size) else read_header(image)[:2]
        samples.append(Sample(str(image), int(width), int(height), tuple(annotations)))
    return samples
