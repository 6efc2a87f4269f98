"""`cst-d2 suggest`: chooses the next images to label."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cst_d2.commands.options import AsJson, importing_detectron2

_RUN_HELP = "The latest run. Its images are left out, its doubts count, and its boxes are the start for labelling."
_CANDIDATES_HELP = "Of a larger pool, compare a random sample of this size. By default 2,000, or five times --count."


def command(
    inputs: Annotated[list[Path], Argument(metavar="IMAGES...", help="Images, videos and folders.")],
    count: Annotated[int, Option(metavar="N", help="How many images you will label.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    run: Annotated[Path | None, Option("--run", metavar="RUN", help=_RUN_HELP)] = None,
    candidates: Annotated[int | None, Option(metavar="N", help=_CANDIDATES_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Choose the next images to label, and write them for Label Studio and CVAT."""
    with importing_detectron2():
        from cst_d2.suggesting.suggest import suggest_files

    files = [str(file) for file in suggest_files(inputs, count, out, run, candidates)]
    print(json.dumps({"images": files}, indent=2) if as_json else "\n".join(files))
