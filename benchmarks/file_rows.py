"""The rows of `commands.py` for the commands that run no network."""

import json
import shutil
import sys
from pathlib import Path

import peers
from coco_like import write_labels, write_results
from rows import Inputs, Job, Row, call, command


def _files(inputs: Inputs, models: int) -> list[Path]:
    """Labels with seven objects in an image, and each model's 98 boxes for it."""
    count = 300 * inputs.scale
    files = [inputs.scratch / f"{name}.json" for name in ("labels", *range(models))]
    objects = write_labels(files[0], inputs.scratch / "images", inputs.photos, count, 7 * count, count)
    for model, file in enumerate(files[1:]):
        write_results(file, objects, 14, model)
    return files


def score(inputs: Inputs) -> tuple[Job, Job]:
    labels, results = _files(inputs, 1)
    return command("score", results, "--data", labels), call(peers.score, results, labels)


def fuse(inputs: Inputs) -> tuple[Job, Job]:
    _, *results = _files(inputs, 2)
    ours, plain = inputs.scratch / "ours.json", inputs.scratch / "plain.json"
    return command("fuse", *results, "--out", ours), call(peers.fuse, plain, *results)


def check(inputs: Inputs) -> tuple[Job, Job]:
    (labels,) = _files(inputs, 0)
    return command("check", labels), call(peers.check, labels, inputs.scratch / "images")


def check_splits(inputs: Inputs) -> tuple[Job, None]:
    """Distinct photos in two splits of a YOLO data set, so that the search for leaks has work."""
    for number, photo in enumerate(inputs.photos[: 40 * inputs.scale]):
        split = "train" if number % 5 else "val"
        for kind in ("images", "labels"):
            (inputs.scratch / kind / split).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photo, inputs.scratch / "images" / split / f"{number}.jpg")
        (inputs.scratch / "labels" / split / f"{number}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    data = inputs.scratch / "data.yaml"
    data.write_text("train: images/train\nval: images/val\nnames: [thing]\n")
    return command("check", data), None


def demo_data(inputs: Inputs) -> tuple[Job, None]:
    return command("demo", "--data-only", "--out", inputs.scratch / "demo"), None


def stretched(run: Path, out: Path, lines: int) -> Path:
    """A copy of a run without its weights, whose log has so many `lines`."""
    shutil.copytree(run, out, ignore=shutil.ignore_patterns("*.pth"))
    logged = [json.loads(line) for line in (run / "metrics.json").read_text().splitlines()]
    training, scores = ([line for line in logged if key in line][-1] for key in ("loss/labeled", "teacher1/AP"))
    longer = (
        each | {"iteration": 20 * number}
        for number in range(1, lines + 1)
        for each in [training, scores][: 1 + (number % 250 == 0)]
    )
    (out / "metrics.json").write_text("".join(json.dumps(line) + "\n" for line in longer))
    return out


def report(inputs: Inputs) -> tuple[Job, None]:
    return command("report", stretched(inputs.run, inputs.scratch / "run", 1800 * inputs.scale)), None


def tables(inputs: Inputs) -> tuple[Job, None]:
    return command("tables", "--commands", "--seeds", inputs.scale), None


def models(_: Inputs) -> tuple[Job, Job]:
    return command("models"), [sys.executable, "-c", "import detectron2"]


ROWS = [
    Row("score", score, "pycocotools", size="300 images, 29,400 boxes"),
    Row("fuse", fuse, "A plain loop over ensemble-boxes", size="Two such files"),
    Row("check", check, "Parsing the labels and decoding each image", size="300 images in one split"),
    Row("check, with splits", check_splits, size="32 + 8 photos"),
    Row("demo --data-only", demo_data, grows=False),
    Row("models", models, "Importing Detectron2", grows=False),
    Row("report", report, size="36,000 steps"),
    Row("tables", tables, size="The commands for one seed"),
]
