"""Data sets by name: Detectron2's catalogue, Unbiased Teacher's two unlabelled COCO sets, or a path to labels."""

import contextlib
import io
import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances, register_pascal_voc
from detectron2.structures import BoxMode

from cst_d2.datasets.check import log_problems
from cst_d2.datasets.formats import voc
from cst_d2.datasets.labels import Labels, each_object, parse_lazily, parsing, read_xml
from cst_d2.datasets.reading import SCORING, TRAINING, read_named_split
from cst_d2.media.images import read_header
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
    except (json.JSONDecodeError, AssertionError, KeyError) as error:  # in a function of the user's own
        raise UserError(f"The data set {name} ({metadata.get('json_file')}) cannot be read: {error!r}") from error
    if not samples:
        raise UserError(f"The data set {name} has no images.")
    if missing := [sample.file for sample in samples if not os.path.isfile(sample.file)]:  # noqa: PTH113
        message = f"{len(missing)} images of {name} are missing, the first being {missing[0]}."
        if len(missing) > len(samples) / 1000:
            raise UserError(f"{message} {WHERE_DATA_GOES}")
        logger.warning("%s They are passed over.", message)  # but stay listed, for a split counts positions
    year = metadata.get("year") if metadata.get("evaluator_type") == "pascal_voc" else None
    return Dataset(name, list(metadata.get("thing_classes", [])), samples, year)


@collector_paused()
def _samples(name: str, metadata: Any, masks: bool) -> list[Sample]:
    if _is_voc(metadata):
        return _voc_samples(metadata)
    if _is_coco(metadata):
        return _coco_samples(metadata, masks)
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools chatters
        records = DatasetCatalog.get(name)
    samples = []
    for record in records:
        file = str(record["file_name"])
        labels = (_annotation(e, e["category_id"], e["bbox_mode"], file, masks) for e in record.get("annotations", ()))
        width, height = (record["width"], record["height"]) if "width" in record else read_header(file)[:2]
        samples.append(Sample(file, width, height, tuple(labels)))
    return samples


def _coco_samples(metadata: Any, masks: bool) -> list[Sample]:
    """What Detectron2's `load_coco_json` gives, and the areas. That holds all outlines as lists: 3 GB for COCO."""
    path, unlabeled = Path(metadata.json_file), metadata.name in _UNLABELED_COCO
    with parsing(path):
        content = parse_lazily(path.read_bytes())
        images = content.pop("images")
        images = {each["id"]: each for each in (images if unlabeled else sorted(images, key=itemgetter("id")))}
        files = {key: os.path.join(metadata.image_root, each["file_name"]) for key, each in images.items()}  # noqa: PTH118
        labels: dict[Any, list[Annotation]] = {key: [] for key in images}
        if not unlabeled:
            names = dict(sorted((each["id"], each["name"]) for each in content["categories"]))
            positions = {key: at for at, key in enumerate(names)}
            metadata.set(thing_classes=list(names.values()), thing_dataset_id_to_contiguous_id=positions)
        entries, left_out = [] if unlabeled else content.pop("annotations", []), 0
        for entry in each_object(path, entries):
            if entry.get("ignore"):
                raise ValueError('Detectron2\'s catalogue does not support "ignore"; name the file by its path instead')
            if (image := entry["image_id"]) not in images or _has_only_broken_outlines(entry):
                left_out += 1
            elif (category := positions.get(entry["category_id"])) is None:
                raise ValueError(f"the category_id {entry['category_id']} is not among its categories")
            else:
                labels[image].append(_annotation(entry, category, BoxMode.XYWH_ABS, files[image], masks))
        if left_out:
            logger.warning("Left out: %d annotations of %s without a listed image or a valid outline.", left_out, path)
        return [Sample(files[key], each["width"], each["height"], tuple(labels[key])) for key, each in images.items()]


def _has_only_broken_outlines(entry: dict[str, Any]) -> bool:
    """Detectron2 drops such an object, and the published splits count the images that then still have one."""
    parts = entry.get("segmentation")
    return bool(parts) and isinstance(parts, list) and not any(len(part) >= 6 and len(part) % 2 == 0 for part in parts)


def _annotation(entry: dict[str, Any], category: int, mode: BoxMode, file: str, masks: bool) -> Annotation:
    x, y, a, b = map(float, entry["bbox"])
    box = (x, y, x + a, y + b) if mode == BoxMode.XYWH_ABS else (x, y, a, b)
    crowd, difficult = bool(entry.get("iscrowd")), bool(entry.get("difficult"))
    return Annotation(box, category, crowd, difficult, entry.get("area"), _mask(entry, file) if masks else None)


def _mask(entry: dict[str, Any], file: str) -> Mask | None:
    try:
        return read_mask(entry.get("segmentation"))
    except ValueError as error:
        logger.warning("A mask of %s cannot be read (%s); its box is kept.", file, error)
        return None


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
