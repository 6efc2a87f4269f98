"""AP against the number of labels, along the runs that `--init` links.

A run copies its ancestors' figures as it starts, so they may be moved or deleted. It is also scored on each validation
set of theirs that its own contains, so that all can be compared on the same images.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cst_d2.datasets.classes import class_positions
from cst_d2.evaluation.coco import coco_ap
from cst_d2.report.charts import chart
from cst_d2.report.record import Record
from cst_d2.runs.folder import RunFolder
from cst_d2.splitting.history import run_of
from cst_d2.splitting.identity import checksum
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.detections import Detections
from cst_d2.utils.digests import digest
from cst_d2.utils.files import load_json, write_json


def _ancestors(folder: RunFolder) -> list[dict[str, Any]]:
    """The `_summary` of each, oldest first."""
    return load_json(folder.ancestors).get("runs", [])


def _key(image: str | None, labels: Iterable[tuple[int, Sequence[float]]]) -> str:
    """Of an image's checksum, and the class and corners of each of its labels."""
    return digest([image, sorted((category, [f"{value:.1f}" for value in box]) for category, box in labels)])[:16]


def _summary(run: Record) -> dict[str, Any]:
    """`keys` stand for its validation images with their labels. `on` has its AP by the `digest` of such a list."""
    folder, labels = RunFolder(run.path), defaultdict(list)
    val = load_json(folder.data / "val.json")
    for entry in val.get("annotations", ()):
        labels[entry["image_id"]].append((entry["category_id"] - 1, entry["corners"]))
    keys = sorted(_key(image.get("sha256"), labels[image["id"]]) for image in val.get("images", ()))
    whole = {digest(keys): run.scores["AP"]} if len(keys) == run.scores.get("images") else {}
    return {
        "name": run.path.resolve().name,
        "labeled": len(run.split.get("labeled", ())),
        "boxes": len(load_json(folder.data / "labeled.json").get("annotations", ())),
        "classes": run.classes,
        "images": run.scores.get("images", 0),
        "AP": run.scores.get("AP"),
        "keys": keys if whole else [],
        "on": (run.validation or {}).get("earlier", {}) | whole,
    }


def record_ancestors(folder: RunFolder, weights: str) -> None:
    """For a new run that starts from `weights`. Those that lie in no run's folder have no ancestors."""
    folder.ancestors.unlink(missing_ok=True)
    if Path(weights).is_file() and (parent := run_of(weights)).split.exists() and parent.config.exists():
        runs = [*_ancestors(parent), _summary(Record(parent.path, ""))]
        write_json(folder.ancestors, {"runs": runs}, indent=None)


def earlier_scores(folder: RunFolder, dataset: Dataset, detections: Sequence[Detections]) -> dict[str, float]:
    """The AP of `detections` on each ancestor's validation images and classes, if `dataset` has them unchanged."""
    scores = {}
    for name, ancestor in {digest(each["keys"]): each for each in _ancestors(folder) if each["keys"]}.items():
        known, images = class_positions(dataset.classes, ancestor["classes"]), {}
        for sample, found in zip(dataset.samples, detections, strict=True):
            labels = tuple(label for label in sample.annotations if label.category in known)
            key = _key(checksum(sample.file), ((known[label.category], label.box) for label in labels))
            images[key] = replace(sample, annotations=labels), found
        if images.keys() >= {*ancestor["keys"]}:  # a class without objects does not count in AP
            samples, own = zip(*(images[key] for key in ancestor["keys"]), strict=True)
            scores[name] = coco_ap(samples, own, dataset.classes)["AP"]
    return scores


def describe_ancestry(run: Record) -> dict[str, Any] | None:
    """The rows and the chart of the page, and the `base`: the oldest ancestor on whose images this run was scored."""
    if not (runs := _ancestors(RunFolder(run.path))):
        return None
    own = _summary(run)
    base = next((each for each in runs if digest(each["keys"]) in own["on"]), None)
    runs = [each | {"shared": each["on"].get(digest(base["keys"])) if base else None} for each in (*runs, own)]
    key, name = ("shared", "on the shared validation images") if base else ("AP", "each on its own validation images")
    points = [(each["labeled"], each[key]) for each in runs if each[key] is not None]
    curves = {name: np.array(points) if len(points) > 1 else None}
    return {
        "runs": runs,
        "base": base,
        "chart": chart("AP against the number of labels", curves, (), "labelled images"),
    }
