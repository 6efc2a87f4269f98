"""A data set as it was read and checked, in one file that reads back exactly."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cst_d2.datasets.classes import align_classes
from cst_d2.splitting.identity import checksum
from cst_d2.structures.coco import as_coco
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.files import write_json


def write_coco(
    dataset: Dataset, path: Path, *, masks: bool = True, description: str | None = None, checksums: bool = False
) -> None:
    """By the images' `checksums`, `relocated` knows them again."""
    content: dict[str, Any] = {
        "info": {"description": description} if description else {},
        **as_coco(dataset, masks=masks),
    }
    for image in content["images"] if checksums else ():
        image["sha256"] = checksum(image["file_name"])
    write_json(path, content, indent=None)


def relocated(snapshot: dict[str, Any], datasets: Sequence[Dataset], *, labels: bool) -> dict[str, str]:
    """From each path in `snapshot` to that of the same image in `datasets`; with `labels`, also with the same boxes.

    A ValueError says which image is not there.
    """
    classes = [category["name"] for category in snapshot.get("categories", ())]
    namesakes, boxes, paths = defaultdict(list), defaultdict(list), {}
    for dataset in datasets:
        for sample in align_classes(dataset, classes).samples:
            namesakes[Path(sample.file).name].append(sample)
    for entry in snapshot.get("annotations", ()):
        boxes[entry["image_id"]].append((tuple(entry["corners"]), entry["category_id"] - 1, bool(entry["iscrowd"])))
    for image in snapshot.get("images", ()):
        was = image["file_name"]
        if not (named := namesakes[Path(was).name]):
            raise ValueError(f"no {Path(was).name}")
        if not (same := [sample for sample in named if image.get("sha256") in (None, checksum(sample.file))]):
            raise ValueError(f"{named[-1].file} in place of {was}")
        if labels:
            same = [s for s in same if [(a.box, a.category, a.crowd) for a in s.annotations] == boxes[image["id"]]]
        if not same:
            raise ValueError(f"other classes or labels in {Path(was).name}")
        paths[was] = max(same, key=lambda sample: Path(sample.file).parent.name == Path(was).parent.name).file
    return paths
