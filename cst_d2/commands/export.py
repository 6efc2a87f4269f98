"""`cst-d2 export`: a run's network as an ONNX file or a stock Detectron2 model."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from cst_d2.commands.options import Run, importing_detectron2


def command(
    run: Run,
    kind: Annotated[Literal["detectron2", "onnx"], Option("--format", help="The form to write.")],
    out: Annotated[Path, Option(help="A new folder for detectron2, a new file for onnx.")],
    network: Annotated[str | None, Option(help="By default the one that predict uses. For rounds, a member.")] = None,
    batch: Annotated[bool, Option("--batch", help="For onnx: take several images of one size at once.")] = False,
    int8: Annotated[bool, Option("--int8", help="For onnx: eight-bit weights, for a small and quick file.")] = False,
) -> None:
    """Write a network in a form that works without this package."""
    with importing_detectron2():
        from cst_d2.export.run import export_run, load_for_export

    trained = load_for_export(run, network, kind)
    for file in export_run(trained, kind, out, batch=batch, int8=int8):
        print(file)
