"""Distinct pictures, altered copies of them, and small labelled sets, for the tests of leaks."""

from functools import cache
from pathlib import Path

import numpy as np
from label_files import coco
from PIL import Image

from cst_d2.planning.options import TrainOptions
from cst_d2.planning.recording import record_start
from cst_d2.runs.folder import RunFolder

SIZE = (100, 50)
CHANGES = {
    "same": lambda image: image,
    "larger": lambda image: image.resize((160, 80)),
    "smaller": lambda image: image.resize((70, 35)),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_90),
}


@cache
def scene(number):
    colours = np.random.default_rng(number).integers(0, 256, (5, 8, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(SIZE, Image.Resampling.BICUBIC)


def save(file, number, change="same"):
    file.parent.mkdir(parents=True, exist_ok=True)
    CHANGES[change](scene(number)).save(file)
    return file


def labeled(folder, pictures, classes=lambda name: ["cat"]):
    """A COCO file beside `folder`. `pictures` maps a file name to the number of its scene."""
    for name, number in pictures.items():
        save(folder / name, number)
    known = list(dict.fromkeys(each for name in pictures for each in classes(name)))
    boxes = [
        {"image_id": at, "category_id": known.index(each)} for at, name in enumerate(pictures) for each in classes(name)
    ]
    categories = [{"id": at, "name": name} for at, name in enumerate(known)]
    return coco(folder.with_suffix(".json"), [f"{folder.name}/{name}" for name in pictures], boxes, categories)


def photos(numbers):
    return {f"IMG_{number:04d}.png": number for number in numbers}


def names(dataset):
    return {Path(sample.file).name for sample in dataset.samples}


def start(out, init=None, **options):
    """What `cst-d2 train` does before its first step, and an empty checkpoint. Gives the selection."""
    weights = str(init / "model_best.pth") if init else ""
    request, folder = TrainOptions(init=init, **options), RunFolder(out)
    selection = request.select([weights])
    record_start(folder, request, [], selection, masks=False, weights=weights)
    folder.best.touch()
    return selection
