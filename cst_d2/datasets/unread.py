"""Reports the files in a named folder that its data set does not use, so that nothing is passed over in silence."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from cst_d2.datasets.formats import foreign
from cst_d2.datasets.formats.yolo_classes import LIST_SUFFIXES, is_class_list, listed_names
from cst_d2.datasets.labels import Files, Labels
from cst_d2.datasets.parsers import looks_like
from cst_d2.datasets.paths import IMAGE_LIKE, UNSUPPORTED
from cst_d2.datasets.split_names import split_name
from cst_d2.media.images import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, VIDEO_SUFFIXES

UNKNOWN_KIND = "files of a kind that is not known are left out"

_FOUR_NUMBERS = rb'(?<![\w.])(?:-?[\d.]++(?:e[-+]?\d+)?[ \t,;"]++){3}-?\.?\d'
_GEOMETRY = rb"(?:annotations?|objects?|shapes|regions|detections|b?box(?:es)?|polygons?|points|x_?min|x1|x)"
_EMPTY = rb"\A\s*\Z"
_LABEL_SIGNS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), rb'"(?:images|%b)"\s*:|%b|%b' % (_GEOMETRY, _FOUR_NUMBERS, _EMPTY)),
    **dict.fromkeys((".csv", ".tsv"), rb"x_?min|bbox|%b" % _FOUR_NUMBERS),
    **dict.fromkeys((".yaml", ".yml"), rb"(?m)^names\s*:"),
    ".xml": rb"<(?:\w+:)?%b[\s>]|%b" % (_GEOMETRY, _EMPTY),
    ".txt": _FOUR_NUMBERS,
}
"""From the suffix of a text file to a pattern that it has if it holds labels."""

_NAMES_AN_IMAGE = rb"(?m)\.(jpe?g|png|bmp|tiff?|webp)\s*$"
_NOTE_NAME = re.compile(r"readme|licen[cs]e|copying|citation|changelog|notice", re.IGNORECASE)

# Documents, programs, weights, and what cameras, file managers and map tools put beside images.
_COMPANION_SUFFIXES = {
    ".md", ".rst", ".pdf", ".doc", ".docx", ".html", ".log", ".py", ".ipynb", ".sh", ".bat", ".cfg", ".toml", ".data",
    ".pt", ".pth", ".onnx", ".weights", ".cache", ".db", ".ini", ".xmp", ".aae", ".thm",
    ".tfw", ".jgw", ".pgw", ".wld", ".prj", ".ovr",
}  # fmt: skip
_MEDIA_SUFFIXES = IMAGE_LIKE | VIDEO_SUFFIXES
_KNOWN_SUFFIXES = {*_MEDIA_SUFFIXES, *_LABEL_SIGNS, *LIST_SUFFIXES, *foreign.SUFFIXES, *_COMPANION_SUFFIXES}


def is_of_unknown_kind(file: Path) -> bool:
    """Tells whether a file's name leaves open that it holds pictures or labels."""
    return file.suffix.lower() not in _KNOWN_SUFFIXES and not _NOTE_NAME.match(file.name)


def note_unused_images(labels: Labels, files: Files) -> None:
    """Adds problems to `labels` that count the unused images, the videos and the unknown kinds among `files`."""
    accounted_for = {str(record.file) for record in labels.records}
    accounted_for.update(image for problem in labels.problems for image in problem.images)
    # Tools write no label file for an image that nobody has looked at, so such an image is not background.
    unlisted = "images without a label file, or that the labels and their splits do not list, are left out"
    for suffixes, cause in ((IMAGE_SUFFIXES, unlisted), (UNSUPPORTED_SUFFIXES, UNSUPPORTED)):
        images = (file for suffix in suffixes for file in files[suffix])
        labels.leave_out((file for file in images if str(file) not in accounted_for), cause)
    note_videos_and_unknown_files(labels, files)


def note_videos_and_unknown_files(labels: Labels, files: Files) -> None:
    """Adds problems to `labels` that count the videos and the files of an unknown kind among `files`."""
    videos = (file for suffix in VIDEO_SUFFIXES for file in files[suffix])
    labels.leave_out(videos, "videos are left out, unless they are given as --unlabeled")
    unknown = [file for file in _unread_files(labels, files) if is_of_unknown_kind(file)]
    if unknown:
        labels.note(labels.path, f"{UNKNOWN_KIND}: {len(unknown):,}, such as {unknown[0]}")


def note_unused_labels(labels: Labels, files: Files, cause: str) -> None:
    """Adds problems to `labels` for the label files, split lists and class lists among `files` that were not read.

    Args:
        labels: What was read of a folder.
        files: The folder's files.
        cause: Why label files may have gone unread, as a clause such as "as they are in another format".
    """
    by_format: dict[str | None, list[Path]] = defaultdict(list)
    other_files = []
    for file in _unread_files(labels, files):
        format_name = foreign.foreign_format(file)
        if format_name or _may_hold_labels(file):
            by_format[format_name].append(file)
        else:
            other_files.append(file)

    for format_name, unread in by_format.items():
        count = f"{len(unread):,}, such as {unread[0]}"
        if format_name:
            labels.note(labels.path, f"label files are not read, as they are {format_name}: {count}. {foreign.CONVERT}")
        else:
            labels.note(labels.path, f"label files are not read, {cause}: {count}")
    has_splits = bool(labels.splits())
    for file in other_files:
        _note_list(labels, file, has_splits)


def count_other_files(labels: Labels, files: Files) -> int:
    """Counts the unread files that are no cause for a problem, such as notes and scripts."""
    reported = {problem.file for problem in labels.problems}
    return sum(
        not (
            str(file) in reported or is_of_unknown_kind(file) or foreign.foreign_format(file) or _may_hold_labels(file)
        )
        for file in _unread_files(labels, files)
    )


def _unread_files(labels: Labels, files: Files) -> Iterator[Path]:
    """Yields the files that are neither images nor videos, and that no reader has used."""
    used = {labels.path, *labels.used, *(record.source for record in labels.records)}
    for suffix in sorted(files.keys() - _MEDIA_SUFFIXES):
        yield from (file for file in files[suffix] if file not in used)


def _may_hold_labels(file: Path) -> bool:
    sign = _LABEL_SIGNS.get(file.suffix.lower())
    return sign is not None and not _NOTE_NAME.match(file.name) and looks_like(file, sign)


def _note_list(labels: Labels, file: Path, has_splits: bool) -> None:
    """Reports an unread file that may list the images of a split, or other classes than the labels have."""
    suffix = file.suffix.lower()
    is_named_as_split = split_name(file.stem) or "split" in file.stem.lower()
    if is_named_as_split and not has_splits and suffix in (".txt", ".csv", ".json"):
        advice = "Give each split as a list of images, such as test.txt, or as a table with a header"
        labels.note(file, f"may state splits, but is not read. {advice}")
    elif suffix in LIST_SUFFIXES and is_class_list(file):
        with labels.skipping(file):
            names = set(listed_names(file)) - {"__ignore__", "_background_"}  # which LabelMe reserves
            if names != set(labels.classes):
                labels.note(file, "is not used, and lists other classes than the labels have")
    elif suffix in LIST_SUFFIXES and looks_like(file, _NAMES_AN_IMAGE):
        labels.note(file, "lists images, but is not used, as neither its name nor the labels make it a split")
