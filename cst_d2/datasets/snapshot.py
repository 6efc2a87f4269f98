"""A data set as it was read and checked, in one COCO file that reads back exactly."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cst_d2.datasets.classes import align_classes
from cst_d2.splitting.identity import checksum
from cst_d2.structures.coco import as_coco
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.files import write_json

_Label = tuple[tuple[float, ...], int, bool]  # the corners, the class, and whether it is a crowd region


def write_coco(
    dataset: Dataset, path: Path, *, masks: bool = True, description: str | None = None, checksums: bool = False
) -> None:
    """Writes `dataset` as a COCO file with absolute image paths.

    Args:
        dataset: The images and their labels.
        path: The JSON file.
        masks: Whether the masks are kept.
        description: What the file's `info` says.
        checksums: Add each image's SHA-256, by which `relocated` knows it again.
    """
    info = {"description": description} if description else {}
    content: dict[str, Any] = {"info": info, **as_coco(dataset, masks=masks)}
    if checksums:
        for image in content["images"]:
            image["sha256"] = checksum(image["file_name"])
    write_json(path, content, indent=None)


def relocated(snapshot: dict[str, Any], datasets: Sequence[Dataset], *, labels: bool) -> dict[str, str]:
    """Finds the images of a snapshot again after the data has moved.

    Args:
        snapshot: The content of a file that `write_coco` wrote.
        datasets: The data as it is now.
        labels: Whether each image must also have the same labels as before.

    Returns:
        From each path in the snapshot to the path of the same image now.

    Raises:
        ValueError: If an image is not there. Its text completes "the data would have ...".
    """
    classes = [category["name"] for category in snapshot.get("categories", ())]
    samples_by_name = defaultdict(list)
    for dataset in datasets:
        for sample in align_classes(dataset, classes).samples:
            samples_by_name[Path(sample.file).name].append(sample)
    stored_labels: dict[int, list[_Label]] = defaultdict(list)
    for entry in snapshot.get("annotations", ()):
        label = tuple(entry["corners"]), entry["category_id"] - 1, bool(entry["iscrowd"])
        stored_labels[entry["image_id"]].append(label)

    new_paths = {}
    for image in snapshot.get("images", ()):
        old_path = Path(image["file_name"])
        namesakes = samples_by_name[old_path.name]
        if not namesakes:
            raise ValueError(f"no {old_path.name}")
        matches = [sample for sample in namesakes if image.get("sha256") in (None, checksum(sample.file))]
        if not matches:
            raise ValueError(f"{namesakes[-1].file} in place of {old_path}")
        if labels:
            matches = [sample for sample in matches if _labels_of(sample) == stored_labels[image["id"]]]
        if not matches:
            raise ValueError(f"other classes or labels in {old_path.name}")
        in_same_folder = [sample for sample in matches if Path(sample.file).parent.name == old_path.parent.name]
        new_paths[image["file_name"]] = (in_same_folder or matches)[0].file
    return new_paths


def _labels_of(sample: Sample) -> list[_Label]:
    return [(annotation.box, annotation.category, annotation.crowd) for annotation in sample.annotations]
