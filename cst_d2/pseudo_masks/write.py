"""`cst-d2 masks`: gives a mask to every box that lacks one, in a job that can be stopped and resumed."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from cst_d2.datasets.data_files import files_of_data
from cst_d2.datasets.formats import coco
from cst_d2.datasets.labels import Labels
from cst_d2.datasets.parsers import read_json
from cst_d2.datasets.paths import absolute, parts
from cst_d2.datasets.reading import read_named_split, with_images
from cst_d2.datasets.recognize import identify
from cst_d2.datasets.split_names import TRAINING
from cst_d2.datasets.stated_sizes import as_stated
from cst_d2.datasets.summary import log_problems
from cst_d2.media.images import read_image
from cst_d2.pseudo_masks.segmenters import Segmenter, build_segmenter
from cst_d2.structures.coco import as_coco
from cst_d2.structures.dataset import Annotation, Dataset, LabelState, Sample, as_arrays
from cst_d2.structures.masks import Polygons, Runs
from cst_d2.utils.digests import digest, file_digest
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import require_new, write_json
from cst_d2.utils.progress import tracked

logger = logging.getLogger(__name__)


def write_masks(
    data: Path, out: Path, model: str, *, split: str | None = None, images: Path | None = None, overwrite: bool = False
) -> None:
    """Writes a data set as COCO JSON in which every box has a mask.

    Args:
        data: The labels. A COCO file keeps all its fields, and other formats are converted.
        out: The file to write.
        model: The segmenter, as `build_segmenter` takes it.
        split: The split of `data`. By default it is train, if there are splits.
        images: The folder with the images, if they are not in a usual place.
        overwrite: Whether `out` may exist already. It may never be an input.
    """
    require_new(out, overwrite, files_of_data(data, images))
    source = identify(data)
    if source.kind == "coco":
        if split:
            raise UserError(f"{data} has no split named {split}.")
        content = read_json(source.path)
        labels = coco.parse(source.path, content, absolute(images) if images else None)
    else:
        content = _converted_to_coco(data, split, images)
        labels = coco.parse(source.path, content, None)

    dataset = with_images(labels, decode=True)
    log_problems(dataset)
    object_count = sum(len(sample.objects) for sample in dataset.samples)
    if not object_count:
        raise UserError(f"{data} has no box to make a mask for.")

    journal = out.with_name(f".{out.name}.journal")
    new_count = _add_masks(content, labels, without_placeholders(dataset), model, journal)

    old_info = content.get("info") or {}
    content["info"] = dict(old_info) if isinstance(old_info, dict) else {"description": old_info}
    content["info"][coco.IMAGE_FOLDERS] = _image_folders(labels, absolute(out).parent)
    if new_count:
        content["info"]["masks"] = describe_masks(model)
    write_json(out, content, indent=None)
    journal.unlink(missing_ok=True)
    logger.info(
        "%s new masks, and %s that were kept, are in %s.", f"{new_count:,}", f"{object_count - new_count:,}", out
    )


def make_masks(dataset: Dataset, model: str, journal: Path) -> Iterator[tuple[Sample, dict[int, Runs]]]:
    """Segments every object that has no mask, one image at a time.

    Args:
        dataset: The labelled images.
        model: The segmenter, as `build_segmenter` takes it. It is loaded only if there is work for it.
        journal: A file that gets a line for each finished image. The images in it are not segmented again.

    Yields:
        Each sample, and its new masks by their positions in its annotations.
    """
    finished = _read_journal(journal)
    if finished:
        logger.info("Going on after %d images.", len(finished))
    segmenter: Segmenter | None = None
    for sample in tracked(dataset.samples, "Making masks"):
        unmasked = {index: label for index, label in enumerate(sample.annotations) if not (label.mask or label.crowd)}
        masks = []
        if unmasked:
            boxes, _ = as_arrays(list(unmasked.values()))
            key = digest([model, file_digest(sample.file), boxes.tolist()])
            if key not in finished:
                segmenter = segmenter or build_segmenter(model)
                finished[key] = [mask.counts for mask in segmenter(read_image(sample.file), boxes)]
                with journal.open("a") as file:
                    file.write(json.dumps([key, finished[key]]) + "\n")
            masks = [Runs(sample.height, sample.width, counts) for counts in finished[key]]
        yield sample, dict(zip(unmasked, masks, strict=True))


def without_placeholders(dataset: Dataset) -> Dataset:
    """Removes a data set's masks if every one is just the rectangle of its box, as some labelling tools write them."""
    masked = [label for sample in dataset.samples for label in sample.objects if label.mask]
    if not masked or not all(map(_mask_is_its_box, masked)):
        return dataset
    logger.info("Every mask in %s is just the rectangle of its box, so none is kept.", dataset.name)
    return dataset.map_annotations(lambda label: label if label.crowd else replace(label, mask=None))


def describe_masks(model: str) -> str:
    """Returns the sentence by which a label file says that `model` made its masks."""
    return f"Masks that the input lacked are model-labelled: cst_d2 made them from the boxes, with {model}."


def _converted_to_coco(data: Path, split: str | None, images: Path | None) -> dict[str, Any]:
    """Reads labels of any format as the content of a COCO file, less unlabelled images, which would be background."""
    dataset = read_named_split(data, split, TRAINING, images)
    log_problems(dataset)
    labeled = [sample for sample in dataset.samples if sample.state is not LabelState.UNFINISHED]
    if len(labeled) < len(dataset.samples):
        message = "Left out: %d images that seem not to be labelled yet. Give them to `train` as --unlabeled."
        logger.warning(message, len(dataset.samples) - len(labeled))
    return as_coco(replace(dataset, samples=labeled))


def _add_masks(content: dict[str, Any], labels: Labels, dataset: Dataset, model: str, journal: Path) -> int:
    """Puts new masks into the `content` of the COCO file that `labels` and `dataset` are of. Returns their number."""
    record_of = {str(record.file): record for record in labels.records}
    count = 0
    for sample, masks in make_masks(dataset, model, journal):
        for index, mask in masks.items():
            segmentation = as_stated(mask, record_of[sample.file]).as_coco()
            entry = content["annotations"][sample.annotations[index].entry]
            entry["segmentation"] = segmentation
            entry["mask_model"] = model
            entry.setdefault("area", int(rle.area(segmentation)))
            entry.setdefault("iscrowd", 0)
        count += len(masks)
    return count


def _mask_is_its_box(label: Annotation) -> bool:
    """Says whether the mask is one polygon whose points are the corners of the box, within a pixel."""
    if not isinstance(label.mask, Polygons) or len(label.mask.parts) > 1:
        return False
    x1, y1, x2, y2 = label.box
    corners = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])
    points = np.reshape(label.mask.as_coco()[0], (-1, 1, 2))
    is_near = np.abs(points - corners).max(axis=2) <= 1  # (points, corners)
    return bool(is_near.any(axis=0).all() and is_near.any(axis=1).all())


def _read_journal(journal: Path) -> dict[str, list[str]]:
    """Returns the run-length codes of each finished image, and removes a last line that a stop left unfinished."""
    if not journal.exists():
        return {}
    whole_lines = journal.read_bytes().split(b"\n")[:-1]
    os.truncate(journal, sum(len(line) + 1 for line in whole_lines))
    try:
        return dict(map(json.loads, whole_lines))
    except (ValueError, TypeError) as error:
        raise UserError(f"{journal} is damaged ({error}). Delete it to start the masks anew.") from error


def _image_folders(labels: Labels, start: Path) -> list[str]:
    """Returns the folders from which the labels' file names lead to their images, relative to `start`."""
    folders = set()
    for record in labels.records:
        if not record.file or str(record.file) == record.name:
            continue
        folder = record.file.parent
        for step in reversed(parts(record.name)[:-1]):
            if step != folder.name:
                break
            folder = folder.parent
        folders.add(folder)
    return sorted(_path_from(start, absolute(folder)) for folder in folders)


def _path_from(start: Path, folder: Path) -> str:
    """Returns the way from `start` to `folder` in a form that every system reads. To another drive it is absolute."""
    path = folder.relative_to(start, walk_up=True) if folder.anchor == start.anchor else folder
    return path.as_posix()
