"""`cst-d2 predict`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cst_d2.commands.options import Run, need_detectron2
from cst_d2.inference.writers import WRITERS

Labels = Enum("Labels", {name: name for name in WRITERS})  # type: ignore[misc]


def command(
    run: Run,
    inputs: Annotated[list[Path], Argument(metavar="IMAGES...", help="Files and folders.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    formats: Annotated[list[Labels] | None, Option("--format", help="By default coco. May be repeated.")] = None,
    network: Annotated[str | None, Option(help="teacher1, teacher2 or fused; by default the best one.")] = None,
    threshold: Annotated[float | None, Option(help="By default the one with the best F1 in validation.")] = None,
    pictures: Annotated[bool, Option(help="Draw the boxes on copies of the images.")] = True,
) -> None:
    """Detect objects in images."""
    need_detectron2()
    from cst_d2.inference.predict import predict_files
    from cst_d2.inference.run import load_run

    names = [choice.value for choice in formats] if formats else ["coco"]
    predict_files(load_run(run, network, threshold), inputs, out, names, pictures)
