"""`cst-d2 check`: what a data set holds, with all its splits, and what is wrong with it."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from cst_d2.datasets.assemble import assemble
from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.paths import absolute
from cst_d2.datasets.recognize import NoLabels, identify, list_files, named_split
from cst_d2.datasets.split_names import SCORING
from cst_d2.datasets.summary import Summary, summarize
from cst_d2.datasets.unlabeled import bare_folder
from cst_d2.datasets.unread import count_other_files, note_unused_labels, note_videos_and_unknown_files
from cst_d2.splitting.leaks import leak_problems
from cst_d2.structures.dataset import Dataset, Problem, Sample
from cst_d2.utils.errors import UserError


def check_data(
    path: str | Path, *, split: str | None = None, images: Path | None = None, group: str | None = None
) -> Summary:
    """Reads a data set, decodes every image, and returns the counts and the problems, ready for JSON.

    Args:
        path: Labels in any format, or a folder of images without labels.
        split: The only split to check. By default all are checked, and compared for leaks.
        images: A folder in which to look for the images first.
        group: A regular expression. Images whose paths give the same match must not be in different splits.
    """
    labels, other_files = _read_folder_or_labels(path, images)
    whole, splits = _assemble_splits(labels, split, group)
    return summarize(whole, splits, other_files)


def read_everything(
    path: str | Path, *, split: str | None = None, images: Path | None = None
) -> tuple[Dataset, dict[str, Dataset]]:
    """Returns what `check_data` counts: all the images with all the problems, and the images of each split."""
    labels, _ = _read_folder_or_labels(path, images)
    return _assemble_splits(labels, split, None)


def _read_folder_or_labels(path: str | Path, images: Path | None) -> tuple[Labels, int]:
    """Returns the labels, or records without labels for a bare folder, and the number of other files beside them."""
    root = absolute(path)
    files = list_files(root)
    try:
        source = identify(path, files)
        labels = source.read(images)
    except NoLabels:
        labels = bare_folder(root, files)
        if not labels.records and not labels.problems:
            raise
        cause = "as they are empty, their format is not known or YOLO's classes.txt is missing"
        note_unused_labels(labels, files, cause)
    else:
        if source.format == "yolo" and root.is_file():  # which names whole folders
            for folder in _outermost_image_folders(labels):
                note_videos_and_unknown_files(labels, list_files(folder))
    if not labels.records:
        cause = f" ({labels.problems[0].message})" if labels.problems else ""
        raise UserError(f"{labels.path} has no images.{cause}")
    return labels, count_other_files(labels, files)


def _outermost_image_folders(labels: Labels) -> list[Path]:
    folders = {record.file.parent for record in labels.records if record.file}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


def _assemble_splits(labels: Labels, split: str | None, group: str | None) -> tuple[Dataset, dict[str, Dataset]]:
    """Returns all the images with all the problems, and those of each split. Without images, only labels count."""
    split_names = [named_split(labels, split)] if split else labels.splits()
    records = labels.only(split_names[0]).records if split else labels.records
    has_images = any(record.file for record in records)
    records_by_splits: dict[tuple[str, ...], list[Record]] = defaultdict(list)  # an image may be in several splits
    for record in records:
        records_by_splits[record.splits].append(record)

    whole = Dataset(str(labels.path), labels.classes, [], problems=list(labels.problems))
    splits = {name: replace(whole, samples=[], problems=[]) for name in split_names}
    for names, own_records in records_by_splits.items():
        part = replace(labels, records=own_records, problems=[])
        dataset = assemble(part, decode=True) if has_images else _without_images(part)
        counted = {sample.file for sample in whole.samples}
        whole.samples += [sample for sample in dataset.samples if sample.file not in counted]
        whole.problems += dataset.problems
        for name in splits.keys() & names:
            splits[name].samples += dataset.samples

    if has_images:
        whole.problems += _leaks(splits, group)
    else:
        message = "the images were not found, so only the labels are counted. Name their folder with --images"
        whole.problems.append(Problem(str(labels.path), message))
    whole.problems = list(dict.fromkeys(whole.problems))
    return whole, splits


def _without_images(labels: Labels) -> Dataset:
    """Makes a data set that serves only for counting. An image whose boxes are fractions gets a width of 0."""
    samples = []
    for record in labels.records:
        stated_width, stated_height = map(int, record.size)
        width = 0 if record.relative else max(1, stated_width)
        annotations = tuple(annotation for _, annotation in record.annotations)
        samples.append(Sample(str(record.source / record.name), width, stated_height, annotations))
    return Dataset(str(labels.path), labels.classes, samples, problems=labels.all_problems())


def _leaks(splits: dict[str, Dataset], group: str | None) -> list[Problem]:
    """Describes what the training split gives away of the val and test splits."""
    training = "train" if "train" in splits else "trainval"
    problems = []
    for scoring in SCORING:
        if training in splits and scoring in splits:
            problems += leak_problems(splits[training], splits[scoring], training, scoring, group)
    return problems
