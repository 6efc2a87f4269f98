"""`cst-d2 tables`: the CST paper's tables, and the commands that make their runs."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from cst_d2.utils.errors import UserError
from cst_d2.utils.installation import need_detectron2

logger = logging.getLogger(__name__)
_COMMANDS_HELP = "Print the commands that make the runs instead, and on standard error their estimated GPU hours."


def command(
    runs: Annotated[list[Path] | None, Argument(metavar="[RUN]...", help="Runs, or folders that hold runs.")] = None,
    table: Annotated[list[int] | None, Option(min=1, max=6, help="By default all six. May be repeated.")] = None,
    kind: Annotated[Literal["markdown", "csv", "latex"], Option("--format", help="Of the tables.")] = "markdown",
    commands: Annotated[bool, Option("--commands", help=_COMMANDS_HELP)] = False,
    slurm: Annotated[bool, Option("--slurm", help="Print those commands as a job array for sbatch.")] = False,
    seeds: Annotated[
        int | None, Option(min=1, help="With --commands: the runs of each config. By default the paper's.")
    ] = None,
    num_gpus: Annotated[int, Option(min=1, help="With --commands: the GPUs of each run.")] = 8,
) -> None:
    """Print the paper's Tables 1 to 6, with your runs' figures beside the paper's."""
    need_detectron2()
    import torch

    from cst_d2.tables.commands import count_runs, job_array, launch_commands
    from cst_d2.tables.filling import fill_tables
    from cst_d2.tables.formats import FORMATS
    from cst_d2.tables.hours import describe_hours
    from cst_d2.tables.paper import TABLES

    if bool(runs) == (commands or slurm):
        raise UserError("Give either the runs' folders, or --commands for the commands that make them.")
    numbers = table or list(TABLES)
    if runs:
        print(*FORMATS[kind](*fill_tables(runs, numbers)), sep="\n")
    else:
        lines = list(launch_commands(numbers, seeds, num_gpus))
        if slurm and not torch.version.cuda:
            logger.warning(
                "This environment has a build of PyTorch without CUDA, so the jobs would refuse to start. "
                "Install one with CUDA before you submit them."
            )
        print(job_array(lines, num_gpus) if slurm else "\n".join(lines), flush=True)
        logger.info("%s", describe_hours(count_runs(numbers, seeds)))
