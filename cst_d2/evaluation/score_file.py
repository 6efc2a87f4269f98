"""`cst-d2 score`: a prediction file against labels."""

from pathlib import Path
from typing import Any

from cst_d2.datasets.listing import read_listing
from cst_d2.ensemble.joining import place
from cst_d2.ensemble.prediction_files import read_predictions
from cst_d2.evaluation.scores import at_threshold, require_scorable, score_boxes
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import collector_paused


@collector_paused()
def score_file(
    path: Path, data: Path, split: str | None = None, images: Path | None = None, threshold: float = 0.0
) -> dict[str, Any]:
    """`threshold` is for precision, recall, F1, mIoU and mF1; AP takes every box."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a prediction file, or score a run with `cst-d2 eval`.")
    predictions, listing = read_predictions(path), read_listing(data, split, images)
    require_scorable(listing.dataset, listing.dataset.classes)
    detections = place(predictions, listing)
    kept = [found.above(threshold) for found in detections]
    figures = at_threshold(score_boxes(listing.dataset, detections, kept), listing.dataset, kept, threshold)
    return figures | {"boxes": sum(map(len, detections))}
