#!/usr/bin/env python
"""Mutates a valid file of each format, seeded. Every outcome must be a sound result, or an error that names a file."""

import argparse
import json
import logging
import math
import random
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from cst_d2.datasets.check import check_data
from cst_d2.datasets.listing import read_listing
from cst_d2.datasets.reading import read_labels
from cst_d2.datasets.summary import format_summary
from cst_d2.ensemble.ensemble import Ensemble
from cst_d2.ensemble.joining import place
from cst_d2.ensemble.prediction_files import read_predictions
from cst_d2.utils.errors import UserError

_BOX = {"image_id": 1, "category_id": 1, "bbox": [2, 3, 10, 8.5]}
_COCO = {
    "info": {"cst_d2_image_folders": ["images"]},
    "categories": [{"id": 1, "name": "egg", "supercategory": "none"}, {"id": 2, "name": "cyst"}],
    "images": [{"id": 1, "file_name": "a.png", "width": 24, "height": 16}, {"id": 2, "file_name": "images/b.png"}],
    "annotations": [
        _BOX | {"id": 1, "area": 85, "iscrowd": 0, "segmentation": [[2, 3, 12, 3, 12, 11]], "score": 0.5},
        _BOX | {"id": 2, "segmentation": {"size": [16, 24], "counts": [35, 8, 100, 4, 237]}, "score": 0.9},
        _BOX | {"id": 3, "image_id": 2, "attributes": {"rotation": 20}, "corners": [2, 3, 12, 11.5], "score": 1},
    ],
}
_SHAPES = [("rectangle", [[2, 3], [12, 11]]), ("polygon", [[2, 3], [12, 3], [9, 11]]), ("circle", [[8, 8], [11, 8]])]
_LABELME = {
    "imagePath": "a.png",
    "imageWidth": 24,
    "imageHeight": 16,
    "shapes": [{"label": "egg", "shape_type": kind, "points": points, "group_id": 1} for kind, points in _SHAPES],
}
_VOC = (
    '<?xml version="1.0" encoding="utf-8"?><annotation><filename>a.png</filename><size><width>24</width>'
    "<height>16</height></size><object><name>egg</name><difficult>0</difficult><bndbox><xmin>2</xmin><ymin>3</ymin>"
    "<xmax>12</xmax><ymax>11.5</ymax></bndbox></object></annotation>"
)
_YOLO = {
    "data.yaml": "path: .\ntrain: images\nval: [images]\nnc: 2\nnames:\n  0: egg\n  1: cyst\n",
    "labels/a.txt": "0 0.5 0.5 0.25 0.25\n1 0.1 0.1 0.6 0.1 0.4 0.7\n0 0.3 0.3 0.2 0.2 0.9\n",
}
_CVAT = (
    '<annotations><meta><task><labels><label><name>egg</name></label></labels></task></meta><image name="a.png" '
    'width="24" height="16" subset="Train"><box label="egg" xtl="2" ytl="3" xbr="12" ybr="11.5" rotation="20"/>'
    '<polygon label="egg" points="2,3;12,3;9,11" group_id="1"/><ellipse label="egg" cx="8" cy="8" rx="3" ry="2"/>'
    "</image></annotations>"
)
_REGIONS = [
    {"x": 30, "y": 20, "width": 40, "height": 50, "rotation": 20, "rectanglelabels": ["egg"]},
    {"points": [[10, 20], [50, 20], [40, 70]], "polygonlabels": ["cyst"]},
]
_RESULTS = [{"original_width": 24, "original_height": 16, "value": value} for value in _REGIONS]
_TASKS = [{"annotations": [{"was_cancelled": False, "result": _RESULTS}], "data": {"image": "/data/upload/1/a.png"}}]
_DARKNET = {
    "obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\n",
    "obj.names": "egg\ncyst\n",
    "train.txt": "data/images/a.png\n",
    "valid.txt": "data/images/b.png\n",
    "labels/a.txt": _YOLO["labels/a.txt"],
}
_TABLES = {
    "boxes.csv": 'image,width,height,class,bbox\na.png,24,16,egg,"[2, 3, 10, 12.5]"\nb,24,16,cyst,"[14, 1, 8, 3]"\n',
    "metadata.csv": "file_name;split\na.png;train\nb.png;valid\n",
}
_SPREADSHEET = "Counts\nImage;Label;X min;Y min;X max;Y max;Split\na.png;egg;2;3;12;11,5;train\n"

# For each format, what is given as DATA, and the files, of which one is mutated.
FORMATS: dict[str, tuple[str, dict[str, str]]] = {
    "coco": ("labels.json", {"labels.json": json.dumps(_COCO)}),
    "yolo": ("data.yaml", _YOLO),
    "darknet": ("", _DARKNET),
    "cvat": ("annotations.xml", {"annotations.xml": _CVAT}),
    "label-studio": ("tasks.json", {"tasks.json": json.dumps(_TASKS)}),
    "voc": ("", {"Annotations/a.xml": _VOC, "ImageSets/Main/train.txt": "a\n"}),
    "labelme": ("images", {"images/a.json": json.dumps(_LABELME)}),
    "tables": ("boxes.csv", _TABLES),
    "spreadsheet": ("boxes.csv", {"boxes.csv": _SPREADSHEET}),
    "predictions": ("found.json", {"found.json": json.dumps(_COCO), "labels.json": json.dumps(_COCO)}),
}
_VALUES = [
    *("null", "true", "[]", "{}", '""', '"x"', "[[]]", "[null]", '{"a": 1}', "0", "-1", "0.5", "1e308", "-1e308"),
    *("1e999", "NaN", "1e-320", "4294967296", "9" * 400, '"\\ud800"', '"\\u0000"', '"../.."', '"~x"', "é", "&a", "*a"),
    f'"{"x" * 300}"',
]
_TOKEN = re.compile(rb'"[^"]*"|\[[^\[\]]*\]|\{[^{}]*\}|-?[\d.]+|\w+')
_INNER = re.compile(rb'"[^"]*"|-?[\d.]+|\w+')


def mutate(content: bytes, rng: random.Random) -> bytes:
    """Damage a file: mostly by replacing a value, which keeps the syntax, and else by changing or dropping bytes."""
    for _ in range(rng.choice([1, 1, 2, 3])):
        tokens = list(rng.choice([_TOKEN, _INNER]).finditer(content))
        if tokens and rng.random() < 0.75:
            start, end = rng.choice(tokens).span()
            new = rng.choice(_VALUES).encode() if rng.random() < 0.8 else rng.choice(tokens)[0]
        else:
            start = rng.randrange(len(content) + 1)
            end = rng.choice([start, start + 1, start + rng.randrange(30), len(content)])
            new = rng.choice([b"", rng.randbytes(1), content[start:end] * 2])
        content = content[:start] + new + content[end:]
    return content


def _read_labels(path: Path) -> None:
    summary = check_data(path)
    format_summary(summary)
    json.dumps(summary, allow_nan=False)
    dataset = read_labels(path)
    for sample in dataset.samples:
        for label in sample.annotations:
            x1, y1, x2, y2 = label.box
            assert 0 <= x1 < x2 <= sample.width and 0 <= y1 < y2 <= sample.height, label
            assert 0 <= label.category < len(dataset.classes) and math.isfinite(label.area or 0), label
            if label.mask:
                assert label.mask.crop(label.box, (sample.height, sample.width), 4).shape == (4, 4)


def _read_predictions(path: Path) -> None:
    listing = read_listing(path.with_name("labels.json"))
    for detections in place(read_predictions(path), listing):
        fused = Ensemble()([detections])
        assert all(map(math.isfinite, fused.boxes.ravel())) and (fused.classes < len(listing.dataset.classes)).all()


def _leaves_folder(file: str, content: bytes) -> bool:
    """Whether a data.yaml has a path from the top of the disk, all of which would then be searched."""
    return file == "data.yaml" and bool(re.search(rb"""[\s\[,"'](/|~/|\\(?!u))""", content))


def fuzz(name: str, root: Path, count: int, seed: int = 0) -> Counter[str]:
    """Read `count` mutations of one format's files, and raise AssertionError on any other outcome than these two.

    Args:
        name: A key of `FORMATS`.
        root: An empty folder for the files.
        count: The number of mutations.
        seed: Of the mutations.

    Returns:
        The number of sound "results", and of "errors" that name a file.
    """
    data, files = FORMATS[name]
    root = root.joinpath(*"deepdown")  # so that a path that climbs stays among these files
    read: Callable[[Path], None] = _read_predictions if name == "predictions" else _read_labels
    for file in [*files, "images/a.png"]:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
    for image in "ab":
        Image.new("RGB", (24, 16)).save(root / "images" / f"{image}.png")
    rng, outcomes = random.Random(seed), Counter[str]()
    for number in range(count + 1):
        contents = {file: text.encode() for file, text in files.items()}
        chosen = rng.choice(list(files))
        # Number 0 is the valid file.
        while number and (contents[chosen] == files[chosen].encode() or _leaves_folder(chosen, contents[chosen])):
            contents[chosen] = mutate(files[chosen].encode(), rng)
        for file, content in contents.items():
            (root / file).write_bytes(content)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                warnings.simplefilter("error", RuntimeWarning)
                read(root / data)
            outcomes["results"] += bool(number)
        except Exception as error:
            if not (number and isinstance(error, UserError) and str(root) in str(error)):
                raise AssertionError(f"{name}, mutation {number} of {chosen}: {contents[chosen]!r}") from error
            outcomes["errors"] += 1
    return outcomes


def main() -> None:
    """Print the outcomes for each format."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    args = parser.parse_args()
    logging.getLogger("cst_d2").addHandler(logging.NullHandler())
    for name in args.formats:
        with tempfile.TemporaryDirectory() as scratch:
            outcomes = fuzz(name, Path(scratch), args.count, args.seed)
        print(f"{name}: {outcomes['results']:,} results, {outcomes['errors']:,} clear errors", flush=True)


if __name__ == "__main__":
    main()
