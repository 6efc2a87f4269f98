"""The `cst-d2` command."""

import sys
from collections import Counter
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from cst_d2.utils.console import logging_to_console
from cst_d2.utils.errors import UserError, exit_on_user_error
from cst_d2.utils.hardware import keep_freed_memory

_IMPORT_HELP = "First import this file, which registers a detector or backbone of your own. May be repeated."
# These allocate the same large tensors again and again. The others see images of any size, and give large blocks back.
_COMMANDS_WITH_STEADY_MEMORY = ("demo", "train", "rounds", "suggest", "masks")


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse an option that is repeated but takes one value. The parser would keep the last in silence."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple:
                raise UserError(f"{option.opts[0]} is given {count} times, but `{self.name}` takes it only once.")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Train object detectors from a few labelled images and many unlabelled ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print("cst-d2", metadata.version("cst_d2"))
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    files: Annotated[list[Path] | None, typer.Option("--import", metavar="FILE.py", help=_IMPORT_HELP)] = None,
) -> None:
    keep_freed_memory(huge=context.invoked_subcommand in _COMMANDS_WITH_STEADY_MEMORY)
    for file in files or ():
        if not (file.is_file() and (spec := util.spec_from_file_location(f"_imported_{file.stem}", file))):
            raise UserError(f"--import needs a Python file, and {file} is none.")
        sys.path.insert(0, str(file.resolve().parent))  # as for a script, which may import its neighbours
        sys.modules[spec.name] = module = util.module_from_spec(spec)
        spec.loader.exec_module(module)  # type: ignore[union-attr]


for name in (
    *("setup", "fetch", "demo", "check", "suggest", "train", "eval", "predict", "export"),
    *("report", "tables", "models", "masks", "fuse", "score", "rounds"),
):
    app.command(name, cls=_Command)(import_module(f"cst_d2.commands.{name}").command)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names that the terminal lacks
    with exit_on_user_error(), logging_to_console():
        app()
