"""The calls that `cst_d2` exports. Each does what a command does, and raises `UserError` for a mistake.

A path may be a string or a `Path`, and may start with `~`. Each call imports what it needs when it runs, because
PyTorch takes seconds to load and may be absent.
"""

# `checked` reads these functions' signatures, whose annotations name classes that are imported only for type checkers.
from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cst_d2.utils.arguments import FLAG, NUMBER, PATH, PATHS, SETTINGS, TEXT, TEXTS, WHOLE_NUMBER, Kind, checked
from cst_d2.utils.console import logging_to_console
from cst_d2.utils.dotted import as_pairs
from cst_d2.utils.installation import need_detectron2

if TYPE_CHECKING:
    import torch
    from detectron2.config import CfgNode

    from cst_d2.inference.run import Trained

type PathLike = str | Path
type PathOrPaths = str | Path | Sequence[str | Path]

_RUN_OR_DETECTOR = Kind(
    "a run's folder, or what `cst_d2.load` gave", lambda value: PATH.accepts(value) or hasattr(value, "detect_batch")
)


def _path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _optional_path(path: PathLike | None) -> Path | None:
    return _path(path) if path else None


@checked(
    out=PATH,
    labeled=PATHS,
    unlabeled=PATHS,
    val=PATH,
    images=PATH,
    group=TEXT,
    method=TEXT,
    model=TEXT,
    preset=TEXT,
    minutes=NUMBER,
    labeled_count=WHOLE_NUMBER,
    init=PATH,
    empty_is_background=FLAG,
    empty_is_unlabeled=FLAG,
    seed=WHOLE_NUMBER,
    num_gpus=WHOLE_NUMBER,
    resume=FLAG,
    settings=SETTINGS,
)
def train(
    *,
    out: PathLike,
    labeled: PathOrPaths | None = None,
    unlabeled: PathOrPaths | None = None,
    val: PathLike | None = None,
    images: PathLike | None = None,
    group: str | None = None,
    method: str | None = None,
    model: str | None = None,
    preset: str | None = None,
    minutes: float | None = None,
    labeled_count: int | None = None,
    init: PathLike | None = None,
    empty_is_background: bool | None = None,
    empty_is_unlabeled: bool | None = None,
    seed: int | None = None,
    num_gpus: int = 1,
    resume: bool = False,
    settings: Mapping[str, Any] | Sequence[Any] | None = None,
) -> Path:
    """Checks the data, chooses settings for it and trains a detector, as `cst-d2 train` does.

    Args:
        out: The run's folder, which must be new or empty unless the run is resumed.
        labeled: Label files or data sets' folders, in any format. A new run needs at least one.
        unlabeled: Folders of images, or videos.
        val: The labels to validate on. By default they are the data's own split, or else a held-out fifth.
        images: The folder of the labelled images, if they are not in a usual place.
        group: A regular expression. Images whose paths give the same match are never split between training and
            validation.
        method: "cst", "ut" or "supervised". By default it is "cst" if there are unlabelled images.
        model: A name that `cst-d2 models` lists. By default it is "frozen_vit", or the model of `init`.
        preset: "small", "medium", "large", "accurate" or "paper". By default it is "small" on a CPU and "medium" on a
            GPU. Without `model`, "paper" trains "faster_rcnn".
        minutes: The time to fit the run to.
        labeled_count: For experiments, the number of images that keep their labels. The others count as unlabelled.
        init: What to start from: a run's folder, a checkpoint of ours, of Detectron2 or of mmdetection, or
            `timm://NAME`.
        empty_is_background: Whether every image without boxes shows no object.
        empty_is_unlabeled: Whether every image without boxes is one that is not labelled yet.
        seed: Decides the starting weights, the order of the images and the augmentation, but not which images
            are held out. By default it is 0.
        num_gpus: The number of GPUs, or of CPU processes if `settings` state MODEL.DEVICE cpu.
        resume: Whether to go on from the last checkpoint in `out`. The other arguments may then be left out.
        settings: Config keys with their values, as a mapping or as a list of keys and values in turn.

    Returns:
        The run's folder.
    """
    need_detectron2()
    from cst_d2.planning.options import TrainOptions
    from cst_d2.planning.pipeline import train_on_files

    options = TrainOptions(
        labeled=labeled,
        unlabeled=unlabeled,
        val=_optional_path(val),
        images=_optional_path(images),
        group=group,
        method=method,
        model=model,
        preset=preset,
        minutes=None if minutes is None else float(minutes),
        labeled_count=None if labeled_count is None else int(labeled_count),
        init=_path(init) if init and str(init).startswith("~") else init,  # it may be an address
        seed=None if seed is None else int(seed),
        empty_is_background=True if empty_is_background else None,
        empty_is_unlabeled=True if empty_is_unlabeled else None,
    )
    overrides = as_pairs(dict(settings)) if isinstance(settings, Mapping) else list(settings or ())
    with logging_to_console():
        train_on_files(options, _path(out), resume=resume, processes=num_gpus, overrides=overrides)
    return _path(out)


@checked(run=PATH, network=TEXT, threshold=NUMBER, tile=WHOLE_NUMBER, corners=FLAG)
def load(
    run: PathLike,
    network: str | None = None,
    threshold: float | None = None,
    device: str | torch.device | None = None,
    tile: int | None = None,
    *,
    corners: bool = False,
) -> Trained:
    """Opens the detector in a run's folder.

    Args:
        run: The folder of a run, or of `cst-d2 rounds`.
        network: "teacher1", "teacher2", "fused" or "supervised". By default it is the best in validation.
        threshold: One lowest score for all classes. By default each class has its own, set so that counts are right on
            average; they are the detector's `thresholds`.
        device: Such as "cpu" or "cuda:1". By default it is a GPU if there is one.
        tile: The side of a large image's tiles in its own pixels, or 0 to see every image whole. By default it is
            chosen for each image.
        corners: Whether SAM 2 corrects the boxes of the classes where that helps.

    Returns:
        A detector to call on an image, or on a list of images.
    """
    need_detectron2()
    from cst_d2.inference.run import load_run

    detector = load_run(_path(run), network, threshold, device, tile)
    if not corners:
        return detector
    from cst_d2.inference.snapping import Snapped

    return Snapped(detector)


@checked(run=_RUN_OR_DETECTOR, inputs=PATHS, out=PATH, formats=TEXTS, pictures=FLAG, fps=NUMBER)
def predict(
    run: PathLike | Trained,
    inputs: PathOrPaths,
    *,
    out: PathLike,
    formats: str | Sequence[str] = (),
    pictures: bool = True,
    fps: float | None = None,
) -> Path:
    """Detects objects in images and videos, and writes what `cst-d2 predict` writes.

    Args:
        run: A run's folder, or a detector that `load` gave.
        inputs: Images, videos, and folders of them.
        out: A new or empty folder.
        formats: Such as "coco", "yolo", "csv" or "counts". By default it is "coco" for images, and "csv" and "counts"
            for videos.
        pictures: Whether to draw the boxes on copies of the images and videos.
        fps: The frames to look at in each second of video. By default all are.

    Returns:
        The folder `out`.
    """
    need_detectron2()
    from cst_d2.datasets.inputs import as_paths
    from cst_d2.outputs.predict import predict_files

    format_names = [formats] if isinstance(formats, str) else formats
    with logging_to_console():
        detector = load(run) if isinstance(run, str | Path) else run
        return predict_files(detector, as_paths(inputs), _path(out), format_names, pictures, fps)


@checked(run=PATH, data=PATH, split=TEXT, images=PATH, tile=WHOLE_NUMBER, corners=FLAG)
def evaluate(
    run: PathLike,
    data: PathLike,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    tile: int | None = None,
    corners: bool = False,
) -> dict[str, dict[str, Any]]:
    """Scores each of a run's networks on labelled data, as `cst-d2 eval` does.

    Args:
        run: A run's folder.
        data: A label file or a data set's folder, in any format.
        split: The split to score. By default it is `val`, if the data has splits.
        images: The images' folder, if they are not in a usual place.
        tile: As for `load`.
        corners: As for `load`.

    Returns:
        The figures of `cst-d2 eval --json`, by network. Those of the network that `predict` uses have `default`.
    """
    need_detectron2()
    from cst_d2.evaluation.rescore import score_run

    with logging_to_console():
        return score_run(_path(run), _path(data), split, _optional_path(images), tile, corners)


@checked(predictions=PATH, data=PATH, split=TEXT, images=PATH, threshold=NUMBER)
def score(
    predictions: PathLike,
    data: PathLike,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    threshold: float = 0.0,
) -> dict[str, Any]:
    """Scores a prediction file against labels, as `cst-d2 score` does. It needs no PyTorch.

    Args:
        predictions: The prediction file.
        data: A label file or a data set's folder, in any format.
        split: The split to score. By default it is `val`, if the data has splits.
        images: The images' folder, if they are not in a usual place.
        threshold: The lowest score that counts, except for AP.

    Returns:
        The figures of `cst-d2 score --json`.
    """
    from cst_d2.evaluation.score_file import score_file

    with logging_to_console():
        return score_file(_path(predictions), _path(data), split, _optional_path(images), threshold)


@checked(run=PATH, out=PATH, format=TEXT, network=TEXT, batch=FLAG, int8=FLAG)
def export_model(
    run: PathLike,
    *,
    out: PathLike,
    format: str = "onnx",
    network: str | None = None,
    batch: bool = False,
    int8: bool = False,
) -> list[Path]:
    """Writes a run's network in a form that works without this package, as `cst-d2 export` does.

    Args:
        run: A run's folder.
        out: A new file for "onnx", or a new folder for "detectron2".
        format: "onnx" or "detectron2".
        network: By default it is the one that `predict` uses. For `cst-d2 rounds`, it names a member.
        batch: For "onnx", whether the file takes several images of one size at once.
        int8: For "onnx", whether the weights have eight bits, which makes the file small and quick. It needs ONNX
            Runtime.

    Returns:
        The files that were written.
    """
    need_detectron2()
    from cst_d2.export.run import export_run, load_for_export

    with logging_to_console():
        trained = load_for_export(_path(run), network, format)
        return export_run(trained, format, _path(out), batch=batch, int8=int8)


@checked(images=PATHS, count=WHOLE_NUMBER, out=PATH, run=PATH, candidates=WHOLE_NUMBER)
def suggest(
    images: PathOrPaths, *, count: int, out: PathLike, run: PathLike | None = None, candidates: int | None = None
) -> list[Path]:
    """Chooses the next images to label and writes them for Label Studio and CVAT, as `cst-d2 suggest` does.

    Args:
        images: Images, videos, and folders of them.
        count: How many images to choose.
        out: A new or empty folder.
        run: The latest run. Its images are left out, and its boxes are the start for labelling.
        candidates: Of a larger pool, a random sample of this size is compared. By default it is 2,000, or five times
            `count`.

    Returns:
        The chosen images, the best first.
    """
    need_detectron2()
    from cst_d2.datasets.inputs import as_paths
    from cst_d2.suggesting.suggest import suggest_files

    with logging_to_console():
        return suggest_files(as_paths(images), count, _path(out), _optional_path(run), candidates)


def add_cst_config(cfg: CfgNode) -> None:
    """Adds this project's keys to a Detectron2 config, and registers its models for `build_model`."""
    import cst_d2.config.files  # which quiets Detectron2's downloader
    import cst_d2.modeling.build
    import cst_d2.semisup.cycle  # noqa: F401
    from cst_d2.config import defaults

    defaults.add_cst_config(cfg)
