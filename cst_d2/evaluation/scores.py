"""All figures for one network, and their table."""

from collections.abc import Sequence
from typing import Any

from cst_d2.data.dataset import Dataset
from cst_d2.evaluation.coco import coco_ap, mask_ap
from cst_d2.evaluation.matching import best_f1
from cst_d2.evaluation.voc import voc_ap50
from cst_d2.inference.detections import Detections

Results = dict[str, dict[str, Any]]
"""By network (`teacher1`, `teacher2`, `fused`), then by metric."""


def score(dataset: Dataset, detections: Sequence[Detections], max_detections: int = 100) -> dict[str, Any]:
    figures = coco_ap(dataset.samples, detections, dataset.classes, max_detections)
    figures |= mask_ap(dataset.samples, detections, len(dataset.classes), max_detections)
    if dataset.voc_year:
        figures["VOC_AP50"] = voc_ap50(dataset.samples, detections, eleven_point=dataset.voc_year == 2007)
    figures["F1"], figures["threshold"] = best_f1(dataset.samples, detections)
    return figures | {"dataset": dataset.name, "images": len(dataset.samples)}


def format_results(results: Results) -> str:
    keys = "AP", "AP50", "AP75", "APs", "APm", "APl", "VOC_AP50", "mask_AP", "mask_AP50"
    columns = [key for key in keys if key in results["teacher1"]]
    rows = [["network", *columns]] + [
        [name, *("–" if figures[key] is None else f"{figures[key]:.2f}" for key in columns)]
        for name, figures in results.items()
    ]
    legend = "AP is COCO-style." + " VOC_AP50 is Pascal VOC's own metric." * ("VOC_AP50" in columns)
    return "\n".join(
        [
            *(
                f"{name:<9}"
                + "".join(f"{cell:>{max(9, len(key) + 1)}}" for key, cell in zip(columns, cells, strict=True))
                for name, *cells in rows
            ),
            legend,
        ]
    )
