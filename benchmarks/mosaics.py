#!/usr/bin/env python
"""Large and crowded images: what each rule of prediction gains over a plainer one, and training on tiles.

The images are made from a data set's photos: 4×4 mosaics stand for wide scenes, and enlarged photos for close-ups.

`predict RUN DATA` compares the rules for tiles, and `crowded RUN DATA` those for caps, on the test split of DATA.
`train DATA` trains one run on mosaics and one on their photos, and scores both on the separate test photos.
`memory RUN PHOTO` predicts one image of 20,000×8,000 pixels.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from PIL import Image

import cst_d2
from cst_d2.datasets.reading import read_labels
from cst_d2.datasets.snapshot import write_coco
from cst_d2.evaluation.coco import coco_ap
from cst_d2.inference.limits import DEFAULT_CROWDED_SCORE, Crowding
from cst_d2.inference.predictor import Predictor
from cst_d2.inference.run import TrainedRun
from cst_d2.media.images import read_image
from cst_d2.structures.dataset import Annotation, Dataset, Sample

_GRID = 4  # photos along each side of a mosaic, and the zoom of a close-up
_GREY = 114
_MARGIN = 8  # pixels, which put the photos off the regular grid by which a montage is known
_TABLE_HEAD = "| Images | Rule | AP | Count | True count | CPU seconds |\n|---|---|---|---|---|---|"


def draw_photos(data: Path, split: str, most: int | None) -> Dataset:
    """Returns photos that fill whole mosaics, in a fixed random order."""
    dataset = read_labels(data, split=split)
    order = np.random.default_rng(0).permutation(len(dataset.samples))[:most]
    count = len(order) - len(order) % _GRID**2
    return replace(dataset, samples=[dataset.samples[position] for position in order[:count]])


def placed(label: Annotation, zoom: float, x: int = 0, y: int = 0) -> Annotation:
    """Returns a label that is enlarged by `zoom`, and then moved by `x` and `y`."""
    x1, y1, x2, y2 = (zoom * coordinate for coordinate in label.box)
    return replace(label, box=(x1 + x, y1 + y, x2 + x, y2 + y), area=None)


def write_mosaics(photos: Sequence[Sample], folder: Path, margin: int = 0) -> list[Sample]:
    """Joins photos at their own size in square cells, with a `margin` above and on the left of each mosaic."""
    folder.mkdir(parents=True, exist_ok=True)
    cell = max(max(photo.width, photo.height) for photo in photos)
    side = _GRID * cell + margin
    mosaics: list[Sample] = []
    for start in range(0, len(photos), _GRID**2):
        canvas = np.full((side, side, 3), _GREY, np.uint8)
        labels = []
        for slot, photo in enumerate(photos[start : start + _GRID**2]):
            row, column = divmod(slot, _GRID)
            x, y = margin + column * cell, margin + row * cell
            canvas[y : y + photo.height, x : x + photo.width] = read_image(photo.file)
            labels += [placed(label, 1, x, y) for label in photo.annotations]
        file = folder / f"{len(mosaics)}.png"
        Image.fromarray(canvas).save(file, compress_level=1)
        mosaics.append(Sample(str(file), side, side, tuple(labels)))
    return mosaics


def write_close_ups(photos: Sequence[Sample], folder: Path) -> list[Sample]:
    """Enlarges each photo to the size of a mosaic."""
    folder.mkdir(parents=True, exist_ok=True)
    close_ups = []
    for number, photo in enumerate(photos):
        file = folder / f"{number}.jpg"
        size = _GRID * photo.width, _GRID * photo.height
        Image.fromarray(read_image(photo.file)).resize(size).save(file, quality=95)
        close_ups.append(Sample(str(file), *size, tuple(placed(label, _GRID) for label in photo.annotations)))
    return close_ups


def print_row(images: str, rule: str, run: TrainedRun, samples: Sequence[Sample]) -> None:
    """Detects in the samples with a run that has the threshold 0, and prints the figures."""
    start = time.process_time()
    by_image = run.detect_all(samples)
    seconds = time.process_time() - start
    ap = coco_ap(samples, by_image, run.classes)["AP"]
    count = sum(len(detections.above(run.threshold_of(run.network))) for detections in by_image)
    true_count = sum(len(sample.objects) for sample in samples)
    print(f"| {images} | {rule} | {ap:.1f} | {count:,} | {true_count:,} | {seconds:.1f} |", flush=True)


def predict(args: argparse.Namespace) -> None:
    """Compares the default with no montages, with tiles for every large image, and with no tiles."""
    run = TrainedRun(args.run, threshold=0)
    tiles = run.cfg.INPUT.TILES
    photos = draw_photos(args.data, args.split, args.photos).samples
    print(_TABLE_HEAD)
    print_row("Photos", "Default", run, photos)

    montages = write_mosaics(photos, args.out / "montages")
    print_row("Mosaics", "Default", run, montages)
    with mock.patch("cst_d2.tiling.detecting.photo_windows", return_value=[]):
        print_row("Mosaics", "No montages", run, montages)

    image_sets = {
        "Mosaics with a margin": write_mosaics(photos, args.out / "scenes", _MARGIN),
        "Close-ups": write_close_ups(photos[: args.close_ups], args.out / "close-ups"),
    }
    for images, samples in image_sets.items():
        for rule, tile_size in {"Default": -1, "Always tiles": tiles.LEARNED, "Never tiles": 0}.items():
            tiles.SIZE = tile_size
            print_row(images, rule, run, samples)


def crowded(args: argparse.Namespace) -> None:
    """Compares caps that rise for a crowded image with fixed ones. A mosaic is seen whole, at its photos' scale."""
    run = TrainedRun(args.run, threshold=0, tile=0)
    photos = draw_photos(args.data, args.split, args.photos).samples
    image_sets = {"Photos": (photos, 1), "Mosaics": (write_mosaics(photos, args.out / "montages"), _GRID)}
    run.detect_all(photos[:2])  # the first call is slow
    print(_TABLE_HEAD)
    for images, (samples, zoom) in image_sets.items():
        rising = run.cfg.clone()
        rising.INPUT.MIN_SIZE_TEST *= zoom
        rising.INPUT.MAX_SIZE_TEST *= zoom
        rising.TEST.CROWDED_SCORE = DEFAULT_CROWDED_SCORE
        crowding = Crowding.from_config(rising)
        assert crowding is not None, "the run asks for a fixed number of boxes"
        rules = {"Default": None, "Always low": crowding.usual, "Always high": crowding.raised}
        for rule, fixed_caps in rules.items():
            cfg = rising.clone()
            if fixed_caps:
                fixed_caps.store(cfg)
                cfg.TEST.CROWDED_SCORE = 0.0
            for detector in run.teachers + run.controls:
                (fixed_caps or crowding.usual).apply(detector)
            run.predictor = Predictor(cfg, run.teachers, run.controls)
            print_row(images, rule, run, samples)


def train(args: argparse.Namespace) -> None:
    """Compares training on the tiles of mosaics with training on their photos."""
    args.out.mkdir(parents=True, exist_ok=True)
    datasets = {"labeled": draw_photos(args.data, "train", args.photos), "val": draw_photos(args.data, "val", 16)}
    test_file = args.out / "test.json"
    write_coco(draw_photos(args.data, "test", None), test_file)
    settings = {"SOLVER.MAX_ITER": args.steps, "TEST.EVAL_PERIOD": 0, "DATALOADER.NUM_WORKERS": 0}
    for name in ("mosaics", "photos"):
        for role, dataset in datasets.items():
            if name == "mosaics":
                dataset = replace(dataset, samples=write_mosaics(dataset.samples, args.out / f"{name}_{role}"))
            write_coco(dataset, args.out / f"{name}_{role}.json")
        start = time.process_time()
        run = cst_d2.train(
            labeled=args.out / f"{name}_labeled.json",
            val=args.out / f"{name}_val.json",
            out=args.out / name,
            preset="small",
            seed=args.seed,
            settings=settings,
            resume=True,
        )
        seconds = time.process_time() - start
        ap = cst_d2.evaluate(run, test_file)["teacher1"]["AP"]
        print(f"Trained on {name} in {seconds:.0f} CPU seconds: AP {ap:.1f}", flush=True)


def memory(args: argparse.Namespace) -> None:
    """Measures `predict` on a photo that is repeated, after being enlarged, which saves tiles but no pixels."""
    args.out.mkdir(parents=True, exist_ok=True)
    file = args.out / "large.jpg"
    photo = Image.open(args.photo).convert("RGB")
    photo = photo.resize((args.zoom * photo.width, args.zoom * photo.height))
    with Image.new("RGB", (20_000, 8_000)) as image:
        for x in range(-_MARGIN, image.width, photo.width):
            for y in range(-_MARGIN, image.height, photo.height):
                image.paste(photo, (x, y))
        image.save(file)
    program = Path(sys.executable).with_name("cst-d2")
    command: list[str | Path] = [program, "predict", args.run, file, "--out", args.out / "predicted"]
    peak_bytes = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.01)
    if process.returncode:
        sys.exit(process.returncode)
    print(f"Peak memory {peak_bytes / 1e9:.2f} GB")


def main() -> None:
    """Runs the job that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    jobs = (
        (predict, ("run", "data"), {"photos": None, "close-ups": None}),
        (crowded, ("run", "data"), {"photos": None}),
        (train, ("data",), {"photos": 32, "steps": 300, "seed": 0}),
        (memory, ("run", "photo"), {"zoom": 1}),
    )
    for job, paths, numbers in jobs:
        command = commands.add_parser(job.__name__, help=job.__doc__)
        command.set_defaults(job=job)
        for name in paths:
            command.add_argument(name, type=Path)
        for name, default in numbers.items():
            command.add_argument(f"--{name}", type=int, default=default)
        command.add_argument("--out", type=Path, default=Path("output/mosaics"))
        if job in (predict, crowded):
            command.add_argument("--split", default="test")
    args = parser.parse_args()
    args.job(args)


if __name__ == "__main__":
    main()
