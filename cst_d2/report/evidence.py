"""Writes evidence.json: all that the report shows and that takes a model or the images to make."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from cst_d2.data.samples import readable, spread
from cst_d2.evaluation.diagnostics import Audit, pseudo_label
from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.results import default_network
from cst_d2.media.drawing import draw
from cst_d2.report.ancestors import earlier_scores
from cst_d2.report.mistakes import mistakes_of
from cst_d2.report.thumbnails import as_base64_jpeg
from cst_d2.runs.folder import FUSED, RunFolder
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.structures.detections import Detections
from cst_d2.utils.files import write_json

_EXAMPLE_IMAGES, _EXAMPLE_SIDE = 4, 320
_GALLERY_IMAGES, _GALLERY_SIDE = 8, 400
_MOST_CAPTIONS = 12  # in one picture of the gallery; more would hide the image


def save_evidence(
    folder: RunFolder,
    cfg: CfgNode,
    model: CycleSelfTraining,
    evaluation: Evaluation | None,
    audit: Audit | None,
    unlabeled: list[Sample],
    classes: list[str],
) -> None:
    """Writes counts and small pictures into the run's evidence.json, so that the report needs no model and no data.

    Args:
        folder: The run's folder.
        cfg: The run's config.
        model: Its teacher 1 labels the gallery of pseudo-labels.
        evaluation: That of the present teachers on the validation images, if the run has any.
        audit: How good the pseudo-labels are, if any have been trained on.
        unlabeled: The images for the gallery as they are trained on, so tiles in place of large images.
        classes: The names of the classes.
    """
    evidence = {
        "classes": classes,
        "validation": _validation(folder, cfg, evaluation) if evaluation else None,
        "gallery": list(_gallery(cfg, model, unlabeled)),
        "by_consistency": audit.by_consistency() if audit and cfg.SEMISUPNET.DCR.ENABLED else [],
    }
    write_json(folder.evidence, evidence, indent=None)


def _validation(folder: RunFolder, cfg: CfgNode, evaluation: Evaluation) -> dict[str, Any]:
    network = default_network(cfg, evaluation.results)
    return mistakes_of(network, evaluation) | {
        "network": network,
        "examples": list(_examples(evaluation, {network, "teacher1", FUSED})),
        "earlier": earlier_scores(folder, evaluation.dataset, evaluation.detections[network]),
    }


def _examples(evaluation: Evaluation, networks: set[str]) -> Iterator[dict[str, str]]:
    """Yields a few images, the same for every run, drawn with their labels and with each network's detections."""
    samples = evaluation.dataset.samples
    kept = {network: evaluation.kept(network) for network in evaluation.detections.keys() & networks}
    candidates = sorted((sample for sample in samples if sample.objects), key=lambda sample: Path(sample.file).name)
    for sample, image in readable(spread(candidates, _EXAMPLE_IMAGES)):
        true_boxes, true_classes = as_arrays(sample.objects)
        boxes_by_source = {"labels": Detections(true_boxes, np.ones(len(true_boxes)), true_classes)}
        for network in kept:
            boxes_by_source[network] = kept[network][samples.index(sample)]

        example = {"file": sample.file}
        for source in sorted(boxes_by_source):
            boxes = boxes_by_source[source]
            example[source] = as_base64_jpeg(draw(image, boxes, [""] * len(boxes), long_side=_EXAMPLE_SIDE))
        yield example


def _gallery(cfg: CfgNode, model: CycleSelfTraining, unlabeled: list[Sample]) -> Iterator[dict[str, Any]]:
    """Yields a few unlabelled images with teacher 1's pseudo-labels. The least consistent boxes get a caption."""
    uses_dcr = cfg.SEMISUPNET.DCR.ENABLED
    for sample, image in readable(spread(unlabeled, _GALLERY_IMAGES)):
        labels, consistencies = pseudo_label(cfg, model, image)
        captions = [""] * len(labels)
        if uses_dcr:
            for index in np.argsort(consistencies)[:_MOST_CAPTIONS]:
                captions[index] = f"{consistencies[index]:.2f}"
        picture = draw(image, labels, captions, long_side=_GALLERY_SIDE, text_size=16)
        yield {
            "file": sample.file,
            "classes": labels.classes.tolist(),
            "consistency": consistencies.tolist() if uses_dcr else None,
            "jpeg": as_base64_jpeg(picture),
        }
