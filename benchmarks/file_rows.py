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
    count, files = 500 * inputs.scale, [inputs.scratch / f"{name}.json" for name in ("labels", *range(models))]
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
    Row("score", score, "pycocotools", 0.15, size="500 images, 49,000 boxes"),
    Row("fuse", fuse, "A plain loop over ensemble-boxes", 0.55, size="Two such files"),
    Row("check", check, "Parsing the labels and decoding each image", 0.75, size="500 images, 3,500 outlines"),
    Row("models", models, "Importing Detectron2", 2, grows=False),
    Row("report", report, size="36,000 steps"),
    Row("tables", tables, size="The commands for one seed"),
]
