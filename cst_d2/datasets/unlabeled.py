"""Folders of images and videos, as a data set without labels."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.leftovers import note_unused_images
from cst_d2.datasets.paths import OWN_OUTPUT, absolute, each_once, find_images, own_output, walk
from cst_d2.datasets.recognize import NoLabels, identify, list_files
from cst_d2.datasets.split_names import SCORING, splits_of_paths
from cst_d2.datasets.splits import assign_splits
from cst_d2.media.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from cst_d2.media.sampled_frames import sampled_frames
from cst_d2.media.video import Video
from cst_d2.utils.errors import UserError


def find_media(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The images, as `find_images` gives them, and the videos: those that are named, and those in the folders."""
    named = [path for path in paths if _is_video(absolute(path))]
    images, videos = find_images(path for path in paths if path not in named), list(map(absolute, named))
    for folder in map(absolute, paths):
        videos += _not_output(folder, walk(folder, VIDEO_SUFFIXES))
    return images, sorted(each_once(video for video in videos if not video.name.startswith("._")), key=str)


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and path.is_file()


def _not_output(root: Path, files: Iterable[Path]) -> list[Path]:
    is_output = own_output(root)
    return [file for file in files if not is_output(file.parent)]


def bare_folder(root: Path, files: Files) -> Labels:
    """Every image among `files`, in the splits that the lists and folders give."""
    labels, is_output = Labels(root), own_output(root)
    found = sorted((file for suffix in IMAGE_SUFFIXES for file in files[suffix]), key=str)
    labels.records = [Record(file, str(file), file) for file in found if not is_output(file.parent)]
    labels.leave_out((file for file in found if is_output(file.parent)), OWN_OUTPUT)
    assign_splits(labels, root, files)
    note_unused_images(labels, files)
    return labels


def training_images(path: Path, *, videos: bool = False) -> Labels:
    """The images of a folder or a label file, without labels and without those of a val or test split.

    With `videos`, also the sampled frames of a video, or of those in the folder.
    """
    if videos and _is_video(path):
        Video(path)  # a named video that cannot be read is an error
        return Labels(path, records=_frame_records([path]))
    if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
        return Labels(path, records=[Record(path, str(path), path)])
    files, labeled = list_files(path), None
    clips = [file for suffix in VIDEO_SUFFIXES for file in files.pop(suffix, ())] if videos else []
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
    folders = {clip: clip.parent.relative_to(path).parts for clip in sorted(_not_output(path, clips), key=str)}
    splits = splits_of_paths({*folders.values()})
    spared = [clip for clip, folder in folders.items() if splits[folder] in SCORING]
    result.leave_out(spared, "videos of the val and test splits are not used as unlabelled data")
    result.records += _frame_records([clip for clip in folders if clip not in spared])
    return result


def _frame_records(videos: list[Path]) -> list[Record]:
    return [Record(file, str(file), file) for file in sampled_frames(videos)]


def _held(records: list[Record]) -> set[str]:
    """The real paths of the val and test images."""
    return {os.path.realpath(record.file) for record in records if record.file and {*record.splits} & {*SCORING}}
