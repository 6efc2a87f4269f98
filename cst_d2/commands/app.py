"""The `cst-d2` command, which gathers the commands in this package."""

import sys
from collections import Counter
from importlib import import_module, metadata
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from cst_d2.utils.console import logging_to_console
from cst_d2.utils.errors import UserError, exit_on_user_error
from cst_d2.utils.hardware import keep_freed_memory

# In the order of the help. Each is a module of this package with a function named `command`.
_COMMANDS = (
    "setup",
    "doctor",
    "fetch",
    "demo",
    "check",
    "suggest",
    "train",
    "eval",
    "predict",
    "export",
    "report",
    "tables",
    "models",
    "masks",
    "fuse",
    "score",
    "rounds",
)
# These allocate the same large tensors again and again. The others see images of any size, and give large blocks back.
_COMMANDS_WITH_STEADY_MEMORY = ("demo", "train", "rounds", "suggest", "masks")
_IMPORT_HELP = "First import this file, which registers a detector or backbone of your own. May be repeated."


class _StrictCommand(TyperCommand):
    """Refuses an option that is repeated but takes one value, of which the parser would keep the last in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, typed_options = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(typed_options).items():
            if count > 1 and not option.multiple:
                raise UserError(f"{option.opts[0]} is given {count} times, but `{self.name}` takes it only once.")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Spells the arguments as their metavars do, to which Typer would add brackets and dots of its own."""
        arguments = [parameter for parameter in self.params if parameter.param_type_name == "argument"]
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]


app = typer.Typer(
    help="Train object detectors from a few labelled images and many unlabelled ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name in _COMMANDS:
    app.command(name, cls=_StrictCommand)(import_module(f"cst_d2.commands.{name}").command)


def _print_version(asked: bool) -> None:
    if asked:
        print("cst-d2", metadata.version("cst_d2"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    files: Annotated[list[Path] | None, typer.Option("--import", metavar="FILE.py", help=_IMPORT_HELP)] = None,
) -> None:
    keep_freed_memory(huge=context.invoked_subcommand in _COMMANDS_WITH_STEADY_MEMORY)
    for file in files or ():
        _import_file(file)


def _import_file(file: Path) -> None:
    spec = spec_from_file_location(f"_imported_{file.stem}", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise UserError(f"--import needs a Python file, and {file} is none.")
    sys.path.insert(0, str(file.resolve().parent))  # as for a script, which may import its neighbours
    module = module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)


def main() -> None:
    """Runs the command line. A user's mistake ends it with one message and a non-zero status."""
    # A file's name may have characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with exit_on_user_error(), logging_to_console():
        app()
