"""The `cst-d2` command."""

import sys
from importlib import import_module

import typer

from cst_d2.utils.console import logging_to_console
from cst_d2.utils.errors import exit_on_user_error

app = typer.Typer(
    help="Train object detectors from a few labelled images and many unlabelled ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for name in (
    "setup",
    "fetch",
    "demo",
    "check",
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
):
    app.command(name)(import_module(f"cst_d2.commands.{name}").command)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names that the terminal lacks
    with exit_on_user_error(), logging_to_console():
        app()
