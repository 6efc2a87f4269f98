"""What a data set holds and what is wrong with it."""

import logging
import math
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.cells import cell_len

from cst_d2.datasets.assemble import assemble
from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.leftovers import note_unused_labels
from cst_d2.datasets.paths import absolute
from cst_d2.datasets.recognize import NoLabels, identify, list_files, named_split
from cst_d2.datasets.split_names import SCORING
from cst_d2.datasets.unlabeled import bare_folder
from cst_d2.splitting.identity import shared_images, sibling_images
from cst_d2.structures.dataset import Dataset, Problem, Sample, as_arrays
from cst_d2.utils.errors import UserError

_SMALL, _LARGE = 32, 96  # COCO's ranges, as the side of a square of the same area
_TITLES = {
    "images_without_labels": "Images without labels",
    "crowd_regions": "Crowd regions among the boxes",
    "most_boxes_per_image": "Most objects in one image",
}


def check_data(path: str | Path, *, split: str | None = None, images: Path | None = None) -> dict[str, Any]:
    """The summary of `split`, or of everything."""
    whole, splits = read_everything(path, split=split, images=images)
    counts = {name: {"images": len(each.samples), "boxes": _boxes(each)} for name, each in splits.items()}
    return summarize(whole) | {"splits": counts}


def read_everything(
    path: str | Path, *, split: str | None = None, images: Path | None = None
) -> tuple[Dataset, dict[str, Dataset]]:
    """All the data with all its problems, and each split. Where no image is found at all, the labels alone."""
    labels = _labels(path, images)
    if not labels.records:
        raise UserError(" ".join([f"{labels.path} has no images.", *(f"({p.message})" for p in labels.problems[:1])]))
    names = [named_split(labels, split)] if split else labels.splits()
    groups: dict[tuple[str, ...], list[Record]] = defaultdict(list)  # so that each record is read once
    for record in labels.only(names[0]).records if split else labels.records:
        groups[record.splits].append(record)
    found = any(record.file for records in groups.values() for record in records)
    whole = Dataset(str(labels.path), labels.classes, [], problems=list(labels.problems))
    splits = {name: replace(whole, samples=[], problems=[]) for name in names}
    for own, records in groups.items():
        part = replace(labels, records=records, problems=[])
        dataset = assemble(part, decode=True) if found else _as_stated(part)
        earlier = {sample.file for sample in whole.samples}
        whole.samples += [sample for sample in dataset.samples if sample.file not in earlier]
        whole.problems += dataset.problems
        for name in splits.keys() & own:
            splits[name].samples += dataset.samples
    if found:
        whole.problems += _overlaps(splits)
    else:
        message = "the images were not found, so only the labels are counted. Name their folder with --images"
        whole.problems.append(Problem(str(labels.path), message))
    whole.problems = list(dict.fromkeys(whole.problems))
    return whole, splits


def _labels(path: str | Path, images: Path | None) -> Labels:
    files = list_files(root := absolute(path))
    try:
        return identify(path, files).read(images)
    except NoLabels:
        if not (labels := bare_folder(root, files)).records and not labels.problems:
            raise
    note_unused_labels(labels, files, "as they are empty, their format is not known or YOLO's classes.txt is missing")
    return labels


def _as_stated(labels: Labels) -> Dataset:
    """Good for counting only. YOLO's boxes have no size without the image, which the sample's width of 0 says."""
    samples = [
        Sample(
            str(record.source / record.name),
            0 if record.relative else max(1, int(record.size[0])),
            int(record.size[1]),
            tuple(annotation for _, annotation in record.annotations),
        )
        for record in labels.records
    ]
    return Dataset(str(labels.path), labels.classes, samples, problems=labels.all_problems())


def _overlaps(splits: dict[str, Dataset]) -> list[Problem]:
    problems = []
    first = "train" if "train" in splits else "trainval"
    for second in SCORING:
        if first in splits and second in splits:
            for file, twin in shared_images(splits[first], splits[second]).items():
                copy = "" if twin == file else f", as {twin}"
                problems.append(Problem(file, f"is in the {second} split and also in the {first} split{copy}"))
            if siblings := sibling_images(splits[first], splits[second]):
                file, twin = next(iter(siblings.items()))
                more = f", as do {len(siblings) - 1:,} more images" if len(siblings) > 1 else ""
                message = f"is in the {second} split, and has the same source as {twin} in the {first} split{more}"
                problems.append(Problem(file, message))
    return problems


def _boxes(dataset: Dataset) -> int:
    return sum(len(sample.annotations) for sample in dataset.samples)


def summarize(dataset: Dataset) -> dict[str, Any]:
    """Ready for JSON. Crowd regions count among the boxes, as in COCO's own figures, but not for sizes."""
    objects = [len(sample.objects) for sample in dataset.samples]
    counts = Counter(annotation.category for sample in dataset.samples for annotation in sample.annotations)
    crowds = counts.total() - sum(objects)
    problems = list(dataset.problems)
    if dataset.classes and not any(objects):
        cause = f"all {crowds:,} annotations are crowd regions" if crowds else "no image has a box"
        problems.append(Problem(dataset.name, f"there is nothing to train on: {cause}"))
    return {
        "images": len(dataset.samples),
        "boxes": counts.total(),
        "boxes_per_class": {name: counts[index] for index, name in enumerate(dataset.classes)},
        "images_without_labels": sum(not sample.annotations for sample in dataset.samples),
        "crowd_regions": crowds,
        "most_boxes_per_image": max(objects, default=0),
        "object_sizes": _object_sizes(dataset),
        "splits": {},
        "problems": [{"file": problem.file, "message": problem.message} for problem in problems],
    }


def _object_sizes(dataset: Dataset) -> dict[str, float] | None:
    boxes, _ = as_arrays([annotation for sample in dataset.samples if sample.width for annotation in sample.objects])
    areas = ((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in boxes.tolist())
    sides = np.sqrt([area for area in areas if 0 < area < math.inf])
    if not sides.size:
        return None
    small, large = int((sides < _SMALL).sum()), int((sides >= _LARGE).sum())
    least, median, most = np.percentile(sides, (0, 50, 100)).round(1).tolist()
    medium = sides.size - small - large
    return {"min": least, "median": median, "max": most, "small": small, "medium": medium, "large": large}


def log_problems(dataset: Dataset) -> None:
    for problem in dataset.problems:
        logging.getLogger(__name__).warning("%s", _harmless(f"{problem.file}: {problem.message}"))


def format_summary(summary: dict[str, Any]) -> str:
    lines = [_totals(summary), *_table({name: _totals(counts) for name, counts in summary["splits"].items()})]
    lines += [f"{title}: {summary[key]:,}" for key, title in _TITLES.items() if summary[key]]
    if sizes := summary["object_sizes"]:
        lines.append(
            "Object size: {min:.0f} to {max:.0f} px, median {median:.0f}; "
            "{small:,} small, {medium:,} medium, {large:,} large".format_map(sizes)
        )
    if classes := summary["boxes_per_class"]:
        width = len(f"{max(classes.values()):,}")
        lines += ["Boxes per class:", *_table({name: f"{count:>{width},}" for name, count in classes.items()})]
    problems = summary["problems"]
    lines.append(f"{_counted(len(problems), 'problem')}:" if problems else "No problems.")
    lines += [_harmless(f"  {problem['file']}: {problem['message']}") for problem in problems]
    return "\n".join(lines)


def _totals(counts: dict[str, Any]) -> str:
    return f"{_counted(counts['images'], 'image')}, {_counted(counts['boxes'], 'box', 'es')}"


def _counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{plural * (number != 1)}"


def _table(rows: dict[str, str]) -> list[str]:
    names = [_harmless(name) for name in rows]
    width = max(map(cell_len, names), default=0)
    return [
        f"  {name}{' ' * (width - cell_len(name))}  {text}" for name, text in zip(names, rows.values(), strict=True)
    ]


def _harmless(text: str) -> str:
    """Spells out what would steer a terminal, or could not be encoded for it."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text)
