"""A whole run on generated images."""

import itertools
import logging
from pathlib import Path

from PIL import Image

from cst_d2.datasets.generated import write_shapes
from cst_d2.inference.run import load_run
from cst_d2.media.images import read_image
from cst_d2.outputs.drawing import draw, score_captions
from cst_d2.planning.own_data import start_run
from cst_d2.planning.request import Request
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
_IMAGES = {"labeled": 20, "unlabeled": 200, "val": 60}
_SETTINGS = ["SOLVER.MAX_ITER", 240, "INPUT.MAX_SIZE_TEST", 160]
_TILE, _COLUMNS, _ROWS = 320, 4, 2


def run_demo(out: Path | None = None, seed: int = 0) -> None:
    if out is None:
        folders = (Path("output", "demo" if number == 1 else f"demo{number}") for number in itertools.count(1))
        out = next(folder for folder in folders if not folder.exists())
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty. Choose another --out.")
    shapes = out / "data" / "shapes"
    labels = {name: write_shapes(shapes / name, count, part) for part, (name, count) in enumerate(_IMAGES.items())}
    request = Request(
        labeled=labels["labeled"], unlabeled=shapes / "unlabeled", val=labels["val"], preset="small", seed=seed
    )
    start_run(request, out, overrides=_SETTINGS)

    run = load_run(out)
    sheet = Image.new("RGB", (_COLUMNS * _TILE, _ROWS * _TILE))
    for index, file in enumerate(sorted((shapes / "val").iterdir())[: _COLUMNS * _ROWS]):
        found = run.detect(image := read_image(file))
        picture = draw(image, found, score_captions(found, run.classes), long_side=_TILE)
        sheet.paste(picture, (index % _COLUMNS * _TILE, index // _COLUMNS * _TILE))
    sheet.save(out / "detections.png")
    logger.info("Its detections on images that it did not train on: %s", out / "detections.png")
