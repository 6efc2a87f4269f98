"""The `cst-d2` command. Each command imports what it needs, so that help is instant and needs no Detectron2."""

import json
import sys
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cst_d2.console import logging_to_console
from cst_d2.errors import UserError, exit_on_user_error

app = typer.Typer(
    help="Train object detectors from a few labelled images and many unlabelled ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Method = Enum("Method", {name: name for name in ("cst", "ut", "supervised")})  # type: ignore[misc]
_MODELS = (
    *("faster_rcnn", "gfl", "tood", "cascade", "cascade_mask", "htc"),
    *("gfl_r101", "tood_r101", "cascade_hrnet", "cascade_mask_hrnet", "htc_hrnet", "htc_x101"),
)
Model = Enum("Model", {name: name for name in _MODELS})  # type: ignore[misc]
Preset = Enum("Preset", {name: name for name in ("small", "medium", "paper")})  # type: ignore[misc]
Labels = Enum("Labels", {name: name for name in ("coco", "yolo", "csv")})  # type: ignore[misc]
Export = Enum("Export", {name: name for name in ("detectron2", "onnx")})  # type: ignore[misc]
TableFormat = Enum("TableFormat", {name: name for name in ("markdown", "csv", "latex")})  # type: ignore[misc]
FusionPreset = Enum("FusionPreset", {"eggs": "eggs"})
PredictionFormat = Enum("PredictionFormat", {name: name for name in ("coco", "challenge", "labels")})  # type: ignore[misc]

_DATA = "A COCO JSON file, a YOLO data.yaml, or a VOC or LabelMe folder."
Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
Images = Annotated[Path | None, Option(help="The images' folder, if it is not in a usual place.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]
KeyValues = Annotated[list[str] | None, Argument(metavar="[KEY VALUE]...", help="Config keys to set.")]
Processes = Annotated[int, Option(min=1, help="Without a GPU, as many CPU processes.")]
ScoredSplit = Annotated[str | None, Option(help="By default val, if the data has splits.")]
OutFile = Annotated[Path, Option(metavar="FILE", help="A new JSON file.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")]
Seed = Annotated[int, Option(min=0, help="Decides the starting weights, the data order and any draw of images.")]


def _need_detectron2() -> None:
    if find_spec("detectron2") is None:
        raise UserError("This needs Detectron2: run `cst-d2 setup DIR` once, then use DIR/bin/cst-d2.")


@app.command()
def setup(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Build an environment that has Detectron2 and this package."""
    from cst_d2.environment import build_environment

    build_environment(folder)
    print(f"Ready. Try: {folder.resolve() / 'bin' / 'cst-d2'} demo")


@app.command()
def demo(
    out: Annotated[Path | None, Option(metavar="RUN", help="By default a new folder in output/.")] = None,
    seed: Seed = 0,
) -> None:
    """Train on generated images, in a few minutes on a CPU."""
    _need_detectron2()
    from cst_d2.engine.demo import run_demo

    run_demo(out, seed)


@app.command()
def check(
    data: Annotated[Path, Argument(metavar="DATA", help=_DATA)],
    split: Annotated[str | None, Option(help="One split; by default all.")] = None,
    images: Images = None,
    as_json: AsJson = False,
) -> None:
    """Count images and boxes, and list every problem."""
    from cst_d2.data.check import check_data, format_summary

    summary = check_data(data, split=split, images=images)
    print(json.dumps(summary, indent=2) if as_json else format_summary(summary))


@app.command()
def train(
    labeled: Annotated[Path, Option(metavar="DATA", help=_DATA)],
    out: Annotated[Path, Option(metavar="RUN", help="A new or empty folder.")],
    settings: KeyValues = None,
    unlabeled: Annotated[Path | None, Option(help="A folder of images.")] = None,
    val: Annotated[Path | None, Option(metavar="DATA", help="By default the data's own, or a held-out fifth.")] = None,
    images: Images = None,
    method: Annotated[Method | None, Option(help="By default cst; supervised if nothing is unlabelled.")] = None,
    model: Annotated[Model | None, Option(metavar="NAME", help="See `models`. By default faster_rcnn.")] = None,
    preset: Annotated[Preset | None, Option(help="By default small on a CPU and medium on a GPU.")] = None,
    labeled_count: Annotated[int | None, Option(min=1, help="Keep the labels of this many images only.")] = None,
    init: Annotated[str | None, Option(metavar="CHECKPOINT", help="A detector or a run to start from.")] = None,
    empty_is_background: Annotated[
        bool, Option("--empty-is-background", help="Trust that every image without boxes shows no object.")
    ] = False,
    seed: Seed = 0,
    num_gpus: Processes = 1,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint, if any.")] = False,
) -> None:
    """Check the data, choose settings for it, and train."""
    _need_detectron2()
    from cst_d2.engine.own_data import train_on_files
    from cst_d2.engine.request import Request

    request = Request(
        labeled=labeled,
        unlabeled=unlabeled,
        val=val,
        images=images,
        method=method.value if method else None,
        model=model.value if model else None,
        preset=preset.value if preset else None,
        labeled_count=labeled_count,
        init=init,
        seed=seed,
        empty_is_background=empty_is_background,
    )
    train_on_files(request, out, resume=resume, processes=num_gpus, overrides=settings or [])


@app.command("eval")
def evaluate(
    run: Run,
    data: Annotated[Path, Option("--data", metavar="DATA", help=_DATA)],
    split: ScoredSplit = None,
    images: Images = None,
    as_json: AsJson = False,
) -> None:
    """Score a run's teachers and their fusion on labelled data."""
    _need_detectron2()
    from cst_d2.evaluation.rescore import score_run
    from cst_d2.evaluation.scores import format_results

    results = score_run(run, data, split, images)
    print(json.dumps(results, indent=2) if as_json else format_results(results))


@app.command()
def predict(
    run: Run,
    inputs: Annotated[list[Path], Argument(metavar="IMAGES...", help="Files and folders.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    formats: Annotated[list[Labels] | None, Option("--format", help="By default coco. May be repeated.")] = None,
    network: Annotated[str | None, Option(help="teacher1, teacher2 or fused; of rounds, fused or a member.")] = None,
    threshold: Annotated[float | None, Option(help="By default the one with the best F1 in validation.")] = None,
    pictures: Annotated[bool, Option(help="Draw the boxes on copies of the images.")] = True,
) -> None:
    """Detect objects in images."""
    _need_detectron2()
    from cst_d2.inference.predict import predict_files
    from cst_d2.inference.run import load_run

    names = [choice.value for choice in formats] if formats else ["coco"]
    predict_files(load_run(run, network, threshold), inputs, out, names, pictures)


@app.command()
def export(
    run: Run,
    kind: Annotated[Export, Option("--format")],
    out: Annotated[Path, Option(help="A new folder for detectron2, a new file for onnx.")],
    network: Annotated[str | None, Option(help="teacher1 (default) or teacher2. Of rounds: a member.")] = None,
) -> None:
    """Write one teacher in a form that works without this package."""
    _need_detectron2()
    from cst_d2.inference.export import export_run
    from cst_d2.inference.run import load_run

    print(*export_run(load_run(run, network), kind.value, out), sep="\n")


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...")],
    out: Annotated[Path | None, Option(metavar="FILE", help="By default RUN/report.html, or comparison.html.")] = None,
) -> None:
    """Write one HTML page about a run, or one that compares several."""
    from cst_d2.evaluation.report import write_report

    print(write_report(runs, out))


@app.command()
def tables(
    runs: Annotated[list[Path] | None, Argument(metavar="RUN...", help="Runs, or folders that hold runs.")] = None,
    table: Annotated[list[int] | None, Option(min=1, max=6, help="By default all six. May be repeated.")] = None,
    kind: Annotated[TableFormat, Option("--format")] = TableFormat.markdown,  # type: ignore[attr-defined]
    commands: Annotated[bool, Option("--commands", help="Print the commands that make the runs instead.")] = False,
    seeds: Annotated[int | None, Option(min=1, help="With --commands. By default as many as the paper has.")] = None,
    num_gpus: Annotated[int, Option(min=1, help="With --commands.")] = 8,
) -> None:
    """Print the paper's Tables 1 to 6, with your runs' figures beside the paper's."""
    _need_detectron2()
    from cst_d2.evaluation.tables.commands import launch_commands
    from cst_d2.evaluation.tables.filling import fill_tables
    from cst_d2.evaluation.tables.formats import FORMATS
    from cst_d2.evaluation.tables.paper import TABLES

    if bool(runs) == commands:
        raise UserError("Give either the runs' folders, or --commands for the commands that make them.")
    numbers = table or list(TABLES)
    lines = FORMATS[kind.value](*fill_tables(runs, numbers)) if runs else launch_commands(numbers, seeds, num_gpus)
    print(*lines, sep="\n")


@app.command()
def models(as_json: AsJson = False) -> None:
    """List the detectors that --model takes, with their sizes."""
    _need_detectron2()
    from cst_d2.engine.models import describe_model

    rows = {name: describe_model(name) for name in _MODELS}
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    print(f"{'--model':<20}{'parameters':>12}{'GFLOPs':>9}  masks  size")
    for name, row in rows.items():
        masks = "yes" if row["masks"] else "no"
        print(f"{name:<20}{row['parameters']:>12,}{row['gflops']:>9.1f}  {masks:<5}  {row['size']}")
    print("Trainable parameters with 11 classes; billions of multiply-accumulates at 1280×800.")


@app.command()
def masks(
    data: Annotated[Path, Argument(metavar="DATA", help=_DATA)],
    out: OutFile,
    model: Annotated[str | None, Option(help="Another SAM 2 than tiny, by hub name or folder; or ellipse.")] = None,
    split: Annotated[str | None, Option(help="By default train, if the data has splits.")] = None,
    images: Images = None,
    overwrite: Overwrite = False,
) -> None:
    """Give every box a mask, and write COCO JSON. Run it again to go on after a stop."""
    _need_detectron2()
    from cst_d2.inference.pseudo_masks import write_masks
    from cst_d2.inference.segmenters import DEFAULT_MODEL

    write_masks(data, out, model or DEFAULT_MODEL, split=split, images=images, overwrite=overwrite)


@app.command()
def fuse(
    inputs: Annotated[list[Path], Argument(metavar="PREDICTIONS...", help="Prediction files, or runs' folders.")],
    out: OutFile,
    preset: Annotated[FusionPreset | None, Option(help="The egg paper's submitted settings.")] = None,
    weight: Annotated[list[float] | None, Option(help="Once for each input, in their order.")] = None,
    iou: Annotated[float | None, Option(help="Boxes of a class that overlap by more are averaged. [0.6]")] = None,
    min_score: Annotated[float | None, Option(help="An input's boxes below this are left out. [0]")] = None,
    abstain_below: Annotated[float | None, Option(help="An input with no box above this has no say there. [0]")] = None,
    threshold: Annotated[float | None, Option(help="The lowest fused score that is kept. [0]")] = None,
    prune_iou: Annotated[float | None, Option(help="Of boxes that overlap by more, the best stays. [1]")] = None,
    fill_empty: Annotated[bool | None, Option(help="Give an image left empty the best box of any input.")] = None,
    fallback: Annotated[Path | None, Option(help="The one input that fills empty images.")] = None,
    kind: Annotated[PredictionFormat | None, Option("--format", help="By default that of the first input.")] = None,
    data: Annotated[Path | None, Option("--data", metavar="DATA", help="Labels that say what the ids mean.")] = None,
    split: ScoredSplit = None,
    images: Annotated[Path | None, Option(help="The images of --data, or without it those that runs predict.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Fuse several models' boxes into one prediction file."""
    from cst_d2.inference.fuse_files import choose_ensemble, fuse_files

    if any(path.is_dir() for path in inputs):
        _need_detectron2()
    ensemble = choose_ensemble(
        inputs,
        preset.value if preset else None,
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
        inputs,
        out,
        ensemble,
        kind=kind.value if kind else None,
        data=data,
        split=split,
        images=images,
        overwrite=overwrite,
    )


@app.command()
def score(
    predictions: Annotated[Path, Argument(metavar="PREDICTIONS", help="A prediction file.")],
    data: Annotated[Path, Option("--data", metavar="DATA", help=_DATA)],
    threshold: Annotated[float, Option(min=0, max=1, help="The lowest score that counts for mIoU and mF1.")] = 0.0,
    split: ScoredSplit = None,
    images: Images = None,
    as_json: AsJson = False,
) -> None:
    """Score a prediction file: AP, mIoU and mF1."""
    from cst_d2.evaluation.score_file import score_file
    from cst_d2.evaluation.scores import format_results

    figures = score_file(predictions, data, split, images, threshold)
    print(json.dumps(figures, indent=2) if as_json else format_results({predictions.name: figures}, "file"))


@app.command()
def rounds(
    config_file: Annotated[Path, Option(metavar="FILE", help="Such as configs/quick/rounds.yaml.")],
    out: Annotated[Path, Option(metavar="RUN", help="A new folder, or one to go on with.")],
    settings: KeyValues = None,
    num_gpus: Processes = 1,
    _resume: Annotated[bool, Option("--resume", help="Changes nothing: rounds always go on where they were.")] = False,
) -> None:
    """Train an ensemble, let it label the unlabelled images, fine-tune, and repeat."""
    _need_detectron2()
    from cst_d2.rounds.pipeline import run_rounds
    from cst_d2.rounds.settings import load_settings

    run_rounds(load_settings(config_file, settings or []), out, num_gpus)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names that the terminal lacks
    with exit_on_user_error(), logging_to_console():
        app()
