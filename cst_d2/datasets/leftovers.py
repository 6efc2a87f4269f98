"""Counting the images, label files and class lists in a named folder that its data set does not use."""

from cst_d2.datasets.formats.yolo_classes import LIST_SUFFIXES, is_class_list, listed_names
from cst_d2.datasets.formats.yolo_rows import SIGN
from cst_d2.datasets.labels import Files, Labels, looks_like
from cst_d2.datasets.paths import UNSUPPORTED
from cst_d2.datasets.split_names import split_name
from cst_d2.media.images import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, VIDEO_SUFFIXES

_SIGNS = {
    ".json": rb'"(images|annotations|shapes|objects|regions|bbox)"\s*:|\A\s*\Z',
    ".xml": rb"<(\w+:)?annotations?[\s>]|\A\s*\Z",
    ".yaml": rb"(?m)^names\s*:",
    ".csv": rb"x_?min|bbox|region_shape",
    ".txt": SIGN,
}


def note_unused_images(labels: Labels, files: Files) -> None:
    """The tools write no label file for an image that nobody has looked at, so such an image is not background."""
    known = {str(record.file) for record in labels.records}
    known.update(image for problem in labels.problems for image in problem.images)
    for suffixes, cause in (
        (IMAGE_SUFFIXES, "images without a label file, or that the labels and their splits do not list, are left out"),
        (UNSUPPORTED_SUFFIXES, UNSUPPORTED),
        (VIDEO_SUFFIXES, "videos are left out, unless they are given as --unlabeled"),
    ):
        labels.leave_out((file for suffix in suffixes for file in files[suffix] if str(file) not in known), cause)


def note_unused_labels(labels: Labels, files: Files, cause: str) -> None:
    used = {labels.path, *labels.used, *(record.source for record in labels.records)}
    unused = [
        file for suffix, sign in _SIGNS.items() for file in files[suffix] if file not in used and looks_like(file, sign)
    ]
    if unused:
        labels.note(labels.path, f"label files are not read, {cause}: {len(unused):,}, such as {unused[0]}")
    tables = [] if labels.splits() else files[".txt"] + files[".csv"] + files[".json"]
    for file in sorted({*tables} - used - {*unused}, key=str):
        if split_name(file.stem) or "split" in file.stem.lower():
            labels.note(
                file, "may state splits, but is not read. Give each split as a list of images, such as test.txt"
            )
            used.add(file)
    for file in (file for suffix in LIST_SUFFIXES for file in files[suffix] if file not in used):
        if is_class_list(file):
            with labels.skipping(file):
                if {*listed_names(file)} - {"__ignore__", "_background_"} != {*labels.classes}:
                    labels.note(file, "is not used, and lists other classes than the labels have")
        elif looks_like(file, rb"(?m)\.(jpe?g|png|bmp|tiff?|webp)\s*$"):
            labels.note(file, "lists images, but is not used, as neither its name nor the labels make it a split")
