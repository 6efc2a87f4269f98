"""What a data set holds and what is wrong with it."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from cst_d2.datasets.assemble import assemble
from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.leftovers import note_unused_labels
from cst_d2.datasets.paths import absolute
from cst_d2.datasets.recognize import NoLabels, identify, list_files, named_split
from cst_d2.datasets.split_names import SCORING
from cst_d2.datasets.summary import format_summary, log_problems, summarize  # noqa: F401
from cst_d2.datasets.unlabeled import bare_folder
from cst_d2.splitting.identity import shared_images, sibling_images
from cst_d2.structures.dataset import Dataset, Problem, Sample
from cst_d2.utils.errors import UserError


def check_data(path: str | Path, *, split: str | None = None, images: Path | None = None) -> dict[str, Any]:
    """The summary of `split`, or of everything."""
    whole, splits = read_everything(path, split=split, images=images)
    return summarize(whole, splits)


def read_everything(
    path: str | Path, *, split: str | None = None, images: Path | None = None
) -> tuple[Dataset, dict[str, Dataset]]:
    """All the data with all its problems, and each split. Where no image is found at all, the labels alone."""
    labels = _labels(path, images)
    if not labels.records:
        raise UserError(" ".join([f"{labels.path} has no images.", *(f"({p.message})" for p in labels.problems[:1])]))
    names = [named_split(labels, split)] if split else labels.splits()
    groups: dict[tuple[str, ...], list[Record]] = defaultdict(list)  # so that each record is read once
    for record in labels.only(names[0]).records if split else labels.records:
        groups[record.splits].append(record)
    found = any(record.file for records in groups.values() for record in records)
    whole = Dataset(str(labels.path), labels.classes, [], problems=list(labels.problems))
    splits = {name: replace(whole, samples=[], problems=[]) for name in names}
    for own, records in groups.items():
        part = replace(labels, records=records, problems=[])
        dataset = assemble(part, decode=True) if found else _as_stated(part)
        earlier = {sample.file for sample in whole.samples}
        whole.samples += [sample for sample in dataset.samples if sample.file not in earlier]
        whole.problems += dataset.problems
        for name in splits.keys() & own:
            splits[name].samples += dataset.samples
    if found:
        whole.problems += _overlaps(splits)
    else:
        message = "the images were not found, so only the labels are counted. Name their folder with --images"
        whole.problems.append(Problem(str(labels.path), message))
    whole.problems = list(dict.fromkeys(whole.problems))
    return whole, splits


def _labels(path: str | Path, images: Path | None) -> Labels:
    files = list_files(root := absolute(path))
    try:
        return identify(path, files).read(images)
    except NoLabels:
        if not (labels := bare_folder(root, files)).records and not labels.problems:
            raise
    note_unused_labels(labels, files, "as they are empty, their format is not known or YOLO's classes.txt is missing")
    return labels


def _as_stated(labels: Labels) -> Dataset:
    """Good for counting only. YOLO's boxes have no size without the image, which the sample's width of 0 says."""
    samples = [
        Sample(
            str(record.source / record.name),
            0 if record.relative else max(1, int(record.size[0])),
            int(record.size[1]),
            tuple(annotation for _, annotation in record.annotations),
        )
        for record in labels.records
    ]
    return Dataset(str(labels.path), labels.classes, samples, problems=labels.all_problems())


def _overlaps(splits: dict[str, Dataset]) -> list[Problem]:
    problems = []
    first = "train" if "train" in splits else "trainval"
    for second in SCORING:
        if first in splits and second in splits:
            for file, twin in shared_images(splits[first], splits[second]).items():
                copy = "" if twin == file else f", as {twin}"
                problems.append(Problem(file, f"is in the {second} split and also in the {first} split{copy}"))
            if siblings := sibling_images(splits[first], splits[second]):
                file, twin = next(iter(siblings.items()))
                more = f", as do {len(siblings) - 1:,} more images" if len(siblings) > 1 else ""
                message = f"is in the {second} split, and has the same source as {twin} in the {first} split{more}"
                problems.append(Problem(file, message))
    return problems
