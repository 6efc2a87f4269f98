"""Gives every image its split, from the sources that state splits, in the order of their authority."""

from pathlib import Path

from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.paths import descend
from cst_d2.datasets.split_names import SCORING, Steps, split_name, splits_of_paths
from cst_d2.datasets.splits.lists import apply_split_lists
from cst_d2.datasets.splits.tables import apply_split_tables
from cst_d2.media.images import IMAGE_SUFFIXES

_SETTLED = frozenset(("train", *SCORING))  # an image in one of these needs no further split


def assign_splits(labels: Labels, root: Path, files: Files, images: Path | None = None) -> None:
    """Gives splits to the records that their label files left without: by lists, by tables, and then by folders.

    Beside a val or test split, and without a stated train split, the remaining images are the train split.

    Args:
        labels: The data set, which is changed in place.
        root: The folder that the user named, or that of the named file. Only names below it count.
        files: The files in which splits may be stated.
        images: The folder that the user gave as `--images`, below which names count too.
    """
    has_lists = not labels.splits() and apply_split_lists(labels, root, files)
    apply_split_tables(labels, root, files)
    stated = {*labels.splits(), *labels.missing}
    _assign_by_folders([record for record in labels.records if not record.splits], stated, root, images)

    if labels.splits() and not has_lists:
        if labels.path.is_dir() or any(files[suffix] for suffix in IMAGE_SUFFIXES):
            _note_unlabeled_folders(labels, root)
        if _is_all_there_is(labels, files):
            for record in labels.records:
                record.splits = ()
            return

    known = {*labels.splits(), *labels.missing}
    if "train" not in stated and known & _SETTLED and ("trainval" not in known or "val" in known):
        _fill_train(labels, only_trainval="trainval" in stated)
    elif {"trainval", "val"} <= known and not labels.missing:  # of two VOC years, one may lack a train.txt
        _fill_train(labels, only_trainval=True)

    unassigned = [record for record in labels.records if not record.splits]
    if unassigned and labels.splits():
        message = f"labelled images that are in no split: {len(unassigned):,}, such as {unassigned[0].name}"
        labels.note(labels.path, message)


def drop_placeholders(labels: Labels) -> None:
    """Removes a val or test split that is just the train split again, as people give to tools that demand one."""
    for split in SCORING:
        members = [split in record.splits for record in labels.records]
        if any(members) and members == ["train" in record.splits for record in labels.records]:
            labels.note(labels.path, f"the {split} split only repeats the train split, so there is no {split} split")
            for record in labels.records:
                record.splits = tuple(name for name in record.splits if name != split)


def _assign_by_folders(records: list[Record], stated: set[str], root: Path, images: Path | None) -> None:
    """Takes the split from the label file's folder, or else from the image's, unless that split is stated elsewhere."""
    starts = [start.parts for start in (images, root) if start]

    def folders_of(file: Path | None) -> Steps:
        steps = file.parts[:-1] if file else ()
        return next((steps[len(start) :] for start in starts if steps[: len(start)] == start), ())

    label_folders = [folders_of(record.source) for record in records]
    image_folders = [folders_of(record.file) for record in records]
    for folders in (label_folders, image_folders):
        splits = splits_of_paths(set(folders))
        for record, folder in zip(records, folders, strict=True):
            split = splits[folder]
            if split and not record.splits and split not in stated:
                record.add_split(split)


def _note_unlabeled_folders(labels: Labels, root: Path) -> None:
    """Counts a split as missing if it has a folder but no record."""
    present = labels.splits()
    for folder in (*root.glob("*"), *descend(root, "images").glob("*")):
        split = split_name(folder.name, plain=True)
        if split and split not in present and not folder.is_file():
            labels.missing[split] = f"{folder} {'has no labelled images' if folder.exists() else 'leads nowhere'}"


def _is_all_there_is(labels: Labels, files: Files) -> bool:
    """Tests whether a lone val or test split has every image that the user named, and so is simply their data."""
    splits = labels.splits()
    if len(splits) != 1 or splits[0] not in SCORING or labels.missing:
        return False
    in_split = {record.file for record in labels.records if record.splits}
    all_images = {record.file for record in labels.records}.union(*(files[suffix] for suffix in IMAGE_SUFFIXES))
    return all_images <= in_split


def _fill_train(labels: Labels, *, only_trainval: bool) -> None:
    """Adds the images that are in no val or test split to the train split, unless such a split links to them."""
    rest = [record for record in labels.records if _SETTLED.isdisjoint(record.splits)]
    if only_trainval:
        rest = [record for record in rest if "trainval" in record.splits]
    if not rest:
        return
    settled = (record for record in labels.records if not _SETTLED.isdisjoint(record.splits))
    taken = {record.file.resolve() for record in settled if record.file}
    linked = {record.file for record in rest if record.file and record.file.resolve() in taken}
    for record in rest:
        labels.used.add(record.source)
        if record.file not in linked:
            record.add_split("train")
    labels.records = [record for record in labels.records if record.splits or record.file not in linked]
    kept = {record.file for record in labels.records}
    labels.leave_out(linked - kept, "images that a split's folder links to are used only in that split")
