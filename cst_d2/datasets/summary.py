"""The counts and problems of a data set, as JSON and as text for a terminal."""

import logging
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
from rich.cells import cell_len

from cst_d2.structures.boxes import areas
from cst_d2.structures.dataset import Dataset, Problem, as_arrays

logger = logging.getLogger(__name__)

Summary = dict[str, Any]
"""What `check --json` prints. docs/data.md lists the keys."""

_SMALL_SIDE, _LARGE_SIDE = 32, 96  # COCO's size ranges, as the side of a square of the same area
_TITLES = {
    "images_without_labels": "Images without labels",
    "model_labelled_images": "Images that are model-labelled and unchanged",
    "crowd_regions": "Crowd regions among the boxes",
    "most_boxes_per_image": "Most objects in one image",
    "other_files": "Other files, which hold no labels",
}


def summarize(dataset: Dataset, splits: dict[str, Dataset] | None = None, other_files: int = 0) -> Summary:
    """Counts what a data set holds. Crowd regions count among the boxes, as in COCO's own figures, but not for sizes.

    Args:
        dataset: All the images.
        splits: The images of each split, by its name.
        other_files: How many notes, scripts and the like lie beside the data.
    """
    objects_per_image = [len(sample.objects) for sample in dataset.samples]
    boxes_per_class = Counter(annotation.category for sample in dataset.samples for annotation in sample.annotations)
    crowd_regions = boxes_per_class.total() - sum(objects_per_image)
    problems = list(dataset.problems)
    if dataset.classes and not any(objects_per_image):
        cause = f"all {crowd_regions:,} annotations are crowd regions" if crowd_regions else "no image has a box"
        problems.append(Problem(dataset.name, f"there is nothing to train on: {cause}"))
    return _totals(dataset) | {
        "boxes_per_class": {name: boxes_per_class[index] for index, name in enumerate(dataset.classes)},
        "images_without_labels": sum(not sample.annotations for sample in dataset.samples),
        "model_labelled_images": sum(sample.is_model_labelled for sample in dataset.samples),
        "crowd_regions": crowd_regions,
        "most_boxes_per_image": max(objects_per_image, default=0),
        "object_sizes": _object_sizes(dataset),
        "splits": {name: _totals(split) for name, split in (splits or {}).items()},
        "other_files": other_files,
        "problems": [{"file": problem.file, "message": problem.message} for problem in problems],
    }


def _totals(dataset: Dataset) -> Summary:
    return {"images": len(dataset.samples), "boxes": sum(len(sample.annotations) for sample in dataset.samples)}


def _object_sizes(dataset: Dataset) -> dict[str, float] | None:
    """Summarises the sizes of the objects, less those of samples of width 0, whose boxes are only fractions."""
    boxes, _ = as_arrays([annotation for sample in dataset.samples if sample.width for annotation in sample.objects])
    with np.errstate(all="ignore"):  # without their images, boxes are counted unchecked
        box_areas = areas(boxes)
    sides = np.sqrt(box_areas[np.isfinite(box_areas) & (box_areas > 0)])
    if not sides.size:
        return None
    smallest, median, largest = np.percentile(sides, (0, 50, 100)).round(1).tolist()
    small = int((sides < _SMALL_SIDE).sum())
    large = int((sides >= _LARGE_SIDE).sum())
    medium = sides.size - small - large
    return {"min": smallest, "median": median, "max": largest, "small": small, "medium": medium, "large": large}


def log_problems(dataset: Dataset) -> None:
    """Logs each problem of `dataset` as a warning."""
    for problem in dataset.problems:
        logger.warning("%s", _printable(f"{problem.file}: {problem.message}"))


def format_summary(summary: Summary) -> str:
    """Returns what `summarize` gave as lines for a terminal."""
    lines = [_format_totals(summary)]
    lines += _table({name: _format_totals(totals) for name, totals in summary["splits"].items()})
    lines += [f"{title}: {summary[key]:,}" for key, title in _TITLES.items() if summary[key]]
    if summary["object_sizes"]:
        lines.append(
            "Object size: {min:.0f} to {max:.0f} px, median {median:.0f}; "
            "{small:,} small, {medium:,} medium, {large:,} large".format_map(summary["object_sizes"])
        )
    boxes_per_class = summary["boxes_per_class"]
    if boxes_per_class:
        width = len(f"{max(boxes_per_class.values()):,}")
        lines.append("Boxes per class:")
        lines += _table({name: f"{count:>{width},}" for name, count in boxes_per_class.items()})
    problems = summary["problems"]
    lines.append(f"{_counted(len(problems), 'problem', 'problems')}:" if problems else "No problems.")
    lines += [_printable(f"  {problem['file']}: {problem['message']}") for problem in problems]
    return "\n".join(lines)


def _format_totals(totals: Summary) -> str:
    return f"{_counted(totals['images'], 'image', 'images')}, {_counted(totals['boxes'], 'box', 'boxes')}"


def _counted(number: int, singular: str, plural: str) -> str:
    return f"{number:,} {singular if number == 1 else plural}"


def _table(rows: dict[str, str]) -> list[str]:
    """Formats two indented columns, aligned even where a name has wide letters."""
    names = [_printable(name) for name in rows]
    width = max(map(cell_len, names), default=0)
    padded = [name + " " * (width - cell_len(name)) for name in names]
    return [f"  {name}  {text}" for name, text in zip(padded, rows.values(), strict=True)]


def _printable(text: str) -> str:
    """Spells out the characters that would steer a terminal, or could not be encoded for it."""
    return "".join(
        letter if letter.isprintable() or unicodedata.category(letter) == "Zs" else ascii(letter)[1:-1]
        for letter in text
    )
