"""What a data set holds and what is wrong with it."""

import logging
import math
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.cells import cell_len

from cst_d2.data.identity import shared_images
from cst_d2.data.readers.assemble import assemble
from cst_d2.data.readers.formats import identify
from cst_d2.data.readers.labels import Labels
from cst_d2.structures.dataset import Dataset, Problem, Sample, as_arrays
from cst_d2.utils.errors import UserError

_SMALL, _LARGE = 32, 96  # COCO's ranges, as the side of a square of the same area
_TITLES = {
    "images_without_labels": "Images without labels",
    "crowd_regions": "Crowd regions among the boxes",
    "most_boxes_per_image": "Most objects in one image",
}


def check_data(path: str | Path, *, split: str | None = None, images: Path | None = None) -> dict[str, Any]:
    """The summary of `split`, or of everything. Where no image is found at all, it counts the labels alone."""
    source = identify(path)
    names = source.splits() if split is None else []
    wanted: list[str | None] = [*names] if source.kind == "yolo" and names else [split]
    parts = [source.read(name, images) for name in wanted]
    found = any(record.file for labels in parts for record in labels.records)
    if not any(labels.records for labels in parts):
        raise UserError(" ".join([f"{source.path} has no images.", *(f"({p.message})" for p in parts[0].problems[:1])]))
    datasets = [assemble(labels, decode=True) if found else _as_stated(labels) for labels in parts]

    whole = replace(datasets[0], problems=[problem for dataset in datasets for problem in dataset.problems])
    splits = {name: dataset for name, dataset in zip(wanted, datasets, strict=True) if name}
    if source.kind == "yolo":
        whole.samples = list({sample.file: sample for dataset in datasets for sample in dataset.samples}.values())
    for name in names if source.kind == "voc" else ():
        labels = source.read(name, images)
        files = {str(record.file or record.source / record.name) for record in labels.records}
        splits[name] = replace(whole, samples=[sample for sample in whole.samples if sample.file in files])
        whole.problems += labels.problems
    if found:
        whole.problems += _overlaps(splits)
    else:
        message = "the images were not found, so only the labels are counted. Name their folder with --images"
        whole.problems.append(Problem(str(source.path), message))
    whole.problems = list(dict.fromkeys(whole.problems))
    counts = {name: {"images": len(each.samples), "boxes": _boxes(each)} for name, each in splits.items()}
    return summarize(whole) | {"splits": counts}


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
    return Dataset(str(labels.path), labels.classes, samples, problems=labels.problems)


def _overlaps(splits: dict[str, Dataset]) -> list[Problem]:
    problems = []
    for first, second in (("train", "val"), ("train", "valid"), ("train", "test"), ("trainval", "test")):
        if first in splits and second in splits:
            for twin, file in shared_images(splits[first], splits[second]):
                copy = "" if twin == file else f", as {twin}"
                problems.append(Problem(file, f"is in the {second} split and also in the {first} split{copy}"))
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
    lines = [f"{_counted(summary['images'], 'image')}, {_counted(summary['boxes'], 'box', 'es')}"]
    lines += _table(
        {
            name: f"{_counted(counts['images'], 'image')}, {_counted(counts['boxes'], 'box', 'es')}"
            for name, counts in summary["splits"].items()
        }
    )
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
