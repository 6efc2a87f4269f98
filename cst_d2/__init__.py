"""Semi-supervised object detection on Detectron2."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from detectron2.config import CfgNode

    from cst_d2.engine.trainer import CycleTrainer as CycleTrainer
    from cst_d2.inference.run import Trained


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

    overrides = as_pairs(dict(settings)) if isinstance(settings, Mapping) else list(settings)
    with logging_to_console():
        train_on_files(Request(**options), Path(out), resume=resume, processes=num_gpus, overrides=overrides)
    return Path(out)


def load(
    run: str | Path,
    network: str | None = None,
    threshold: float | None = None,
    device: "str | torch.device | None" = None,
) -> "Trained":
    """The detector in a run's folder. Call it on an image, or on a list of images.

    By default it is the run's best network, at the threshold with the best F1 in validation, on a GPU if there is one.
    """
    from cst_d2.inference.run import load_run  # PyTorch takes seconds to import, and may be absent

    return load_run(run, network, threshold, device)


def suggest(
    images: str | Path | Sequence[str | Path],
    *,
    count: int,
    out: str | Path,
    run: str | Path | None = None,
    candidates: int | None = None,
) -> list[Path]:
    """Choose the next images to label as `cst-d2 suggest` does, and return them, best first."""
    from cst_d2.data.given import as_paths
    from cst_d2.suggesting.suggest import suggest_files
    from cst_d2.utils.console import logging_to_console

    with logging_to_console():
        return suggest_files(as_paths(images), count, Path(out), Path(run) if run else None, candidates)


def add_cst_config(cfg: "CfgNode") -> None:
    """Add this project's keys to a Detectron2 config, and register its models for `build_model`."""
    from cst_d2.config import defaults, files  # noqa: F401  (`files` quiets Detectron2's downloader)
    from cst_d2.semisup import cycle  # noqa: F401

    defaults.add_cst_config(cfg)


def __getattr__(name: str) -> Any:
    if name != "CycleTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cst_d2.engine.trainer import CycleTrainer

    return CycleTrainer
