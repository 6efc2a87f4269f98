"""The arguments and options that several commands take."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cst_d2.utils.hardware import collector_paused
from cst_d2.utils.installation import need_detectron2

DATA_HELP = "Labels: a COCO, Label Studio or CVAT file, a YOLO data.yaml, or a data set's folder."
Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
Images = Annotated[Path | None, Option(help="The images' folder, if it is not in a usual place.")]
Corners = Annotated[
    bool, Option("--corners", help="Move boxes towards their SAM 2 masks, for the classes where that helps.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]
KeyValues = Annotated[list[str] | None, Argument(metavar="[KEY VALUE]...", help="Config keys to set.")]
Processes = Annotated[int, Option(min=1, help="The GPUs to use. With MODEL.DEVICE cpu, as many CPU processes.")]
ScoredSplit = Annotated[str | None, Option(help="The split of the data. By default val, if it has splits.")]
OutFile = Annotated[Path, Option(metavar="FILE", help="A new JSON file.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")]
_TILE_HELP = "Cut images into tiles of this side, or with 0 not at all. By default it is chosen for each image."
Tile = Annotated[int | None, Option(metavar="PIXELS", min=0, help=_TILE_HELP)]
SEED = Option(min=0, help="Decides the starting weights and the data order, but not what is held out. By default 0.")


@contextmanager
def importing_detectron2() -> Iterator[None]:
    """Wraps a command's heavy imports, and keeps the garbage collector from spending seconds on their objects."""
    need_detectron2()
    # These commands compile nothing, and PyTorch works without Triton, whose bindings would report the frozen objects
    # as leaks at exit.
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    logging.getLogger("torch.utils.flop_counter").disabled = True  # it would warn that Triton is missing
    with collector_paused():
        yield
        gc.freeze()
