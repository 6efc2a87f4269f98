"""A folder of images as a data set without labels."""

import os
from pathlib import Path

from cst_d2.data.images import IMAGE_SUFFIXES
from cst_d2.data.readers.formats import NoLabels, identify, list_files
from cst_d2.data.readers.labels import Files, Labels, Record
from cst_d2.data.readers.leftovers import note_unused_images
from cst_d2.data.readers.paths import OWN_OUTPUT, own_output
from cst_d2.data.readers.split_names import SCORING
from cst_d2.data.readers.splits import assign_splits
from cst_d2.utils.errors import UserError


def bare_folder(root: Path, files: Files) -> Labels:
    """Every image among `files`, in the splits that the lists and folders give."""
    labels, is_output = Labels(root), own_output(root)
    found = sorted((file for suffix in IMAGE_SUFFIXES for file in files[suffix]), key=str)
    labels.records = [Record(file, str(file), file) for file in found if not is_output(file.parent)]
    labels.leave_out((file for file in found if is_output(file.parent)), OWN_OUTPUT)
    assign_splits(labels, root, files)
    note_unused_images(labels, files)
    return labels


def training_images(path: Path) -> Labels:
    """The images of a folder or a label file, without labels and without those of a val or test split."""
    if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
        return Labels(path, records=[Record(path, str(path), path)])
    files, labeled = list_files(path), None
    bare = bare_folder(path, files) if path.is_dir() else None
    try:
        source = identify(path, files)
        labeled = source.read()
        if source.format == "yolo" and source.path.parent == path:
            bare = None  # a data.yaml says which images belong to it
    except UserError as error:
        if bare is None or (path / "data.yaml").is_file():
            raise
        if not isinstance(error, NoLabels):
            bare.note(path, f"its labels, which may name val or test images, are not heeded: {error}")
    whole = bare or labeled
    assert whole
    records = [Record(each.source, each.name, each.file) for each in whole.records]
    problems = [problem for problem in whole.problems if bare or problem.images]
    if not bare and source.format != "yolo":  # what a file names but has no labels for, such as open tasks
        records += [Record(path, file, Path(file)) for problem in problems for file in problem.images]
        problems = []
    held = _held(labeled.records if labeled else []) | _held(bare.records if bare else [])
    scored = {record.file for record in records if held and record.file and os.path.realpath(record.file) in held}
    result = Labels(whole.path, records=[each for each in records if each.file not in scored], problems=problems)
    result.leave_out(scored, "images of the val and test splits are not used as unlabelled images")
    return result


def _held(records: list[Record]) -> set[str]:
    """The real paths of the val and test images."""
    return {os.path.realpath(record.file) for record in records if record.file and {*record.splits} & {*SCORING}}
