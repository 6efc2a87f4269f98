"""`cst-d2 demo`: a whole run that needs no data."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cst_d2.commands.options import SEED
from cst_d2.utils.installation import need_detectron2


def command(
    out: Annotated[Path | None, Option(metavar="DIR", help="By default a new folder in output/.")] = None,
    seed: Annotated[int, SEED] = 0,
    data_only: Annotated[bool, Option("--data-only", help="Only write the images and labels, to practise on.")] = False,
) -> None:
    """Train on generated images, in a few minutes on a CPU."""
    from cst_d2.planning.demo_data import demo_folder, write_demo_data

    folder = demo_folder(out)
    if data_only:
        write_demo_data(folder)
        print(f"The images and their labels are in {folder}.")
        return
    need_detectron2()
    from cst_d2.planning.demo import run_demo

    run_demo(folder, seed)
