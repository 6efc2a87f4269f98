"""Detections as COCO JSON, YOLO text or CSV, written image by image."""

import csv
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from pycocotools import mask as rle

from cst_d2.structures.detections import Detections
from cst_d2.structures.mask_grids import encode
from cst_d2.utils.files import replacing, write_text


@dataclass(frozen=True)
class Prediction:
    name: PurePosixPath  # under the output's images/; unique even without its suffix
    width: int
    height: int
    found: Detections

    def rows(self) -> Iterator[tuple[list[float], float, int]]:
        return zip(self.found.boxes.tolist(), self.found.scores.tolist(), self.found.classes.tolist(), strict=True)


Write = Callable[[Prediction], None]


@contextmanager
def _coco(out: Path, classes: list[str]) -> Iterator[Write]:
    images: list[dict[str, Any]] = []
    numbers = count(1)
    with replacing(out / "predictions.json") as file:

        def write(image: Prediction) -> None:
            images.append(
                {"id": len(images) + 1, "file_name": str(image.name), "width": image.width, "height": image.height}
            )
            for index, ((x1, y1, x2, y2), score, category) in enumerate(image.rows()):
                box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
                record = {"id": next(numbers), "image_id": len(images), "category_id": category + 1, "bbox": box}
                record |= {
                    "area": round(box[2] * box[3], 2),
                    "iscrowd": 0,
                    "segmentation": [],
                    "score": round(score, 5),
                }
                if (masks := image.found.masks) is not None:
                    code = encode(masks[index], image.found.boxes[index], image.height, image.width).as_coco()
                    record |= {"segmentation": code, "area": int(rle.area(code))}
                file.write(f"{',' * (record['id'] != 1)}\n{json.dumps(record)}".encode())

        file.write(b'{"annotations": [')
        yield write
        categories = [{"id": number, "name": name, "supercategory": ""} for number, name in enumerate(classes, start=1)]
        rest = {
            "images": images,
            "categories": categories,
            "info": {"description": "Model-labelled by cst_d2"},
            "licenses": [],
        }
        file.write(f"\n],\n{json.dumps(rest)[1:]}\n".encode())


@contextmanager
def _yolo(out: Path, classes: list[str]) -> Iterator[Write]:
    """Without scores: labelling tools refuse a sixth column."""

    def write(image: Prediction) -> None:
        lines = []
        for (x1, y1, x2, y2), _, category in image.rows():
            across, down = ((x1 + x2) / 2, x2 - x1), ((y1 + y2) / 2, y2 - y1)
            values = (f"{x / image.width:.6f} {y / image.height:.6f}" for x, y in zip(across, down, strict=True))
            lines.append(f"{category} {' '.join(values)}\n")
        file = out / "labels" / image.name.with_suffix(".txt")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(lines))

    description = yaml.safe_dump({"train": "images", "names": dict(enumerate(classes))}, allow_unicode=True)
    write_text(out / "data.yaml", f"# Model-labelled by cst_d2\n{description}")
    (out / "labels").mkdir()
    for folder in (out, out / "labels"):  # where Label Studio has it, and where LabelImg looks
        write_text(folder / "classes.txt", "".join(f"{name}\n" for name in classes))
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
