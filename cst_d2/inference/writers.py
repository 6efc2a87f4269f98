"""The output formats of `predict`. To add one, write a function like these and list it in WRITERS.

A writer is a context manager. It gets the output folder and the class names, and yields a function that is called
with the `Prediction` of each image.
"""

import csv
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import yaml

from cst_d2.structures.coco import MODEL_LABELLED, detection_entries, writing_coco
from cst_d2.structures.detections import Detections
from cst_d2.utils.files import write_text


@dataclass(frozen=True)
class Prediction:
    file: Path
    name: PurePosixPath  # relative, and unique even without its suffix
    pixels: np.ndarray  # (H, W, 3) RGB
    found: Detections

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.pixels.shape[1], self.pixels.shape[0]

    def rows(self) -> Iterator[tuple[list[float], float, int]]:
        """The corners, score and class of each detection."""
        return zip(self.found.boxes.tolist(), self.found.scores.tolist(), self.found.classes.tolist(), strict=True)


Write = Callable[[Prediction], None]


def with_folder(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _link_image(out: Path, image: Prediction) -> None:
    """Makes the output a whole data set, without a second copy of the images."""
    if not (link := out / "images" / image.name).is_symlink():
        with_folder(link).symlink_to(image.file.resolve())


@contextmanager
def _coco(out: Path, classes: list[str]) -> Iterator[Write]:
    def write(image: Prediction) -> None:
        add(str(image.name), *image.size, detection_entries(image.found, range(1, len(classes) + 1), *image.size))
        _link_image(out, image)

    with writing_coco(out / "predictions.json", classes, MODEL_LABELLED) as add:
        yield write


@contextmanager
def _yolo(out: Path, classes: list[str]) -> Iterator[Write]:
    """Without scores: labelling tools refuse a sixth column."""

    def write(image: Prediction) -> None:
        lines = []
        for (x1, y1, x2, y2), _, category in image.rows():
            values = np.divide(((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1), 2 * image.size)
            lines.append(f"{category} {' '.join(f'{value:.6f}' for value in values)}\n")
        with_folder(out / "labels" / image.name.with_suffix(".txt")).write_text("".join(lines))
        _link_image(out, image)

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
def _csv(out: Path, classes: list[str]) -> Iterator[Write]:
    """With a byte order mark, without which Excel misreads names that are not Latin."""
    with (out / "predictions.csv").open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "class", "score", "x1", "y1", "x2", "y2"])
        yield lambda image: table.writerows(
            [as_text(str(image.name)), as_text(classes[category]), f"{score:.5f}", *(f"{value:.2f}" for value in box)]
            for box, score, category in image.rows()
        )


WRITERS: dict[str, Callable[[Path, list[str]], AbstractContextManager[Write]]] = {
    "coco": _coco,
    "yolo": _yolo,
    "csv": _csv,
}
