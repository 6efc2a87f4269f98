"""AP against the number of labels, along the runs that `--init` links.

A run copies a summary of each of its ancestors as it starts, so they may be moved or deleted. It is also scored on each
validation set of theirs that its own contains, so that all can be compared on the same images.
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
from cst_d2.runs.history import run_of
from cst_d2.splitting.identity import checksum
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.detections import Detections
from cst_d2.utils.digests import digest
from cst_d2.utils.files import load_json, write_json

type Summary = dict[str, Any]
"""What ancestors.json holds of one run.

`name`, `labeled`, `boxes` and `classes` describe its training, and `images` and `AP` its validation. `keys` has an
`_image_key` for each validation image, in sorted order. `on` maps the digest of such a list to the run's AP there.
"""


def _read_ancestors(folder: RunFolder) -> list[Summary]:
    """Returns the summaries of a run's ancestors, oldest first."""
    return load_json(folder.ancestors).get("runs", [])


def _image_key(image_checksum: str | None, labels: Iterable[tuple[int, Sequence[float]]]) -> str:
    """Returns a short digest of an image together with the class and corners of each of its labels."""
    rounded_labels = [(category, [f"{corner:.1f}" for corner in box]) for category, box in labels]
    return digest([image_checksum, sorted(rounded_labels)])[:16]


def _summarise(run: Record) -> Summary:
    """Returns what ancestors.json is to hold of a run."""
    folder = RunFolder(run.path)
    validation = load_json(folder.image_list("val"))
    labels_by_image = defaultdict(list)
    for label in validation.get("annotations", ()):
        labels_by_image[label["image_id"]].append((label["category_id"] - 1, label["corners"]))
    keys = sorted(
        _image_key(image.get("sha256"), labels_by_image[image["id"]]) for image in validation.get("images", ())
    )

    was_scored_on_them = len(keys) == run.scores.get("images")
    own_score = {digest(keys): run.scores["AP"]} if was_scored_on_them else {}
    return {
        "name": run.path.resolve().name,
        "labeled": len(run.split.get("labeled", ())),
        "boxes": len(load_json(folder.image_list("labeled")).get("annotations", ())),
        "classes": run.classes,
        "images": run.scores.get("images", 0),
        "AP": run.scores.get("AP"),
        "keys": keys if was_scored_on_them else [],
        "on": (run.validation or {}).get("earlier", {}) | own_score,
    }


def record_ancestors(folder: RunFolder, weights: str) -> None:
    """Writes the ancestors of a new run that starts from the file `weights`, if that lies in a run's folder."""
    folder.ancestors.unlink(missing_ok=True)
    if not Path(weights).is_file():
        return
    parent = run_of(weights)
    if parent.split.exists() and parent.config.exists():
        ancestors = [*_read_ancestors(parent), _summarise(Record(parent.path, ""))]
        write_json(folder.ancestors, {"runs": ancestors}, indent=None)


def earlier_scores(folder: RunFolder, dataset: Dataset, detections: Sequence[Detections]) -> dict[str, float]:
    """Scores a run on each ancestor's validation images and classes, where its own set has them unchanged.

    Args:
        folder: The run's folder.
        dataset: The run's validation set.
        detections: What the run detects in each image of that set.

    Returns:
        The AP on each such set, by the digest of the set's keys.
    """
    ancestor_by_set = {digest(ancestor["keys"]): ancestor for ancestor in _read_ancestors(folder) if ancestor["keys"]}
    scores = {}
    for set_digest, ancestor in ancestor_by_set.items():
        ancestors_class = class_positions(dataset.classes, ancestor["classes"])
        images_by_key = {}
        for sample, image_detections in zip(dataset.samples, detections, strict=True):
            labels = tuple(label for label in sample.annotations if label.category in ancestors_class)
            key = _image_key(checksum(sample.file), [(ancestors_class[label.category], label.box) for label in labels])
            images_by_key[key] = replace(sample, annotations=labels), image_detections
        if images_by_key.keys() >= set(ancestor["keys"]):
            shared_samples, shared_detections = zip(*(images_by_key[key] for key in ancestor["keys"]), strict=True)
            # A class that the ancestor lacks has no objects left, and so does not count.
            scores[set_digest] = coco_ap(shared_samples, shared_detections, dataset.classes)["AP"]
    return scores


def describe_ancestry(run: Record) -> dict[str, Any] | None:
    """Returns what a run's page shows of its ancestors, or None if it has none.

    `base` is the oldest ancestor on whose validation images the run was scored. `runs` has the summaries of the
    ancestors and of the run, each with its AP on those images as `shared`. `chart` plots AP against labelled images.
    """
    ancestors = _read_ancestors(RunFolder(run.path))
    if not ancestors:
        return None
    latest = _summarise(run)
    base = next((ancestor for ancestor in ancestors if digest(ancestor["keys"]) in latest["on"]), None)
    base_set = digest(base["keys"]) if base else None
    rows = [summary | {"shared": summary["on"].get(base_set)} for summary in (*ancestors, latest)]

    score_key = "shared" if base else "AP"
    curve_name = "on the shared validation images" if base else "each on its own validation images"
    points = [(row["labeled"], row[score_key]) for row in rows if row[score_key] is not None]
    curves = {curve_name: np.array(points) if len(points) > 1 else None}
    ap_chart = chart("AP against the number of labels", curves, across="labelled images")
    return {"runs": rows, "base": base, "chart": ap_chart}
