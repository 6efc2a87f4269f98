"""Semi-supervised object detection on Detectron2."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cst_d2.inference.run import Trained


def load(run: str | Path, network: str | None = None, threshold: float | None = None) -> "Trained":
    """The detector in a run's folder. `threshold` defaults to the one with the best F1 in validation."""
    from cst_d2.inference.run import load_run  # PyTorch takes seconds to import, and may be absent

    return load_run(run, network, threshold)
