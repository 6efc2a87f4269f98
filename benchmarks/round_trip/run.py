#!/usr/bin/env python
"""The round trip through a real Label Studio and through CVAT's formats: run.py RUN IMAGES WORK LABEL_STUDIO PYTHON.

RUN is a trained run, and IMAGES a folder of eight or more images that it finds objects in. LABEL_STUDIO is that
program, and PYTHON an interpreter that has datumaro; install both apart from this package. The server is started on
loopback and stopped again. What WORK already holds is used again. The status is 1 if an export reads back wrongly.
"""

import io
import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from label_studio_part import label, serving
from person import NAMES, NEW_BOX, NEW_CLASS, REVIEWED, action_on
from PIL import Image
from tabulate import tabulate

import cst_d2
from cst_d2.datasets.paths import find_images
from cst_d2.datasets.reading import read_labels
from cst_d2.outputs.labelling_tools import one_box_per_object
from cst_d2.planning.selection import select_images
from cst_d2.splitting.identity import shared_images
from cst_d2.structures.dataset import Dataset, Sample, as_arrays
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError


def prepare(run: Path, images: Path, work: Path) -> None:
    """Predict, and take the output to what stands for another computer."""
    for file, name in zip(find_images([images]), NAMES, strict=False):
        (work / "pool" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(file).save(work / "pool" / name)
    out = cst_d2.predict(run, work / "pool", out=work / "batch", formats=["coco", "label-studio", "cvat"])
    shutil.copytree(out, work / "elsewhere" / "batch", symlinks=True)
    shutil.rmtree(out)


def use_the_tools(batch: Path, exports: Path, program: Path, python: Path) -> None:
    """Work through `batch` in both tools, and put each of their exports into a folder of its own under `exports`."""
    with serving(program, exports.parent / "home", batch.parent) as server:
        for way in ("local", "uploaded"):
            for kind, content in label(server, batch, upload=way == "uploaded").items():
                folder = exports / f"{way}_{kind}"
                folder.mkdir(parents=True)
                if content.startswith(b"PK"):
                    ZipFile(io.BytesIO(content)).extractall(folder)
                else:
                    (folder / "export.json").write_bytes(content)
    unpacked = exports.parent / "cvat"
    ZipFile(batch / "cvat.zip").extractall(unpacked)
    subprocess.run([python, Path(__file__).with_name("cvat_part.py"), unpacked, exports], check=True)


def is_right(sample: Sample, classes: list[str], predicted: Sample, model_classes: list[str]) -> bool:
    """Whether the boxes are those that the person left, within what the format rounds away."""
    action = action_on(Path(predicted.file).name)
    boxes, categories = as_arrays(predicted.annotations)  # best first
    shown = one_box_per_object(Detections(boxes, -np.arange(len(boxes)), categories))
    expected = [(model_classes[category], box) for category, box in zip(shown.classes, shown.boxes, strict=True)]
    if action == "empty":
        expected = []
    elif action == "corrected":
        x, y, width, height = NEW_BOX
        expected[0] = NEW_CLASS, (x, y, x + width, y + height)
    boxes, categories = as_arrays(sample.annotations)
    return [classes[category] for category in categories] == [name for name, _ in expected] and np.allclose(
        boxes, np.reshape([box for _, box in expected], (-1, 4)), rtol=0, atol=2 if "VOC" in sample.file else 0.1
    )


def check(export: Path, old: Path, val: Path, batch: Path, predicted: Dataset) -> list[object]:
    """Of the images that training takes as labelled: how many are of each kind, unreviewed, and read wrongly."""
    has_images = any(export.rglob("*.png"))
    pool = export.parents[1] / "pool"
    chosen = select_images([old, export], pool, val, images=None if has_images else batch).labeled
    originals = {sample.file: sample for sample in predicted.samples}
    twins = shared_images(predicted, chosen)
    pairs = [(sample, originals[twins[sample.file]]) for sample in chosen.samples if sample.file in twins]
    actions = [action_on(Path(original.file).name) for _, original in pairs]
    wrong = sum(not is_right(sample, chosen.classes, original, predicted.classes) for sample, original in pairs)
    return [*map(actions.count, REVIEWED), sum(action not in REVIEWED for action in actions), wrong]


def main(run: Path, images: Path, work: Path, program: Path, python: Path) -> None:
    """Make the round trip, print how each export reads back, and train on two of them."""
    batch, exports = work / "elsewhere" / "batch", work / "exports"
    if not batch.exists():
        prepare(run, images, work)
    if not exports.exists():
        use_the_tools(batch, exports, program, python)
    old, val, predicted = run / "data/labeled.json", run / "data/val.json", read_labels(batch / "predictions.json")
    logging.disable(logging.WARNING)
    rows: list[list[object]] = []
    for export in sorted(exports.iterdir()):
        try:
            rows.append([export.name, *check(export, old, val, batch, predicted)])
        except UserError as error:
            rows.append([export.name, 0, 0, 0, 0, str(error)])
    logging.disable(logging.NOTSET)
    print(tabulate(rows, ["export", "corrected, of 3", "accepted", "confirmed empty", "unreviewed", "wrong"]))

    for name in ("local_JSON", "cvat_XML"):
        out = work / "runs" / name
        shutil.rmtree(out, ignore_errors=True)
        labeled, settings = [old, exports / name], {"SOLVER.MAX_ITER": 2, "DATALOADER.NUM_WORKERS": 0}
        cst_d2.train(labeled=labeled, images=batch, val=val, init=run, out=out, settings=settings)
    for folder in (run, *(work / "runs").iterdir()):
        print(folder.name, json.loads((folder / "results.json").read_text())["teacher1"]["AP_per_class"])
    sys.exit(any(row[1] != 3 or row[4] or row[5] for row in rows))


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
