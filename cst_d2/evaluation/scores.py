"""All figures for one network, and their table."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from cst_d2.evaluation.coco import coco_ap, mask_ap
from cst_d2.evaluation.counting import counting_error, expected_counting_error
from cst_d2.evaluation.matching import Verdicts, best_f1, macro_f1, mean_iou
from cst_d2.evaluation.thresholds import choose_thresholds
from cst_d2.evaluation.voc import voc_ap50
from cst_d2.runs.folder import marked_network, shown_name
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError

type Results = dict[str, dict[str, Any]]  # by network (`teacher1`, `teacher2`, `fused`), then by the figure's name

_AP_COLUMNS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "VOC_AP50", "mask_AP", "mask_AP50")
_THRESHOLD_COLUMNS = ("threshold", "precision", "recall", "F1", "count_bias", "count_mae")
_EGG_COLUMNS = ("mIoU", "mF1")
_LEGENDS = {
    "VOC_AP50": "VOC_AP50 is Pascal VOC's own metric.",
    "recall": "Precision, recall and F1 are at IoU 0.5, for the boxes whose scores reach the threshold.",
    "count_bias": "count_bias is the counted total over the labelled total, less 1, and count_mae the error per image.",
    "mIoU": "mIoU is this project's own, not the egg challenge's.",
}


def require_scorable(dataset: Dataset, classes: Sequence[str]) -> None:
    """Raises a `UserError` unless the data set has exactly a model's `classes`, and at least one box."""
    if dataset.classes != list(classes):
        raise UserError(f"{dataset.name} has the classes {dataset.classes}, but the model has {list(classes)}.")
    if not any(sample.objects for sample in dataset.samples):
        raise UserError(f"{dataset.name} has no labelled box to score against.")


def score(dataset: Dataset, detections: Sequence[Detections]) -> dict[str, Any]:
    """Returns the AP figures, the best `F1`, and the score `threshold` that gives it.

    Args:
        dataset: The labelled images.
        detections: Those in each image, before any threshold.
    """
    figures = coco_ap(dataset.samples, detections, dataset.classes)
    figures |= mask_ap(dataset.samples, detections, len(dataset.classes))
    if dataset.voc_year:
        figures["VOC_AP50"] = voc_ap50(dataset.samples, detections, eleven_point=dataset.voc_year == 2007)
    figures["F1"], figures["threshold"] = best_f1(dataset.samples, detections)
    return figures | {"dataset": dataset.name, "images": len(dataset.samples)}


def tune_thresholds(dataset: Dataset, detections: Sequence[Detections], trained: Verdicts) -> dict[str, Any]:
    """Chooses the score thresholds that `predict` is to use.

    Args:
        dataset: The validation images.
        detections: Those in each image, before any threshold.
        trained: The detections in some training images, or in none.

    Returns:
        `thresholds` by class name; `threshold`, for all classes together; `F1` at the former; and under
        `cross_validated` the `expected_counting_error`.
    """
    held_out = Verdicts.of(dataset.samples, detections)
    common, by_class = choose_thresholds(held_out, trained, len(dataset.classes))
    kept = held_out.keeping(held_out.scores >= by_class[held_out.classes])
    return {
        "F1": kept.precision_recall_f1()["F1"] if kept.is_right.any() else 0.0,
        "threshold": common,
        "thresholds": dict(zip(dataset.classes, by_class.tolist(), strict=True)),
        "cross_validated": expected_counting_error(dataset.samples, held_out, trained, len(dataset.classes)),
    }


def score_boxes(dataset: Dataset, detections: Sequence[Detections], kept: Sequence[Detections]) -> dict[str, Any]:
    """Returns what `score` does, and the egg challenge's `mIoU` and `mF1` of the detections that a threshold `kept`."""
    figures = score(dataset, detections)
    figures["mIoU"] = mean_iou(dataset.samples, kept)
    figures["mF1"] = macro_f1(dataset.samples, kept, len(dataset.classes))
    return figures


def at_threshold(
    figures: dict[str, Any], dataset: Dataset, kept: Sequence[Detections], threshold: float
) -> dict[str, Any]:
    """Adds the precision, recall, F1 and counting error at a threshold that was chosen elsewhere.

    Args:
        figures: What `score` gave. Its F1 and threshold were tuned on this data, and get `tuned_` before their names.
        dataset: The labelled images.
        kept: The detections in each image that reach the threshold.
        threshold: That threshold.
    """
    tuned = {"tuned_F1": figures["F1"], "tuned_threshold": figures["threshold"]}
    verdicts = Verdicts.of(dataset.samples, kept)
    at_own = verdicts.precision_recall_f1() | counting_error(verdicts, len(kept))
    return figures | at_own | {"threshold": threshold} | tuned


def format_results(results: Results, heading: str = "network") -> str:
    """Returns a text table with a row for each network, and a legend. `heading` is that of the first column."""
    present = {key for figures in results.values() for key in figures}
    # Without `recall`, the F1 and its threshold were tuned on this very data, and are not shown.
    threshold_columns = _THRESHOLD_COLUMNS if "recall" in present else ()
    columns = [key for key in (*_AP_COLUMNS, *threshold_columns, *_EGG_COLUMNS) if key in present]
    table = tabulate(
        [[shown_name(network, results), *map(figures.get, columns)] for network, figures in results.items()],
        headers=[heading, *columns],
        tablefmt="plain",
        floatfmt=["", *(".2f" if key in _AP_COLUMNS else ".3f" for key in columns)],
        colalign=["left", *["right"] * len(columns)],
        missingval="–",
        disable_numparse=[0],
    )
    legend = ["AP is COCO-style."]
    legend += [text for key, text in _LEGENDS.items() if key in present]
    has_several = any(len(set(figures.get("thresholds", {}).values())) > 1 for figures in results.values())
    if threshold_columns and has_several:
        legend.append("Each class has a threshold of its own, which --json lists.")
    default = marked_network(results)
    if default and len(results) > 1:
        legend.append(f"`predict` uses {shown_name(default, results)}.")
    return f"{table}\n{' '.join(legend)}"
