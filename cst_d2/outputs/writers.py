"""The output formats of `predict`. To add one, write a function like these and list it in `WRITERS`.

A writer is a context manager. It gets the output folder and the class names, and yields a function that is called
with the `Prediction` of each image. Boxes that could be taken for labels are sealed, so that later commands know them
for a model's wherever they are copied to.
"""

import csv
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from cst_d2.datasets.seal import seal
from cst_d2.ensemble.image_matching import common_split
from cst_d2.ensemble.prediction_files import SPLIT_KEY, THRESHOLD_KEY
from cst_d2.outputs.labelling_tools import cvat, label_studio
from cst_d2.outputs.prediction import Prediction, Write, with_folder
from cst_d2.structures.coco import MODEL_LABELLED, detection_entries, writing_coco
from cst_d2.utils.files import write_text
from cst_d2.utils.output_folders import IMAGES


@contextmanager
def _coco(out: Path, classes: list[str]) -> Iterator[Write]:
    """Writes `predictions.json`, a COCO data set with scores. Its `info` has what `cst-d2 score` needs to know."""
    category_ids = range(1, len(classes) + 1)
    info: dict[str, Any] = dict(MODEL_LABELLED)  # it is written last
    files: set[Path] = set()

    def write(image: Prediction) -> None:
        entries = detection_entries(seal(image.detections, classes, image.size), category_ids, *image.size)
        add_image(str(image.name), *image.size, entries)
        image.copy_into(out)
        info[THRESHOLD_KEY] = float(image.threshold)
        files.add(image.file)

    with writing_coco(out / "predictions.json", classes, info) as add_image:
        yield write
        split = common_split(files)
        if split:
            info[SPLIT_KEY] = split


@contextmanager
def _yolo(out: Path, classes: list[str]) -> Iterator[Write]:
    """Writes a YOLO data set. It has no scores, because labelling tools refuse a sixth column."""

    def write(image: Prediction) -> None:
        detections = seal(image.detections, classes, image.size)
        top_left, bottom_right = detections.boxes[:, :2], detections.boxes[:, 2:]
        centres = (top_left + bottom_right) / 2 / image.size
        sides = (bottom_right - top_left) / image.size
        lines = [
            f"{category} {x:.10f} {y:.10f} {width:.10f} {height:.10f}\n"
            for category, (x, y), (width, height) in zip(detections.classes, centres, sides, strict=True)
        ]
        with_folder(out / "labels" / image.name.with_suffix(".txt")).write_text("".join(lines))
        image.copy_into(out)

    # ultralytics refuses a file without `val`. Our own reader takes one that repeats `train` for none.
    description = {"train": IMAGES, "val": IMAGES, "names": dict(enumerate(classes))}
    write_text(out / "data.yaml", f"# Model-labelled by cst_d2\n{yaml.safe_dump(description, allow_unicode=True)}")
    for folder in (out, out / "labels"):  # where Label Studio has it, and where LabelImg looks
        write_text(with_folder(folder / "classes.txt"), "".join(f"{name}\n" for name in classes))
    yield write


@contextmanager
def _csv(out: Path, classes: list[str]) -> Iterator[Write]:
    """Writes `predictions.csv`, with a row for each box."""

    def write(image: Prediction) -> None:
        name = as_text(str(image.name))
        detections = seal(image.detections, classes, image.size)
        for box, score, category in zip(detections.boxes, detections.scores, detections.classes, strict=True):
            corners = [f"{value:.4f}" for value in box]
            table.writerow([name, as_text(classes[category]), f"{score:.5f}", *corners])

    with writing_table(out / "predictions.csv", ["image", "class", "score", "x1", "y1", "x2", "y2"]) as table:
        yield write


@contextmanager
def _counts(out: Path, classes: list[str]) -> Iterator[Write]:
    """Writes `counts.csv`, with a row for each image and a column for each class."""

    def write(image: Prediction) -> None:
        counts = np.bincount(image.detections.classes, minlength=len(classes))
        table.writerow([as_text(str(image.name)), *counts.tolist(), len(image.detections)])

    with writing_table(out / "counts.csv", ["image", *_class_columns(classes), "total"]) as table:
        yield write


def _class_columns(classes: list[str]) -> list[str]:
    """Gives each class a heading that no other column has, since programs look columns up by name."""
    columns: list[str] = []
    for name in classes:
        heading = as_text(name)
        taken = {"image", "total", *columns}
        if heading in taken:
            while heading in taken or heading in classes:
                heading += " (class)"
        columns.append(heading)
    return columns


def as_text(cell: str) -> str:
    """Puts a `'` before a table's cell that a spreadsheet would otherwise run as a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell


@contextmanager
def writing_table(path: Path, header: list[str]) -> Iterator[Any]:
    """Yields a `csv.writer` for a new file that starts with `header`.

    The file has a byte order mark, without which Excel misreads names that are not Latin.
    """
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        table = csv.writer(file)
        table.writerow(header)
        yield table


WRITERS: dict[str, Callable[[Path, list[str]], AbstractContextManager[Write]]] = {
    "coco": _coco,
    "yolo": _yolo,
    "csv": _csv,
    "counts": _counts,
    "label-studio": label_studio,
    "cvat": cvat,
}
