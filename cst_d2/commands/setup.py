"""`cst-d2 setup`: installs the libraries that training needs."""

from pathlib import Path
from typing import Annotated

from typer import Argument

_FOLDER_HELP = "Where to build a new virtual environment. Without it, the running environment is completed."


def command(folder: Annotated[Path | None, Argument(metavar="[DIR]", help=_FOLDER_HELP)] = None) -> None:
    """Install PyTorch, Detectron2 and the other libraries that training needs."""
    from cst_d2.utils.environment import build_environment, complete_environment, scripts_folder

    if folder is None:
        complete_environment()
        print("Ready. Try: cst-d2 demo")
    else:
        build_environment(folder)
        print(f"Ready. Try: {scripts_folder(folder.resolve()) / 'cst-d2'} demo")
