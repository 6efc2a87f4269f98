"""`cst-d2 eval`: a run's figures on labelled data."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from cst_d2.commands.options import DATA_HELP, AsJson, Corners, Images, Run, ScoredSplit, Tile, importing_detectron2


def command(
    run: Run,
    data: Annotated[Path, Option("--data", metavar="DATA", help=DATA_HELP)],
    split: ScoredSplit = None,
    images: Images = None,
    corners: Corners = False,
    as_json: AsJson = False,
    tile: Tile = None,
) -> None:
    """Score what a run predicts on labelled data, for each of its networks."""
    with importing_detectron2():
        from cst_d2.evaluation.rescore import score_run
        from cst_d2.evaluation.scores import format_results

    results = score_run(run, data, split, images, tile, corners)
    print(json.dumps(results, indent=2) if as_json else format_results(results))
