"""`cst-d2 rounds`: an ensemble that trains on its own labels, as in the egg paper."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cst_d2.commands.options import KeyValues, Processes
from cst_d2.utils.installation import need_detectron2


def command(
    config_file: Annotated[Path, Option(metavar="FILE", help="Such as configs/quick/rounds.yaml.")],
    out: Annotated[Path, Option(metavar="RUN", help="A new folder, or one to go on with.")],
    settings: KeyValues = None,
    num_gpus: Processes = 1,
) -> None:
    """Train an ensemble, let it label the unlabelled images, fine-tune, and repeat."""
    need_detectron2()
    from cst_d2.rounds.pipeline import run_rounds
    from cst_d2.rounds.settings import load_settings

    run_rounds(load_settings(config_file, settings or []), out, num_gpus)
