"""`cst-d2 tables`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cst_d2.commands.options import need_detectron2
from cst_d2.utils.errors import UserError

TableFormat = Enum("TableFormat", {name: name for name in ("markdown", "csv", "latex")})  # type: ignore[misc]


def command(
    runs: Annotated[list[Path] | None, Argument(metavar="RUN...", help="Runs, or folders that hold runs.")] = None,
    table: Annotated[list[int] | None, Option(min=1, max=6, help="By default all six. May be repeated.")] = None,
    kind: Annotated[TableFormat, Option("--format")] = TableFormat.markdown,  # type: ignore[attr-defined]
    commands: Annotated[bool, Option("--commands", help="Print the commands that make the runs instead.")] = False,
    seeds: Annotated[int | None, Option(min=1, help="With --commands. By default as many as the paper has.")] = None,
    num_gpus: Annotated[int, Option(min=1, help="With --commands.")] = 8,
) -> None:
    """Print the paper's Tables 1 to 6, with your runs' figures beside the paper's."""
    need_detectron2()
    from cst_d2.report.tables.commands import launch_commands
    from cst_d2.report.tables.filling import fill_tables
    from cst_d2.report.tables.formats import FORMATS
    from cst_d2.report.tables.paper import TABLES

    if bool(runs) == commands:
        raise UserError("Give either the runs' folders, or --commands for the commands that make them.")
    numbers = table or list(TABLES)
    lines = FORMATS[kind.value](*fill_tables(runs, numbers)) if runs else launch_commands(numbers, seeds, num_gpus)
    print(*lines, sep="\n")
