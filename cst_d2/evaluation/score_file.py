"""`cst-d2 score`: a prediction file against labels."""

import logging
from pathlib import Path
from typing import Any

from cst_d2.datasets.listing import read_listing
from cst_d2.datasets.review import without_model_labels
from cst_d2.ensemble.joining import place
from cst_d2.ensemble.prediction_files import Predictions, read_predictions
from cst_d2.evaluation.scores import at_threshold, require_scorable, score_boxes
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import collector_paused

logger = logging.getLogger(__name__)
_HIGHEST_USUAL_FLOOR = 0.06  # for AP, detectors keep their boxes down to a score of 0.05 or less


@collector_paused()
def score_file(
    path: Path,
    data: Path,
    split: str | None = None,
    images: Path | None = None,
    threshold: float = 0.0,
    *,
    warn: bool = True,
) -> dict[str, Any]:
    """Scores the boxes of a prediction file against labels.

    Args:
        path: The prediction file.
        data: The labels.
        split: The split of `data`. By default it is val, if there are splits.
        images: The folder with the images, if they are not in a usual place.
        threshold: The lowest score that counts for precision, recall, F1, mIoU and mF1. AP takes every box.
        warn: Whether to log the `AP_note`. A caller that shows it need not.

    Returns:
        The figures by name. If the file lacks the boxes with low scores, `cut_at` is the score at which it ends, and
        `AP_note` says how to get the full AP.
    """
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a prediction file, or score a run with `cst-d2 eval`.")
    predictions = read_predictions(path)
    listing = read_listing(data, split, images)
    truth = without_model_labels(listing.dataset)
    require_scorable(truth, truth.classes)

    placed = zip(listing.dataset.samples, place(predictions, listing), strict=True)
    detections = [image_detections for sample, image_detections in placed if not sample.is_model_labelled]
    kept = [image_detections.above(threshold) for image_detections in detections]
    figures = at_threshold(score_boxes(truth, detections, kept), truth, kept, threshold)
    figures["boxes"] = sum(map(len, detections))

    cut = _cut_score(predictions)
    if cut:
        figures["cut_at"] = cut
        figures["AP_note"] = (
            f"{path.name} has no boxes under a score of {cut:.3g}. AP counts those too, so a file that was cut at a "
            "threshold gets less than its model's AP. `cst-d2 eval RUN --data DATA` gives the full figure, and so "
            "does scoring the output of `cst-d2 predict --threshold 0`."
        )
        if warn:
            logger.warning("%s", figures["AP_note"])
    return figures


def _cut_score(predictions: Predictions) -> float:
    """Returns the score under which boxes were left out, as the file states it or as its boxes show; or else 0."""
    if predictions.threshold is not None:
        return predictions.threshold
    scores = [image.detections.scores for image in predictions.images if len(image.detections)]
    lowest_score = min((float(image_scores.min()) for image_scores in scores), default=0.0)
    return lowest_score if lowest_score > _HIGHEST_USUAL_FLOOR else 0.0
