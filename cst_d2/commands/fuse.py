"""`cst-d2 fuse`: fuses the boxes of several models."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from cst_d2.commands.options import OutFile, Overwrite, ScoredSplit
from cst_d2.utils.installation import need_detectron2

PredictionFormat = Literal["coco", "challenge", "labels"]
_ABSTAIN_HELP = "In an image where an input has no box above this score, it has no say. By default 0."
_PRUNE_HELP = "Of fused boxes that overlap by more, only the best stays. By default 1, which keeps all."


def command(
    inputs: Annotated[list[Path], Argument(metavar="PREDICTIONS...", help="Prediction files, or runs' folders.")],
    out: OutFile,
    preset: Annotated[Literal["eggs"] | None, Option(help="The egg paper's submitted settings.")] = None,
    weight: Annotated[list[float] | None, Option(help="Once for each input, in their order.")] = None,
    iou: Annotated[float | None, Option(help="Boxes of a class that overlap more are fused. By default 0.6.")] = None,
    min_score: Annotated[float | None, Option(help="An input's boxes below this are left out. By default 0.")] = None,
    abstain_below: Annotated[float | None, Option(help=_ABSTAIN_HELP)] = None,
    threshold: Annotated[float | None, Option(help="The lowest fused score that is kept. By default 0.")] = None,
    prune_iou: Annotated[float | None, Option(help=_PRUNE_HELP)] = None,
    fill_empty: Annotated[bool | None, Option(help="Give an image left empty the best box of any input.")] = None,
    fallback: Annotated[Path | None, Option(help="The one input that fills empty images.")] = None,
    file_format: Annotated[PredictionFormat | None, Option("--format", help="By default the first input's.")] = None,
    data: Annotated[Path | None, Option("--data", metavar="DATA", help="Labels that say what the ids mean.")] = None,
    split: ScoredSplit = None,
    images: Annotated[Path | None, Option(help="The images of --data, or without it those that runs predict.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Fuse several models' boxes into one prediction file."""
    from cst_d2.inference.fuse_files import choose_ensemble, fuse_files

    if any(path.is_dir() for path in inputs):
        need_detectron2()
    ensemble = choose_ensemble(
        inputs,
        preset,
        fallback,
        weights=weight or None,
        iou=iou,
        min_score=min_score,
        abstain_below=abstain_below,
        threshold=threshold,
        prune_iou=prune_iou,
        fill_empty=fill_empty,
    )
    fuse_files(
        inputs, out, ensemble, file_format=file_format, data=data, split=split, images=images, overwrite=overwrite
    )
