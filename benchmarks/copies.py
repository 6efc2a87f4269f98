#!/usr/bin/env python
"""Measures the search for leaks on the real data sets in a folder such as ../shared/data.

copies.py left-out FOLDER   how many images of each set a run leaves out, and the CPU time that this takes
copies.py found FOLDER      how many altered copies and overlapping tiles are found among other images
copies.py growth COUNT...   the CPU time of a hold-out among so many generated images
"""

import json
import logging
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from cst_d2.datasets.paths import find_images
from cst_d2.planning.selection import select_images
from cst_d2.splitting.holdout import choose_validation
from cst_d2.splitting.identity import identify_images
from cst_d2.splitting.leaks import find_leaks

SETS = "aquarium", "blood_cells", "fruits", "pcb_defects"
_OF_EACH_SET = 20  # images that are altered

Change = Callable[[Image.Image], Image.Image]


def _unchanged(image: Image.Image) -> Image.Image:
    return image


def _tinted(image: Image.Image) -> Image.Image:
    return Image.fromarray((np.asarray(image) * (1, 0.8, 0.6)).astype(np.uint8))


def _tile(overlap: float, column: int, image: Image.Image) -> Image.Image:
    """Returns the left or right one of two square tiles that share this part of their width."""
    side = min(round(image.width / (2 - overlap)), image.height)
    left = column * round(side * (1 - overlap))
    top = (image.height - side) // 2
    return image.crop((left, top, left + side, top + side))


# From a name to the changes that make a validation image and a training image of one picture.
PAIRS: dict[str, tuple[Change, Change]] = {
    "half the size": (_unchanged, lambda image: image.reduce(2)),
    "stretched and turned": (_unchanged, lambda image: image.resize((416, 416)).transpose(Image.Transpose.ROTATE_90)),
    "brightened by 40%": (_unchanged, lambda image: ImageEnhance.Brightness(image).enhance(1.4)),
    "tinted": (_unchanged, _tinted),
    "letterboxed": (_unchanged, lambda image: ImageOps.pad(image, (416, 600), color="gray")),
    "cropped and mirrored": (_unchanged, lambda image: ImageOps.mirror(ImageOps.crop(image, min(image.size) // 6))),
    "rotated by 15 degrees": (_unchanged, lambda image: image.rotate(15, Image.Resampling.BILINEAR)),
    **{f"tiles sharing {share:.0%}": (partial(_tile, share, 0), partial(_tile, share, 1)) for share in (0.5, 0.2, 0.1)},
}


def _cpu_seconds() -> float:
    """Returns the CPU time of this process and of its finished children."""
    return sum(os.times()[:4])


def print_left_out(root: Path) -> None:
    """Prints what each set loses with its own splits, and when a fifth of its training split is held out instead."""
    for name in SETS:
        start = _cpu_seconds()
        selection = select_images(root / name / "data.yaml")
        seconds = _cpu_seconds() - start
        causes = Counter(cause for cause in selection.left_out.values() if "split" not in cause)
        print(f"{name}: {len(selection.labeled.samples)} train, {seconds:.0f} CPU seconds; left out: {dict(causes)}")
        chosen = choose_validation(selection.labeled)
        kinds = Counter(leak.kind for leak in chosen.leaks.values())
        print(f"  without its validation split: {len(chosen.files)} held out; left out: {dict(kinds)}", flush=True)


def print_growth(counts: list[int]) -> None:
    """Prints the CPU time that `train` takes to read and split so many distinct labelled images of coloured clouds."""
    rng = np.random.default_rng(0)
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            for number in range(count):
                colours = Image.fromarray(rng.integers(0, 256, (18, 24, 3), dtype=np.uint8))
                colours.resize((256, 192), Image.Resampling.BICUBIC).save(f"{scratch}/{number}.jpg")
            labels = {
                "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(count)],
                "annotations": [{"image_id": number, "category_id": 1, "bbox": [9] * 4} for number in range(count)],
                "categories": [{"id": 1, "name": "cloud"}],
            }
            label_file = Path(scratch, "labels.json")
            label_file.write_text(json.dumps(labels))
            start = _cpu_seconds()
            selection = select_images(label_file)
            seconds = _cpu_seconds() - start
        print(f"{count:,} images: {seconds:.0f} CPU seconds, {len(selection.left_out)} left out", flush=True)


def print_found(root: Path) -> None:
    """Prints for each kind of leak how many are found in each set. All files are JPEGs of quality 75."""
    rng = np.random.default_rng(0)
    drawn = {name: rng.permutation(sorted(map(str, find_images([root / name]))))[:_OF_EACH_SET] for name in SETS}
    with tempfile.TemporaryDirectory() as scratch:
        for kind, changes in PAIRS.items():
            sides: tuple[list[str], list[str]] = [], []
            for number, file in enumerate(np.concatenate(list(drawn.values()))):
                for side, change in enumerate(changes):
                    sides[side].append(f"{scratch}/{kind} {side} {number}.jpg")
                    change(Image.open(file).convert("RGB")).save(sides[side][-1], quality=75)
            leaks = find_leaks(identify_images(sides[0]), identify_images(sides[1]), whole_sources=False)
            is_right = [file in leaks and leaks[file].known_file == held for held, file in zip(*sides, strict=True)]
            by_set = dict(zip(SETS, np.reshape(is_right, (len(SETS), -1)).sum(axis=1).tolist(), strict=True))
            print(f"{kind:<24}{by_set} of {_OF_EACH_SET} each, {len(leaks) - sum(is_right)} taken for another image")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    match sys.argv[1:]:
        case ["left-out", folder]:
            print_left_out(Path(folder).resolve())
        case ["found", folder]:
            print_found(Path(folder).resolve())
        case ["growth", *counts] if counts:
            print_growth([int(count) for count in counts])
        case _:
            sys.exit(__doc__)
