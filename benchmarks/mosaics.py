#!/usr/bin/env python
"""Large images: detection on 4×4 mosaics and on enlarged photos against the separate photos, and training on mosaics.

`predict RUN DATA` scores a finished run on the test split of DATA. `train DATA` trains one run on mosaics and one on
their photos, and scores both on the separate test photos. `memory RUN PHOTO` predicts one 20,000×8,000 image.
"""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import cst_d2
from cst_d2.datasets.reading import read_labels
from cst_d2.datasets.snapshot import write_coco
from cst_d2.evaluation.coco import coco_ap
from cst_d2.media.images import read_image
from cst_d2.structures.dataset import Annotation, Dataset, Sample

_GREY = 114
_MARGIN = 8  # pixels, which put the photos off the regular grid by which a montage is known


def placed(label: Annotation, zoom: float, x: int = 0, y: int = 0) -> Annotation:
    x1, y1, x2, y2 = (zoom * each for each in label.box)
    return replace(label, box=(x1 + x, y1 + y, x2 + x, y2 + y), area=None)


def mosaics(photos: Sequence[Sample], folder: Path, margin: int = 0) -> list[Sample]:
    """Sixteen photos each, at their own size in square cells, with a `margin` above and on the left of the whole."""
    folder.mkdir(parents=True, exist_ok=True)
    cell, made = max(max(photo.width, photo.height) for photo in photos), []
    for start in range(0, len(photos), 16):
        canvas, labels = np.full((4 * cell + margin, 4 * cell + margin, 3), _GREY, np.uint8), []
        for slot, photo in enumerate(photos[start : start + 16]):
            x, y = margin + slot % 4 * cell, margin + slot // 4 * cell
            canvas[y : y + photo.height, x : x + photo.width] = read_image(photo.file)
            labels += [placed(label, 1, x, y) for label in photo.annotations]
        Image.fromarray(canvas).save(file := folder / f"{start // 16}.png", compress_level=1)
        made.append(Sample(str(file), len(canvas), len(canvas), tuple(labels)))
    return made


def enlarged(photos: Sequence[Sample], folder: Path) -> list[Sample]:
    folder.mkdir(parents=True, exist_ok=True)
    made = []
    for number, photo in enumerate(photos):
        size, file = (4 * photo.width, 4 * photo.height), folder / f"{number}.jpg"
        Image.fromarray(read_image(photo.file)).resize(size).save(file, quality=95)
        made.append(Sample(str(file), *size, tuple(placed(label, 4) for label in photo.annotations)))
    return made


def drawn(data: Path, split: str, most: int | None) -> Dataset:
    """A multiple of 16 photos, in a fixed random order."""
    dataset = read_labels(data, split=split)
    order = np.random.default_rng(0).permutation(len(dataset.samples))[:most]
    return replace(dataset, samples=[dataset.samples[at] for at in order[: len(order) // 16 * 16]])


def inner(photos: Sequence[Sample], samples: Sequence[Sample]) -> list[Sample]:
    """The `samples`, made of `photos`, with the objects that touch their photo's border as regions to ignore."""
    cut = (np.abs(np.subtract(a.box, [0, 0, p.width, p.height])).min() < 3 for p in photos for a in p.annotations)
    return [replace(s, annotations=tuple(replace(a, crowd=bool(next(cut))) for a in s.annotations)) for s in samples]


def predict(args: argparse.Namespace) -> None:
    photos, run = drawn(args.data, args.split, args.photos).samples, cst_d2.load(args.run)
    threshold, run.threshold, tiles = run.threshold, 0, run.cfg.INPUT.TILES  # type: ignore[attr-defined]
    scenes, few = mosaics(photos, args.out / "scenes", _MARGIN), photos[: args.close_ups]
    rows = {
        "separate photos": (photos, photos, -1),
        "mosaics, as montages": (photos, mosaics(photos, args.out / "montages"), -1),
        "mosaics, in tiles": (photos, scenes, -1),
        "mosaics, whole": (photos, scenes, 0),
        f"{len(few)} photos": (few, few, -1),
        f"{len(few)} photos, enlarged": (few, enlarged(few, args.out / "enlarged"), -1),
    }
    print(
        f"| {len(photos)} photos | AP | AP away from the photos' borders | Count | CPU seconds |\n" + "|---" * 5 + "|"
    )
    for name, (parts, samples, tiles.SIZE) in rows.items():
        start, found = time.process_time(), run.detect_all(samples)
        seconds, count = time.process_time() - start, sum(len(each.above(threshold)) for each in found)
        aps = (f"{coco_ap(labels, found, run.classes)['AP']:.1f}" for labels in (samples, inner(parts, samples)))
        print(f"| {name} | {' | '.join(aps)} | {count:,} | {seconds:.0f} |", flush=True)


def train(args: argparse.Namespace) -> None:
    labeled, val = drawn(args.data, "train", args.photos), drawn(args.data, "val", 16)
    args.out.mkdir(parents=True, exist_ok=True)
    write_coco(drawn(args.data, "test", None), test := args.out / "test.json")
    settings = {"SOLVER.MAX_ITER": args.steps, "TEST.EVAL_PERIOD": 0, "DATALOADER.NUM_WORKERS": 0}
    for name in ("mosaics", "photos"):
        files = {role: args.out / f"{name}_{role}.json" for role in ("labeled", "val")}
        for dataset, file in zip((labeled, val), files.values(), strict=True):
            samples = mosaics(dataset.samples, file.with_suffix("")) if name == "mosaics" else dataset.samples
            write_coco(replace(dataset, samples=samples), file)
        start = time.process_time()
        run = cst_d2.train(out=args.out / name, seed=args.seed, settings=settings, resume=True, preset="small", **files)
        seconds, figures = time.process_time() - start, cst_d2.evaluate(run, test)["teacher1"]
        print(f"Trained on {name} in {seconds:.0f} CPU seconds: AP {figures['AP']:.1f}", flush=True)


def memory(args: argparse.Namespace) -> None:
    """The photo is repeated, after being enlarged `zoom` times, which saves tiles but no pixels."""
    args.out.mkdir(parents=True, exist_ok=True)
    photo, image = Image.open(args.photo).convert("RGB"), Image.new("RGB", (20_000, 8_000))
    photo = photo.resize((args.zoom * photo.width, args.zoom * photo.height))
    for x in range(-_MARGIN, image.width, photo.width):
        for y in range(-_MARGIN, image.height, photo.height):
            image.paste(photo, (x, y))
    image.save(file := args.out / "large.jpg")
    del image
    command = [Path(sys.executable).with_name("cst-d2"), "predict", args.run, file, "--out", args.out / "predicted"]
    subprocess.run(list(map(str, command)), check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"Peak memory {used.ru_maxrss * 1024 / 1e9:.2f} GB, {used.ru_utime + used.ru_stime:.0f} CPU seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for job, paths, numbers in (
        (predict, ("run", "data"), {"photos": None, "close-ups": None}),
        (train, ("data",), {"photos": 32, "steps": 300, "seed": 0}),
        (memory, ("run", "photo"), {"zoom": 1}),
    ):
        command = commands.add_parser(job.__name__)
        command.set_defaults(job=job)
        for name in paths:
            command.add_argument(name, type=Path)
        for name, default in numbers.items():
            command.add_argument(f"--{name}", type=int, default=default)
        command.add_argument("--out", type=Path, default=Path("output/mosaics"))
    commands.choices["predict"].add_argument("--split", default="test")
    args = parser.parse_args()
    args.job(args)


if __name__ == "__main__":
    main()
