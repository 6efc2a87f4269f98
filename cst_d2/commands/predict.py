"""`cst-d2 predict`: detects objects in images and videos."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cst_d2.commands.options import Corners, Run, Tile, importing_detectron2
from cst_d2.outputs.writers import WRITERS

OutputFormat = Enum("OutputFormat", {name: name for name in WRITERS})  # type: ignore[misc]
_FORMAT_HELP = "By default coco for images, and csv and counts for videos. May be repeated."
_THRESHOLD_HELP = "One lowest score for all classes. By default each class has its own, from the run."


def command(
    run: Run,
    inputs: Annotated[list[Path], Argument(metavar="IMAGES_OR_VIDEOS...", help="Files and folders.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    formats: Annotated[list[OutputFormat] | None, Option("--format", help=_FORMAT_HELP)] = None,
    network: Annotated[str | None, Option(help="teacher1, teacher2, fused or supervised; by default the best.")] = None,
    threshold: Annotated[float | None, Option(help=_THRESHOLD_HELP)] = None,
    pictures: Annotated[bool, Option(help="Draw the boxes on copies of the images and videos.")] = True,
    fps: Annotated[float | None, Option(help="Frames to look at in each second of video; by default all.")] = None,
    tile: Tile = None,
    corners: Corners = False,
) -> None:
    """Detect objects in images and videos."""
    with importing_detectron2():
        from cst_d2 import load
        from cst_d2.outputs.predict import predict_files

    detector = load(run, network, threshold, tile=tile, corners=corners)
    format_names = [choice.value for choice in formats or ()]
    predict_files(detector, inputs, out, format_names, pictures, fps)
