"""`cst-d2 train`: the command line of `cst_d2.train`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Option

import cst_d2
from cst_d2.commands.options import DATA_HELP, SEED, Images, KeyValues, Processes
from cst_d2.config.models import METHOD_NAMES, MODELS, PRESET_NAMES

Method = Enum("Method", {name: name for name in METHOD_NAMES})  # type: ignore[misc]
Model = Enum("Model", {name: name for name in MODELS})  # type: ignore[misc]
Preset = Enum("Preset", {name: name for name in PRESET_NAMES})  # type: ignore[misc]
_GROUP_HELP = "Images whose paths give the same match are never split between training and validation."
_PRESET_HELP = "By default small on a CPU and medium on a GPU. Without --model, paper trains faster_rcnn."
_INIT_HELP = "What to start from: a run, a checkpoint of ours, of Detectron2 or of mmdetection, or timm://NAME."


def command(
    out: Annotated[Path, Option(metavar="RUN", help="A new or empty folder.")],
    settings: KeyValues = None,
    labeled: Annotated[list[Path] | None, Option(metavar="DATA", help=f"{DATA_HELP} May be repeated.")] = None,
    unlabeled: Annotated[list[Path] | None, Option(help="A folder of images. May be repeated.")] = None,
    val: Annotated[Path | None, Option(metavar="DATA", help="By default the data's own, or a held-out fifth.")] = None,
    images: Images = None,
    group: Annotated[str | None, Option(metavar="REGEX", help=_GROUP_HELP)] = None,
    method: Annotated[Method | None, Option(help="By default cst; supervised if nothing is unlabelled.")] = None,
    model: Annotated[Model | None, Option(metavar="NAME", help="See `models`. By default frozen_vit.")] = None,
    preset: Annotated[Preset | None, Option(help=_PRESET_HELP)] = None,
    minutes: Annotated[float | None, Option(min=0, metavar="N", help="Train for about this long.")] = None,
    labeled_count: Annotated[int | None, Option(min=1, help="Keep the labels of this many images only.")] = None,
    init: Annotated[str | None, Option(metavar="CHECKPOINT", help=_INIT_HELP)] = None,
    empty_is_background: Annotated[
        bool, Option("--empty-is-background", help="Trust that every image without boxes shows no object.")
    ] = False,
    empty_is_unlabeled: Annotated[
        bool, Option("--empty-is-unlabeled", help="Take every image without boxes for one that is not labelled yet.")
    ] = False,
    seed: Annotated[int | None, SEED] = None,
    num_gpus: Processes = 1,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint; --out is enough.")] = False,
) -> None:
    """Check the data, choose settings for it, and train."""
    cst_d2.train(
        out=out,
        labeled=labeled,
        unlabeled=unlabeled,
        val=val,
        images=images,
        group=group,
        method=method.value if method else None,
        model=model.value if model else None,
        preset=preset.value if preset else None,
        minutes=minutes,
        labeled_count=labeled_count,
        init=init,
        seed=seed,
        empty_is_background=empty_is_background,
        empty_is_unlabeled=empty_is_unlabeled,
        num_gpus=num_gpus,
        resume=resume,
        settings=settings,
    )
