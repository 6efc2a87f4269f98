"""Semi-supervised object detection on Detectron2."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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


def load(run: str | Path, network: str | None = None, threshold: float | None = None) -> "Trained":
    """The detector in a run's folder. `threshold` defaults to the one with the best F1 in validation."""
    from cst_d2.inference.run import load_run  # PyTorch takes seconds to import, and may be absent

    return load_run(run, network, threshold)
