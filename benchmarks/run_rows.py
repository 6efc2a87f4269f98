"""The rows of `commands.py` for the commands that train a network or use one."""

import json
from functools import partial
from pathlib import Path

from coco_like import write_labels
from PIL import Image
from rows import Inputs, Job, Row, command
from tiny import SETTINGS

from cst_d2.outputs.video import writing_video


def _labels(inputs: Inputs, count: int) -> Path:
    """Random boxes of the run's classes. It takes the photos from the end, and `images` from the start."""
    categories = json.loads((inputs.run / "data" / "labeled.json").read_bytes())["categories"]
    path, count = inputs.scratch / "labeled" / "labels.json", count * inputs.scale
    write_labels(path, path.with_name("images"), inputs.photos[::-1], count, 3 * count, count, categories)
    return path


def train(inputs: Inputs) -> tuple[Job, None]:
    data = ["--labeled", _labels(inputs, 4), "--unlabeled", inputs.images(4)]
    steps = 2 * inputs.scale
    length = ["SOLVER.MAX_ITER", steps, "SEMISUPNET.BURN_UP_STEP", steps // 2, "INPUT.CACHE.FIRST_VIEWS", steps]
    return command("train", *data, "--out", inputs.scratch / "run", *length, "TEST.EVAL_PERIOD", 0), None


def rounds(inputs: Inputs) -> tuple[Job, None]:
    data = {"LABELED": str(_labels(inputs, 6)), "UNLABELED": str(inputs.images(6))}
    settings = {"DATA": data, "ROUNDS": 1, "MEMBERS": {"faster_rcnn": {"PRESET": "paper"}}}
    (config := inputs.scratch / "rounds.yaml").write_text(json.dumps(settings))
    length = ["SOLVER.MAX_ITER", 2 * inputs.scale, "TEST.EVAL_PERIOD", 0, "DATALOADER.NUM_WORKERS", 0]
    return command("rounds", "--config-file", config, "--out", inputs.scratch / "run", *SETTINGS, *length), None


def predict(inputs: Inputs) -> tuple[Job, None]:
    return command("predict", inputs.run, inputs.images(4), "--out", inputs.scratch / "out"), None


def predict_video(inputs: Inputs) -> tuple[Job, None]:
    clip = inputs.scratch / "clip.mp4"
    with writing_video(clip, 25) as write:
        for number in range(3 * inputs.scale):
            write(Image.open(inputs.photos[number // 10]).convert("RGB").resize((1280, 720)), number / 25)
    return command("predict", inputs.run, clip, "--tile", 0, "--out", inputs.scratch / "out"), None


def doctor(_: Inputs) -> tuple[Job, None]:
    return command("doctor", "--quick"), None


def evaluate(inputs: Inputs) -> tuple[Job, None]:
    return command("eval", inputs.run, "--data", _labels(inputs, 4)), None


def suggest(inputs: Inputs) -> tuple[Job, None]:
    choice = "--count", inputs.scale, "--run", inputs.run
    return command("suggest", inputs.images(8), *choice, "--out", inputs.scratch / "out"), None


def masks(inputs: Inputs) -> tuple[Job, None]:
    return command("masks", _labels(inputs, 20), "--model", "ellipse", "--out", inputs.scratch / "masks.json"), None


def export(inputs: Inputs, options: tuple[str, ...] = ()) -> tuple[Job, None]:
    return command("export", inputs.run, "--format", "onnx", *options, "--out", inputs.scratch / "model.onnx"), None


ROWS = [
    Row("train", train, size="4 + 4 images, 2 steps"),
    Row("rounds", rounds, size="6 + 6 images, 3 steps of a tiny network"),
    Row("predict", predict, size="4 images"),
    Row("predict, a video", predict_video, size="3 frames of 1280×720"),
    Row("eval", evaluate, size="4 images"),
    Row("suggest --run", suggest, size="1 of 8 images, beside the run's"),
    Row("masks", masks, size="60 boxes, as ellipses"),
    Row("export", export, grows=False),
    Row("export --int8", partial(export, options=("--int8",)), grows=False),
    Row("doctor --quick", doctor, grows=False),
]
