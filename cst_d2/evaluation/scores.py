"""All figures for one network, and their table."""

from collections.abc import Sequence
from typing import Any

from cst_d2.evaluation.coco import coco_ap, mask_ap
from cst_d2.evaluation.matching import best_f1, macro_f1, mean_iou
from cst_d2.evaluation.voc import voc_ap50
from cst_d2.inference.limits import detection_cap
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError

Results = dict[str, dict[str, Any]]
"""By network (`teacher1`, `teacher2`, `fused`), then by metric."""


def require_scorable(dataset: Dataset, classes: Sequence[str]) -> None:
    if dataset.classes != list(classes):
        raise UserError(f"{dataset.name} has the classes {dataset.classes}, but the model has {list(classes)}.")
    if not any(sample.objects for sample in dataset.samples):
        raise UserError(f"{dataset.name} has no labelled box to score against.")


def score(dataset: Dataset, detections: Sequence[Detections], max_detections: int = 100) -> dict[str, Any]:
    figures = coco_ap(dataset.samples, detections, dataset.classes, max_detections)
    figures |= mask_ap(dataset.samples, detections, len(dataset.classes), max_detections)
    if dataset.voc_year:
        figures["VOC_AP50"] = voc_ap50(dataset.samples, detections, eleven_point=dataset.voc_year == 2007)
    figures["F1"], figures["threshold"] = best_f1(dataset.samples, detections)
    return figures | {"dataset": dataset.name, "images": len(dataset.samples)}


def score_boxes(dataset: Dataset, detections: Sequence[Detections], kept: Sequence[Detections]) -> dict[str, Any]:
    """`score`, and the egg challenge's two figures for those of the detections that are `kept` as the answer."""
    samples = dataset.samples
    figures = score(dataset, detections, detection_cap(max(len(sample.objects) for sample in samples)))
    return figures | {"mIoU": mean_iou(samples, kept), "mF1": macro_f1(samples, kept, len(dataset.classes))}


def format_results(results: Results, heading: str = "network") -> str:
    digits = dict.fromkeys(("AP", "AP50", "AP75", "APs", "APm", "APl", "VOC_AP50", "mask_AP", "mask_AP50"), 2)
    digits |= {"mIoU": 3, "mF1": 3}
    columns = [key for key in digits if any(key in figures for figures in results.values())]
    rows = [[heading, *columns]] + [
        [name, *("–" if figures.get(key) is None else f"{figures[key]:.{digits[key]}f}" for key in columns)]
        for name, figures in results.items()
    ]
    width = max(9, *(len(row[0]) for row in rows))
    lines = [
        name.ljust(width) + "".join(cell.rjust(max(9, len(key) + 1)) for key, cell in zip(columns, cells, strict=True))
        for name, *cells in rows
    ]
    legend = "AP is COCO-style." + " VOC_AP50 is Pascal VOC's own metric." * ("VOC_AP50" in columns)
    return "\n".join([*lines, legend + " mIoU is this project's own, not the egg challenge's." * ("mIoU" in columns)])
