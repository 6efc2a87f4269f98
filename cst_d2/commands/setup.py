"""`cst-d2 setup`."""

from pathlib import Path
from typing import Annotated

from typer import Argument


def command(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Build an environment that has Detectron2 and this package."""
    from cst_d2.utils.environment import build_environment

    build_environment(folder)
    print(f"Ready. Try: {folder.resolve() / 'bin' / 'cst-d2'} demo")
