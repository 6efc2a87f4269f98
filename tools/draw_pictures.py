#!/usr/bin/env python
"""Draws the pictures of the manual into docs/. A picture of data carries the data's credit.

benchmarks/miniature.py draws the curves of its own experiment.
"""

import base64
import io
import json
import os
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from string import digits
from tempfile import TemporaryDirectory

import numpy as np
import typer
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch
from PIL import Image, ImageDraw, ImageOps

import cst_d2
from cst_d2.config.files import load_config
from cst_d2.data.dataset_mapper import WeakStrongMapper
from cst_d2.datasets.reading import read_labels
from cst_d2.media.drawing import class_captions, class_colour, draw
from cst_d2.media.fonts import font_for
from cst_d2.media.images import read_image
from cst_d2.runs.folder import RunFolder

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#57606a"
_AQUARIUM_CREDIT = "Photos: the Aquarium data set, by Roboflow, CC BY 4.0, resized."
_DATA_SETS = {  # by the start of their names in benchmarks/accuracy.py: a title and the credit
    "aquarium": ("Aquarium", "Aquarium, by Roboflow, CC BY 4.0"),
    "fruits": ("Fruits", "Fruits, by Lakshay Tyagi, CC0"),
    "pcb": ("Circuit boards", "DeepPCB, MIT"),
    "blood": ("Blood cells", "TXL-PBC, MIT"),
}
_HERO_PHOTOS = (28, 16, 40, 8)  # chosen for their variety; positions in the aquarium's test split
_VIEW_PHOTO = 9
_ROW_WIDTH = 1200  # pixels
_GAP = 6
_TEXT_SIZE = 18

app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)


@app.command()
def cycle() -> None:
    """Draw cycle.svg, the diagram of one step of cycle self-training."""
    figure = Figure(figsize=(7.6, 4.3))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 76), ylim=(0, 43))
    axes.set_axis_off()
    for number, x, other_x, colour in ((1, 16, 60, _BLUE), (2, 60, 16, _ORANGE)):
        inwards = np.sign(other_x - x)
        _box(axes, (x, 28), 16, f"Teacher {number}", colour)
        _box(axes, (x, 14), 16, f"Student {number}", colour)
        _arrow(axes, (x, 36.5), (x, 30.8), _GREY)
        _arrow(axes, (x, 6.5), (x, 11.2), _GREY)
        _arrow(axes, (x, 16.8), (x, 25.2), colour, style="--")
        _arrow(axes, (x + 8.3 * inwards, 26.5), (other_x - 8.3 * inwards, 15), colour)
        axes.text(x - 1.5 * inwards, 21, "moving average\nof the weights", color=colour, va="center",
                  ha="right" if number == 1 else "left")  # fmt: skip
    _box(axes, (38, 39), 60, "Weak views of the unlabelled images", _GREY)
    _box(axes, (38, 4), 60, "Their strong views, and the labelled images", _GREY)
    axes.text(38, 28.5, "Pseudo-labels go to the\nother pair's student.", ha="center", va="center")
    axes.text(38, 12.6, "A box weighs more where\nthe teachers agree (DCR).", ha="center", va="center")
    with rc_context({"svg.hashsalt": "cycle"}):  # with this and without a date, the file repeats exactly
        figure.savefig(DOCS / "cycle.svg", metadata={"Date": None})


def _box(axes: Axes, centre: tuple[float, float], width: float, text: str, colour: str) -> None:
    corner = (centre[0] - width / 2, centre[1] - 2.5)
    style = "round,pad=0,rounding_size=1"
    axes.add_patch(FancyBboxPatch(corner, width, 5, boxstyle=style, edgecolor=colour, facecolor=(colour, 0.1)))
    axes.text(*centre, text, ha="center", va="center", fontsize=12)


def _arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float], colour: str, style: str = "-") -> None:
    look = {"arrowstyle": "-|>", "color": colour, "linestyle": style, "linewidth": 1.6, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=look | {"mutation_scale": 16})


@app.command()
def views(aquarium: Path) -> None:
    """Draw views.jpg, the paper's weak view of a photo and three strong ones. AQUARIUM is that set's data.yaml."""
    mapper = WeakStrongMapper(load_config(ROOT / "configs" / "base.yaml", ["INPUT.FORMAT", "RGB"]))
    sample = read_labels(aquarium, split="test").samples[_VIEW_PHOTO]
    rng = np.random.default_rng(0)
    weak = mapper.labeled(sample, rng).weak.permute(1, 2, 0).contiguous().numpy()
    images = [weak, *(mapper.strong(weak.copy(), rng) for _ in range(3))]
    titles = ["Weak: for the teachers", *["Strong: for the students"] * 3]
    row = _row([Image.fromarray(image) for image in images], titles)
    _with_footer(row, _AQUARIUM_CREDIT).save(DOCS / "views.jpg", quality=85)


@app.command()
def detections(run: Path, aquarium: Path) -> None:
    """Draw aquarium.jpg, a run's detections in four test photos. AQUARIUM is that set's data.yaml."""
    detector = cst_d2.load(run)
    samples = read_labels(aquarium, split="test").samples
    pictures = []
    for position in _HERO_PHOTOS:
        image = read_image(samples[position].file)
        boxes = detector.detect(image)
        pictures.append(draw(image, boxes, class_captions(boxes, detector.classes), text_size=26))
    _with_footer(_row(pictures), _AQUARIUM_CREDIT).save(DOCS / "aquarium.jpg", quality=85)


@app.command()
def pseudo_labels(run: Path) -> None:
    """Draw pseudo-labels.jpg, from the gallery in the report of a run on the aquarium."""
    evidence = json.loads(RunFolder(run).evidence.read_text())
    gallery = [entry for entry in evidence["gallery"] if entry["classes"]][:4]
    pictures = [Image.open(io.BytesIO(base64.b64decode(entry["jpeg"]))) for entry in gallery]
    shown_classes = sorted({number for entry in gallery for number in entry["classes"]})
    legend = {evidence["classes"][number]: class_colour(number) for number in shown_classes}
    _with_footer(_row(pictures), _AQUARIUM_CREDIT, legend).save(DOCS / "pseudo-labels.jpg", quality=85)


def _row(pictures: Sequence[Image.Image], titles: Sequence[str] = ()) -> Image.Image:
    """Returns the pictures side by side at one height, under their titles."""
    aspects = [picture.width / picture.height for picture in pictures]
    height = int((_ROW_WIDTH - _GAP * (len(pictures) - 1)) / sum(aspects))
    top = 2 * _TEXT_SIZE if titles else 0
    row = Image.new("RGB", (_ROW_WIDTH, top + height), "white")
    left = 0
    for index, picture in enumerate(pictures):
        width = round(height * aspects[index])
        row.paste(picture.resize((width, height), Image.Resampling.LANCZOS), (left, top))
        if titles:
            font = font_for(titles[index], _TEXT_SIZE)
            ImageDraw.Draw(row).text((left + width / 2, top / 2), titles[index], "black", font, anchor="mm")
        left += width + _GAP
    return row


def _with_footer(
    picture: Image.Image, credit: str, legend: dict[str, tuple[int, int, int]] | None = None
) -> Image.Image:
    """Returns the picture over a strip that has the credit on its right, and any colours' names on its left."""
    picture = ImageOps.expand(picture, (0, 0, 0, 2 * _TEXT_SIZE), "white")
    pen = ImageDraw.Draw(picture)
    middle = picture.height - _TEXT_SIZE
    pen.text((picture.width - _GAP, middle), credit, _GREY, font_for(credit, 15), anchor="rm")
    left = _GAP
    for name, colour in (legend or {}).items():
        font = font_for(name, _TEXT_SIZE)
        pen.rectangle((left, middle - 7, left + 14, middle + 7), colour, _GREY)
        pen.text((left + 20, middle), name, "black", font, anchor="lm")
        left += 36 + round(font.getlength(name))
    return picture


@app.command()
def labels(folders: list[Path]) -> None:
    """Draw labels.png, AP against the number of labelled images. FOLDERS are --out of benchmarks/accuracy.py."""
    scores = read_scores(folders)
    figure = Figure(figsize=(max(7, 2.3 * len(scores)), 3.6), layout="constrained")
    colours = {"With the unlabelled images": _BLUE, "Labelled images alone": _ORANGE}
    for axes, (name, curves) in zip(figure.subplots(1, len(scores), squeeze=False)[0], scores.items(), strict=True):
        for uses_unlabeled, (title, colour) in zip((True, False), colours.items(), strict=True):
            by_count = dict(sorted(curves[uses_unlabeled].items()))
            means = [np.mean(seeds) for seeds in by_count.values()]
            axes.plot(list(by_count), means, "o:", color=colour, label=title, markersize=7)
            shift = 1.15 if uses_unlabeled else 1 / 1.15  # so that no run hides another
            for count, seeds in by_count.items():
                axes.scatter([shift * count] * len(seeds), seeds, s=8, color=colour, alpha=0.6)
        counts = sorted({count for curve in curves.values() for count in curve})
        axes.set(title=_DATA_SETS[name][0], xlabel="Labelled images", ylabel="AP", xscale="log")
        axes.set_xticks(counts, [str(count) for count in counts])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    credits = "; ".join(_DATA_SETS[name][1] for name in scores)
    figure.supxlabel(f"A large dot is the mean of the runs beside it.\nData: {credits}.", fontsize=8, color=_GREY)
    figure.savefig(DOCS / "labels.png", dpi=130)


def read_scores(folders: Sequence[Path]) -> dict[str, dict[bool, dict[int, list[float]]]]:
    """Returns each run's AP: by data set, by whether unlabelled images were used, and by the number of labels."""
    scores: dict = defaultdict(lambda: {True: defaultdict(list), False: defaultdict(list)})
    for file in sorted(file for folder in folders for file in folder.glob("*/*/seed*/accuracy.json")):
        data_set, row = file.parts[-4].rstrip(digits), file.parts[-3]
        ap = json.loads(file.read_text())
        count = len(json.loads(RunFolder(file.parent).split.read_text())["labeled"])
        if row == "default":
            scores[data_set][True][count].append(ap["fused"])
            scores[data_set][False][count].append(ap["supervised"])
        elif row == "all_labels":
            scores[data_set][False][count].append(ap["teacher1"])
    return scores


@app.command()
def report(run: Path, credit: str = f"Data: {_DATA_SETS['aquarium'][1]}.") -> None:
    """Take report.png, a screenshot of the top of a run's report. It needs Chromium."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        raise SystemExit("Error: the screenshot needs chromium or google-chrome on the PATH.")
    flags = ["--headless", "--disable-gpu", "--hide-scrollbars", "--no-first-run", "--window-size=1200,1080"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # without which Chromium refuses to run as root
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "screenshot.png")
        page = (run / "report.html").resolve().as_uri()
        subprocess.run([browser, *flags, f"--user-data-dir={scratch}", f"--screenshot={file}", page], check=True)
        screenshot = Image.open(file).convert("RGB")
    _with_footer(screenshot, credit).save(DOCS / "report.png")


if __name__ == "__main__":
    app()
