"""Finds the images and videos in a user's folders, for use without labels."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.paths import OWN_OUTPUT, absolute, each_once, find_images, own_output, walk
from cst_d2.datasets.recognize import NoLabels, identify, list_files
from cst_d2.datasets.split_names import SCORING, splits_of_paths
from cst_d2.datasets.splits import assign_splits
from cst_d2.datasets.unread import UNKNOWN_KIND, is_of_unknown_kind, note_unused_images
from cst_d2.media.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES, count_frames
from cst_d2.media.sampled_frames import sampled_frames
from cst_d2.media.video import Video
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


def find_media(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Lists the images and videos that `paths` name, or that lie at any depth in the folders among them.

    Returns:
        The single images, as `find_images` gives them, and the files to open with `open_frames`: videos and stacks.
    """
    videos = [absolute(path) for path in paths if _is_video(absolute(path))]
    images = find_images(path for path in paths if absolute(path) not in videos)
    unknown = []
    for folder in map(absolute, paths):
        is_output = own_output(folder)
        for file in walk(folder):
            if file.suffix.lower() in VIDEO_SUFFIXES and not is_output(file.parent):
                videos.append(file)
            elif is_of_unknown_kind(file) and not is_output(file.parent):
                unknown.append(file)
    if unknown:
        logger.warning("%s: %d, such as %s", UNKNOWN_KIND.capitalize(), len(unknown), unknown[0])

    videos = each_once(video for video in videos if not video.name.startswith("._"))  # macOS's metadata
    stacks = {image for image in images if count_frames(image) > 1}
    return [image for image in images if image not in stacks], sorted([*videos, *stacks], key=str)


def bare_folder(root: Path, files: Files) -> Labels:
    """Returns a record without labels for each image in a folder, in the split that its lists and subfolders give.

    Args:
        root: The folder.
        files: Its `list_files`.
    """
    is_output = own_output(root)
    images = sorted((file for suffix in IMAGE_SUFFIXES for file in files[suffix]), key=str)
    labels = Labels(root, records=[_bare_record(image) for image in images if not is_output(image.parent)])
    labels.leave_out((image for image in images if is_output(image.parent)), OWN_OUTPUT)
    assign_splits(labels, root, files)
    note_unused_images(labels, files)
    return labels


def training_images(path: Path, *, videos: bool = False) -> Labels:
    """Returns a record without labels for each image that may be trained on: all but those of a val or test split.

    Args:
        path: The absolute path of a folder, a label file, an image or a video.
        videos: Also give the sampled frames of videos, and every frame of a stack in place of its first.
    """
    if videos and _is_video(path):
        Video(path)  # which raises, where a broken video in a folder is only left out
        labels, video_files = Labels(path), [path]
    elif path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
        labels, video_files = Labels(path, records=[_bare_record(path)]), []
    else:
        files = list_files(path)
        video_files = [file for suffix in VIDEO_SUFFIXES for file in files.pop(suffix, ())] if videos else []
        labels = _images_outside_scoring_splits(path, files)
        video_files = _videos_outside_scoring_splits(path, video_files, labels)
    if videos:
        stacks = {record.file for record in labels.records if record.file and count_frames(record.file) > 1}
        labels.records = [record for record in labels.records if record.file not in stacks]
        labels.records += map(_bare_record, sampled_frames([*video_files, *sorted(stacks)]))
    return labels


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and path.is_file()


def _bare_record(image: Path) -> Record:
    return Record(image, str(image), image)


def _images_outside_scoring_splits(path: Path, files: Files) -> Labels:
    if path.is_dir():
        labels, records_with_splits = _images_of_folder(path, files)
    else:
        labels, records_with_splits = _images_of_label_file(path, files)
    scored = {
        os.path.realpath(record.file)
        for record in records_with_splits
        if record.file and any(split in SCORING for split in record.splits)
    }
    images = [record.file for record in labels.records if record.file] if scored else []
    spared = {image for image in images if os.path.realpath(image) in scored}
    records = [
        Record(record.source, record.name, record.file) for record in labels.records if record.file not in spared
    ]
    result = Labels(labels.path, records=records, problems=labels.problems)
    result.leave_out(spared, "images of the val and test splits are not used as unlabelled images")
    return result


def _images_of_folder(folder: Path, files: Files) -> tuple[Labels, list[Record]]:
    """Returns the folder's images, and the records that say which of them are in which split."""
    images = bare_folder(folder, files)
    try:
        source = identify(folder, files)
        if source.format == "yolo" and source.path.parent == folder:  # a data.yaml says which images belong to it
            return _images_of_label_file(folder, files)
        return images, images.records + source.read().records
    except UserError as error:
        if (folder / "data.yaml").is_file():
            raise
        if not isinstance(error, NoLabels):
            images.note(folder, f"its labels, which may name val or test images, are not heeded: {error}")
        return images, images.records


def _images_of_label_file(path: Path, files: Files) -> tuple[Labels, list[Record]]:
    """Returns the images that labels name, and the records that say which of them are in which split."""
    source = identify(path, files)
    labels = source.read()
    about_images = [problem for problem in labels.problems if problem.images]
    if source.format == "yolo":
        return Labels(labels.path, records=labels.records, problems=about_images), labels.records
    # What the file names but has no labels for, such as Label Studio's open tasks.
    unlabelled = [Record(path, image, Path(image)) for problem in about_images for image in problem.images]
    return Labels(labels.path, records=labels.records + unlabelled), labels.records


def _videos_outside_scoring_splits(root: Path, videos: list[Path], labels: Labels) -> list[Path]:
    """Returns the videos that lie in no val or test split, and counts the others in a problem of `labels`."""
    is_output = own_output(root)
    videos = sorted((video for video in videos if not is_output(video.parent)), key=str)
    folders = {video: video.parent.relative_to(root).parts for video in videos}
    split_of_folder = splits_of_paths(set(folders.values()))
    spared = {video for video in videos if split_of_folder[folders[video]] in SCORING}
    labels.leave_out(spared, "videos of the val and test splits are not used as unlabelled data")
    return [video for video in videos if video not in spared]
