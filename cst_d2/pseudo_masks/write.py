"""`cst-d2 masks`: a mask for every box that lacks one."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from cst_d2.datasets.assemble import as_stated
from cst_d2.datasets.check import log_problems
from cst_d2.datasets.formats import coco
from cst_d2.datasets.labels import Labels, read_json
from cst_d2.datasets.paths import absolute, parts
from cst_d2.datasets.reading import read_named_split, with_images
from cst_d2.datasets.recognize import identify
from cst_d2.media.images import read_image
from cst_d2.pseudo_masks.segmenters import build_segmenter
from cst_d2.structures.coco import as_coco
from cst_d2.structures.dataset import Annotation, Dataset, Sample, as_arrays
from cst_d2.structures.masks import Polygons, Runs
from cst_d2.utils.console import progress_bar
from cst_d2.utils.digests import digest, file_digest
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import require_new, write_json

logger = logging.getLogger(__name__)


def _is_its_box(label: Annotation) -> bool:
    if not isinstance(label.mask, Polygons) or len(outlines := label.mask.as_coco()) > 1:
        return False
    points = np.reshape(outlines[0], (-1, 1, 2))
    near = np.abs(points - np.take(label.box, [[0, 1], [2, 1], [2, 3], [0, 3]])).max(axis=2) <= 1
    return bool(near.any(axis=0).all() and near.any(axis=1).all())


def without_placeholders(dataset: Dataset) -> Dataset:
    """Without its masks, if every one is just the rectangle of its box, as some labelling tools write them."""
    masked = [label for sample in dataset.samples for label in sample.objects if label.mask]
    if not masked or not all(map(_is_its_box, masked)):
        return dataset
    logger.info("Every mask in %s is just the rectangle of its box, so none is kept.", dataset.name)
    return dataset.map_annotations(lambda label: label if label.crowd else replace(label, mask=None))


def _read_journal(journal: Path) -> dict[str, list[str]]:
    """The run-length codes of each finished image, by key. Removes a line that an interruption left unfinished."""
    lines = journal.read_bytes().split(b"\n")[:-1] if journal.exists() else []
    if journal.exists():
        os.truncate(journal, sum(len(line) + 1 for line in lines))
    try:
        return dict(map(json.loads, lines))
    except (ValueError, TypeError) as error:
        raise UserError(f"{journal} is damaged ({error}). Delete it to start the masks anew.") from error


def make_masks(dataset: Dataset, model: str, journal: Path) -> Iterator[tuple[Sample, dict[int, Runs]]]:
    """Each sample, and new masks by position in its annotations. An image that is in `journal` is not done again."""
    done, segmenter = _read_journal(journal), cache(partial(build_segmenter, model))
    if done:
        logger.info("Going on after %d images.", len(done))
    with progress_bar() as bar:
        task = bar.add_task("masks", total=len(dataset.samples), status="")
        for sample in dataset.samples:
            wanted = [at for at, label in enumerate(sample.annotations) if not (label.mask or label.crowd)]
            boxes = as_arrays([sample.annotations[at] for at in wanted])[0]
            key = digest([model, file_digest(sample.file), boxes.tolist()]) if wanted else ""
            if wanted and key not in done:
                done[key] = [mask.counts for mask in segmenter()(read_image(sample.file), boxes)]
                with journal.open("a") as file:
                    file.write(json.dumps([key, done[key]]) + "\n")
            masks = (Runs(sample.height, sample.width, counts) for counts in done.get(key, ()))
            yield sample, dict(zip(wanted, masks, strict=True))
            bar.advance(task)


def describe_masks(model: str) -> str:
    return f"Masks that the input lacked are model-labelled: cst_d2 made them from the boxes, with {model}."


def write_masks(
    data: Path, out: Path, model: str, *, split: str | None = None, images: Path | None = None, overwrite: bool = False
) -> None:
    """Write `data` with masks to the COCO file `out`. A COCO input keeps all its fields; others are converted."""
    source = identify(data)
    require_new(out, overwrite, [source.path])
    content: Any
    if source.kind == "coco":
        if split:
            raise UserError(f"{data} has no split named {split}.")
        content = read_json(source.path)
    else:
        log_problems(converted := read_named_split(data, split, ("train", "trainval"), images))
        labeled = [sample for sample in converted.samples if sample.has_label_file]
        if others := len(converted.samples) - len(labeled):  # COCO would make them background
            logger.warning("Left out: %d images without a label file. Give them to `train` as --unlabeled.", others)
        content, images = as_coco(replace(converted, samples=labeled)), None
    labels = coco.parse(source.path, content, images and absolute(images))
    log_problems(dataset := with_images(labels, decode=True))
    if not any(sample.objects for sample in dataset.samples):
        raise UserError(f"{data} has no box to make a mask for.")

    records = {str(record.file): record for record in labels.records}
    journal, made = out.with_name(f".{out.name}.journal"), 0
    for sample, masks in make_masks(without_placeholders(dataset), model, journal):
        for at, mask in masks.items():
            entry, code = content["annotations"][sample.annotations[at].entry], as_stated(mask, records[sample.file])
            entry |= {"segmentation": code.as_coco(), "mask_model": model}
            entry.setdefault("area", int(rle.area(code.as_coco())))
            entry.setdefault("iscrowd", 0)
        made += len(masks)
    info = content.get("info") or {}
    info = dict(info) if isinstance(info, dict) else {"description": info}
    info[coco.IMAGE_FOLDERS] = _image_folders(labels, absolute(out).parent)
    content["info"] = info | ({"masks": describe_masks(model)} if made else {})
    write_json(out, content, indent=None)
    journal.unlink(missing_ok=True)
    kept = sum(len(sample.objects) for sample in dataset.samples) - made
    logger.info(f"{made:,} new masks, and {kept:,} that were kept, are in %s.", out)


def _image_folders(labels: Labels, start: Path) -> list[str]:
    """The folders from which the file names lead to the images, as seen from `start`."""
    folders = set()
    for record in labels.records:
        if record.file and str(record.file) != record.name:
            alike = takewhile(bool, map(eq, record.file.parts[:0:-1], parts(record.name)[::-1], strict=False))
            folders.add(record.file.parents[max(0, sum(alike) - 1)])
    return sorted(os.path.relpath(folder, start) for folder in folders)
