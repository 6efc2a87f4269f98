"""`cst-d2 demo`: a whole run on generated images."""

import logging
from pathlib import Path

from PIL import Image

from cst_d2.inference.run import load_run
from cst_d2.media.drawing import draw, score_captions
from cst_d2.media.images import read_image
from cst_d2.planning.demo_data import write_demo_data
from cst_d2.planning.options import TrainOptions
from cst_d2.planning.pipeline import start_run
from cst_d2.runs.folder import RunFolder

logger = logging.getLogger(__name__)
_SETTINGS = ["SOLVER.MAX_ITER", 240, "INPUT.MAX_SIZE_TEST", 160]
_PICTURE_SIDE = 320
_SHEET_COLUMNS = 4
_SHEET_ROWS = 2


def run_demo(out: Path, seed: int = 0) -> None:
    """Generates images of shapes, trains the default detector on them, and draws its detections.

    Args:
        out: A new or empty folder for the run.
        seed: The run's seed. The images are always the same.
    """
    shapes = RunFolder(out).data / "shapes"
    write_demo_data(shapes)
    options = TrainOptions(
        labeled=shapes / "labeled.json",
        unlabeled=shapes / "unlabeled",
        val=shapes / "val.json",
        preset="small",
        seed=seed,
    )
    start_run(options, out, overrides=_SETTINGS)

    sheet_file = out / "detections.png"
    _draw_sheet(out, sorted((shapes / "val").iterdir())).save(sheet_file)
    logger.info("Its detections on images that it did not train on: %s", sheet_file)


def _draw_sheet(run_folder: Path, image_files: list[Path]) -> Image.Image:
    """Returns a grid of the first few images, with a run's detections drawn on them."""
    detector = load_run(run_folder)
    sheet = Image.new("RGB", (_SHEET_COLUMNS * _PICTURE_SIDE, _SHEET_ROWS * _PICTURE_SIDE))
    for index, file in enumerate(image_files[: _SHEET_COLUMNS * _SHEET_ROWS]):
        image = read_image(file)
        detections = detector.detect(image)
        picture = draw(image, detections, score_captions(detections, detector.classes), long_side=_PICTURE_SIDE)
        row, column = divmod(index, _SHEET_COLUMNS)
        sheet.paste(picture, (column * _PICTURE_SIDE, row * _PICTURE_SIDE))
    return sheet
