"""The output formats of `predict`. To add one, write a function like these and list it in WRITERS.

A writer is a context manager. It gets the output folder and the class names, and yields a function that is called
with the `Prediction` of each image.
"""

import csv
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from cst_d2.datasets.review import mark_model_labelled
from cst_d2.outputs.labelling_tools import cvat, label_studio
from cst_d2.outputs.prediction import Prediction, Write, with_folder
from cst_d2.structures.coco import MODEL_LABELLED, detection_entries, writing_coco
from cst_d2.utils.files import write_text


@contextmanager
def _coco(out: Path, classes: list[str]) -> Iterator[Write]:
    def write(image: Prediction) -> None:
        add(str(image.name), *image.size, detection_entries(image.found, range(1, len(classes) + 1), *image.size))
        image.place(out)

    with writing_coco(out / "predictions.json", classes, MODEL_LABELLED) as add:
        yield write
    mark_model_labelled(out, out / "predictions.json")


@contextmanager
def _yolo(out: Path, classes: list[str]) -> Iterator[Write]:
    """Without scores: labelling tools refuse a sixth column."""

    def write(image: Prediction) -> None:
        lines = []
        for (x1, y1, x2, y2), _, category in image.rows():
            values = np.divide(((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1), 2 * image.size)
            lines.append(f"{category} {' '.join(f'{value:.6f}' for value in values)}\n")
        (file := with_folder(out / "labels" / image.name.with_suffix(".txt"))).write_text("".join(lines))
        mark_model_labelled(out, file)
        image.place(out)

    # ultralytics refuses a file without `val`. Our own reader takes one that repeats `train` for none.
    description = {"train": "images", "val": "images", "names": dict(enumerate(classes))}
    write_text(out / "data.yaml", f"# Model-labelled by cst_d2\n{yaml.safe_dump(description, allow_unicode=True)}")
    for folder in (out, out / "labels"):  # where Label Studio has it, and where LabelImg looks
        write_text(with_folder(folder / "classes.txt"), "".join(f"{name}\n" for name in classes))
    yield write


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell


@contextmanager
def writing_table(path: Path, header: list[str]) -> Iterator[Any]:
    """A `csv.writer`. The file has a byte order mark, without which Excel misreads names that are not Latin."""
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        table = csv.writer(file)
        table.writerow(header)
        yield table


@contextmanager
def _csv(out: Path, classes: list[str]) -> Iterator[Write]:
    with writing_table(out / "predictions.csv", ["image", "class", "score", "x1", "y1", "x2", "y2"]) as table:
        yield lambda image: table.writerows(
            [as_text(str(image.name)), as_text(classes[category]), f"{score:.5f}", *(f"{value:.2f}" for value in box)]
            for box, score, category in image.rows()
        )


@contextmanager
def _counts(out: Path, classes: list[str]) -> Iterator[Write]:
    def write(image: Prediction) -> None:
        counts = np.bincount(image.found.classes, minlength=len(classes))
        table.writerow([as_text(str(image.name)), *counts.tolist(), len(image.found)])

    columns: list[str] = []
    for name in map(as_text, classes):
        taken = {"image", "total", *columns}
        while name in taken:  # programs look columns up by their names
            name, taken = f"{name} (class)", taken | {*classes}
        columns.append(name)
    with writing_table(out / "counts.csv", ["image", *columns, "total"]) as table:
        yield write


WRITERS: dict[str, Callable[[Path, list[str]], AbstractContextManager[Write]]] = {
    "coco": _coco,
    "yolo": _yolo,
    "csv": _csv,
    "counts": _counts,
    "label-studio": label_studio,
    "cvat": cvat,
}
