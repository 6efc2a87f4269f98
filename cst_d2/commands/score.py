"""`cst-d2 score`: scores a prediction file against labels."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cst_d2.commands.options import DATA_HELP, AsJson, Images, ScoredSplit


def command(
    predictions: Annotated[Path, Argument(metavar="PREDICTIONS", help="A prediction file.")],
    data: Annotated[Path, Option("--data", metavar="DATA", help=DATA_HELP)],
    threshold: Annotated[float, Option(min=0, max=1, help="The lowest score that counts, except for AP.")] = 0.0,
    split: ScoredSplit = None,
    images: Images = None,
    as_json: AsJson = False,
) -> None:
    """Score a prediction file: AP, precision, recall, F1, mIoU and mF1."""
    from cst_d2.evaluation.score_file import score_file
    from cst_d2.evaluation.scores import format_results

    figures = score_file(predictions, data, split, images, threshold, warn=as_json)
    if as_json:
        print(json.dumps(figures, indent=2))
    elif "cut_at" in figures:
        print(format_results({f"{predictions.name}, cut at {figures['cut_at']:.3g}": figures}, "file"))
        print(figures["AP_note"])
    else:
        print(format_results({predictions.name: figures}, "file"))
