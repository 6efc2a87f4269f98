"""The rows of `commands.py` for the commands that train a network or use one, other than `predict`."""

import json
from pathlib import Path

from coco_like import write_labels
from rows import Inputs, Job, Row, command
from tiny import SETTINGS


def _labels(inputs: Inputs, count: int) -> Path:
    """Random boxes of the run's classes. It takes the photos from the end, and `images` from the start."""
    categories = json.loads((inputs.run / "data" / "labeled.json").read_bytes())["categories"]
    path, count = inputs.scratch / "labeled" / "labels.json", count * inputs.scale
    write_labels(path, path.with_name("images"), inputs.photos[::-1], count, 3 * count, count, categories)
    return path


def train(inputs: Inputs) -> tuple[Job, None]:
    data, steps = ["--labeled", _labels(inputs, 6), "--unlabeled", inputs.images(6)], 4 * inputs.scale
    length = ["SOLVER.MAX_ITER", steps, "SEMISUPNET.BURN_UP_STEP", steps // 2, "INPUT.CACHE.FIRST_VIEWS", steps]
    return command("train", *data, "--out", inputs.scratch / "run", *length, "TEST.EVAL_PERIOD", 0), None


def rounds(inputs: Inputs) -> tuple[Job, None]:
    data = {"LABELED": str(_labels(inputs, 6)), "UNLABELED": str(inputs.images(6))}
    settings = {"DATA": data, "ROUNDS": 1, "MEMBERS": {"faster_rcnn": {"PRESET": "paper"}}}
    (config := inputs.scratch / "rounds.yaml").write_text(json.dumps(settings))
    length = ["SOLVER.MAX_ITER", 2 * inputs.scale, "TEST.EVAL_PERIOD", 0, "DATALOADER.NUM_WORKERS", 0]
    return command("rounds", "--config-file", config, "--out", inputs.scratch / "run", *SETTINGS, *length), None


def evaluate(inputs: Inputs) -> tuple[Job, None]:
    return command("eval", inputs.run, "--data", _labels(inputs, 8)), None


def suggest(inputs: Inputs) -> tuple[Job, None]:
    choice = "--count", 2 * inputs.scale, "--run", inputs.run
    return command("suggest", inputs.images(10), *choice, "--out", inputs.scratch / "out"), None


def masks(inputs: Inputs) -> tuple[Job, None]:
    return command("masks", _labels(inputs, 20), "--model", "ellipse", "--out", inputs.scratch / "masks.json"), None


def export(inputs: Inputs) -> tuple[Job, None]:
    return command("export", inputs.run, "--format", "onnx", "--out", inputs.scratch / "model.onnx"), None


ROWS = [
    Row("train", train, size="6 + 6 images, 4 steps"),
    Row("rounds", rounds, size="6 + 6 images, 3 steps of a tiny network"),
    Row("eval", evaluate, size="8 images"),
    Row("suggest", suggest, size="2 of 10 images"),
    Row("masks", masks, size="60 boxes, as ellipses"),
    Row("export", export, grows=False),
]
