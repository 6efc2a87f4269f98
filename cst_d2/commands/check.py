"""`cst-d2 check`: what a data set holds, and what is wrong with it."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cst_d2.commands.options import DATA_HELP, AsJson, Images


def command(
    data: Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)],
    split: Annotated[str | None, Option(help="One split; by default all.")] = None,
    images: Images = None,
    group: Annotated[
        str | None,
        Option(metavar="REGEX", help="Report images of different splits whose paths give the same match."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Count the images and boxes of a data set or a bare folder of images, and list every problem."""
    from cst_d2.datasets.check import check_data
    from cst_d2.datasets.summary import format_summary

    summary = check_data(data, split=split, images=images, group=group)
    print(json.dumps(summary, indent=2) if as_json else format_summary(summary))
