"""Semi-supervised object detection on Detectron2."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cst_d2.inference.run import TrainedRun


def load(run: str | Path, network: str = "teacher1", threshold: float | None = None) -> "TrainedRun":
    """The detector in a run's folder. `threshold` defaults to the one with the best F1 in validation."""
    from cst_d2.inference.run import TrainedRun  # PyTorch takes seconds to import, and may be absent

    return TrainedRun(run, network, threshold)
