"""All figures for one network, and their table."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from cst_d2.evaluation.coco import coco_ap, mask_ap
from cst_d2.evaluation.matching import best_f1, macro_f1, mean_iou, precision_recall_f1
from cst_d2.evaluation.voc import voc_ap50
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError

Results = dict[str, dict[str, Any]]
"""By network (`teacher1`, `teacher2`, `fused`), then by metric."""
_LEGEND = {
    "VOC_AP50": "VOC_AP50 is Pascal VOC's own metric.",
    "recall": "Precision, recall and F1 are at IoU 0.5, for the boxes whose scores reach the threshold.",
    "mIoU": "mIoU is this project's own, not the egg challenge's.",
}


def require_scorable(dataset: Dataset, classes: Sequence[str]) -> None:
    if dataset.classes != list(classes):
        raise UserError(f"{dataset.name} has the classes {dataset.classes}, but the model has {list(classes)}.")
    if not any(sample.objects for sample in dataset.samples):
        raise UserError(f"{dataset.name} has no labelled box to score against.")


def score(dataset: Dataset, detections: Sequence[Detections]) -> dict[str, Any]:
    """AP over all the `detections` of each sample, the best F1, and the score threshold that gives it."""
    figures = coco_ap(dataset.samples, detections, dataset.classes)
    figures |= mask_ap(dataset.samples, detections, len(dataset.classes))
    if dataset.voc_year:
        figures["VOC_AP50"] = voc_ap50(dataset.samples, detections, eleven_point=dataset.voc_year == 2007)
    figures["F1"], figures["threshold"] = best_f1(dataset.samples, detections)
    return figures | {"dataset": dataset.name, "images": len(dataset.samples)}


def score_boxes(dataset: Dataset, detections: Sequence[Detections], kept: Sequence[Detections]) -> dict[str, Any]:
    """`score`, and the egg challenge's two figures for the detections that a threshold has `kept`."""
    samples, figures = dataset.samples, score(dataset, detections)
    return figures | {"mIoU": mean_iou(samples, kept), "mF1": macro_f1(samples, kept, len(dataset.classes))}


def at_threshold(
    figures: dict[str, Any], dataset: Dataset, kept: Sequence[Detections], threshold: float
) -> dict[str, Any]:
    """`figures` with the precision, recall and F1 of what a given `threshold` has `kept`. The tuned F1 is renamed."""
    tuned = {"tuned_F1": figures["F1"], "tuned_threshold": figures["threshold"]}
    return figures | precision_recall_f1(dataset.samples, kept) | {"threshold": threshold} | tuned


def format_results(results: Results, heading: str = "network") -> str:
    """A text table with a row for each entry of `results`, and a legend."""
    present = {key for figures in results.values() for key in figures}
    digits = dict.fromkeys(("AP", "AP50", "AP75", "APs", "APm", "APl", "VOC_AP50", "mask_AP", "mask_AP50"), ".2f")
    digits |= dict.fromkeys(("threshold", "precision", "recall", "F1") if "recall" in present else (), ".3f")
    columns = {key: form for key, form in (digits | {"mIoU": ".3f", "mF1": ".3f"}).items() if key in present}
    rows = [[name, *map(figures.get, columns)] for name, figures in results.items()]
    style = {"floatfmt": ["", *columns.values()], "colalign": ["left", *["right"] * len(columns)], "missingval": "–"}
    legend = ["AP is COCO-style.", *(text for key, text in _LEGEND.items() if key in present)]
    legend += [f"`predict` uses {name}." for name, figures in results.items() if figures.get("default")]
    return f"{tabulate(rows, [heading, *columns], 'plain', disable_numparse=[0], **style)}\n{' '.join(legend)}"
