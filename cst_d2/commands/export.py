"""`cst-d2 export`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Option

from cst_d2.commands.options import Run, need_detectron2

Export = Enum("Export", {name: name for name in ("detectron2", "onnx")})  # type: ignore[misc]


def command(
    run: Run,
    kind: Annotated[Export, Option("--format")],
    out: Annotated[Path, Option(help="A new folder for detectron2, a new file for onnx.")],
    network: Annotated[str | None, Option(help="By default the best teacher. For rounds, a member.")] = None,
) -> None:
    """Write one teacher in a form that works without this package."""
    need_detectron2()
    from cst_d2.export.run import export_run, load_for_export

    print(*export_run(load_for_export(run, network), kind.value, out), sep="\n")
