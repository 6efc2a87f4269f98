"""The `cst-d2` command."""

from pathlib import Path
from typing import Annotated

import typer

from cst_d2.console import logging_to_console
from cst_d2.errors import exit_on_user_error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _about() -> None:
    """Train object detectors from a few labelled images and many unlabelled ones."""


@app.command()
def demo(out: Annotated[Path | None, typer.Option(help="The run's folder.")] = None) -> None:
    """Train on generated images, in a few minutes on a CPU."""
    from cst_d2.engine.demo import run_demo

    run_demo(out)


def main() -> None:
    with exit_on_user_error(), logging_to_console():
        app()
