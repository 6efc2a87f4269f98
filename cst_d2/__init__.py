"""Semi-supervised object detection on Detectron2."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cst_d2 import compat

if TYPE_CHECKING:
    import torch
    from detectron2.config import CfgNode

    from cst_d2.engine.trainer import CycleTrainer as CycleTrainer
    from cst_d2.inference.run import Trained

compat.install()


def _path(given: str | Path) -> Path:
    """No shell has expanded a ~ in it."""
    return Path(given).expanduser()


def train(
    *,
    out: str | Path,
    num_gpus: int = 1,
    resume: bool = False,
    settings: Mapping[str, Any] | Sequence[Any] = (),
    **options: Any,
) -> Path:
    """Train as `cst-d2 train` does, and return the run's folder.

    `options` are the command's others: `labeled` and `unlabeled`, each a path or a list of paths, and `val`, `images`,
    `method`, `model`, `preset`, `minutes`, `labeled_count`, `init`, `empty_is_background` and `seed`. `settings` maps
    config keys to values, or lists keys and values in turn. A mistake raises `cst_d2.utils.errors.UserError`.
    """
    from cst_d2.planning.own_data import train_on_files
    from cst_d2.planning.request import Request
    from cst_d2.utils.console import logging_to_console
    from cst_d2.utils.dotted import as_pairs

    if str(options.get("init")).startswith("~"):
        options["init"] = _path(options["init"])
    overrides = as_pairs(dict(settings)) if isinstance(settings, Mapping) else list(settings)
    with logging_to_console():
        train_on_files(Request(**options), _path(out), resume=resume, processes=num_gpus, overrides=overrides)
    return _path(out)


def load(
    run: str | Path,
    network: str | None = None,
    threshold: float | None = None,
    device: str | torch.device | None = None,
    tile: int | None = None,
    *,
    corners: bool = False,
) -> Trained:
    """The detector in a run's folder. Call it on an image, or on a list of images.

    By default it is the run's best network, at the threshold with the best F1 in validation, on a GPU if there is one.
    `tile` fixes the side of a large image's tiles, in its own pixels; 0 sees every image whole.
    With `corners`, SAM 2 corrects the boxes of the classes where that helps.
    """
    from cst_d2.inference.run import load_run  # PyTorch takes seconds to import, and may be absent

    detector = load_run(_path(run), network, threshold, device, tile)
    if not corners:
        return detector
    from cst_d2.inference.snapping import Snapped

    return Snapped(detector)


def predict(
    run: str | Path | Trained,
    inputs: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    formats: str | Sequence[str] = (),
    pictures: bool = True,
    fps: float | None = None,
) -> Path:
    """Write what `cst-d2 predict` writes, and return that folder. `run` is a run's folder, or what `load` gave."""
    from cst_d2.datasets.given import as_paths
    from cst_d2.outputs.predict import predict_files
    from cst_d2.utils.console import logging_to_console

    with logging_to_console():
        detector = load(run) if isinstance(run, str | Path) else run
        names = [formats] if isinstance(formats, str) else formats
        return predict_files(detector, as_paths(inputs), _path(out), names, pictures, fps)


def evaluate(
    run: str | Path,
    data: str | Path,
    *,
    split: str | None = None,
    images: str | Path | None = None,
    tile: int | None = None,
    corners: bool = False,
) -> dict[str, dict[str, Any]]:
    """The figures of `cst-d2 eval --json`, by network. The one that `predict` uses has `default`."""
    from cst_d2.evaluation.rescore import score_run
    from cst_d2.utils.console import logging_to_console

    with logging_to_console():
        return score_run(_path(run), _path(data), split, _path(images) if images else None, tile, corners)


def score(
    predictions: str | Path,
    data: str | Path,
    *,
    split: str | None = None,
    images: str | Path | None = None,
    threshold: float = 0.0,
) -> dict[str, Any]:
    """The figures of `cst-d2 score --json`, for a prediction file. It needs no PyTorch."""
    from cst_d2.evaluation.score_file import score_file
    from cst_d2.utils.console import logging_to_console

    with logging_to_console():
        return score_file(_path(predictions), _path(data), split, _path(images) if images else None, threshold)


def export_model(
    run: str | Path, *, out: str | Path, format: str = "onnx", network: str | None = None, batch: bool = False
) -> list[Path]:
    """Export as `cst-d2 export` does, and return the files. `format` is onnx or detectron2."""
    from cst_d2.export.run import export_run, load_for_export
    from cst_d2.utils.console import logging_to_console

    with logging_to_console():
        return export_run(load_for_export(_path(run), network, format), format, _path(out), batch=batch)


def suggest(
    images: str | Path | Sequence[str | Path],
    *,
    count: int,
    out: str | Path,
    run: str | Path | None = None,
    candidates: int | None = None,
) -> list[Path]:
    """Choose the next images to label as `cst-d2 suggest` does, and return them, best first."""
    from cst_d2.datasets.given import as_paths
    from cst_d2.suggesting.suggest import suggest_files
    from cst_d2.utils.console import logging_to_console

    with logging_to_console():
        return suggest_files(as_paths(images), count, _path(out), _path(run) if run else None, candidates)


def add_cst_config(cfg: CfgNode) -> None:
    """Add this project's keys to a Detectron2 config, and register its models for `build_model`."""
    from cst_d2.config import defaults, files  # noqa: F401  (`files` quiets Detectron2's downloader)
    from cst_d2.semisup import cycle  # noqa: F401

    defaults.add_cst_config(cfg)


def __getattr__(name: str) -> Any:
    if name != "CycleTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cst_d2.engine.trainer import CycleTrainer

    return CycleTrainer
