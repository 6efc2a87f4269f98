"""Telling what kind of labels a path holds, and reading them with all their splits."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from cst_d2.datasets.formats import coco, cvat, darknet, label_studio, labelme, voc, yolo
from cst_d2.datasets.labels import Files, Labels
from cst_d2.datasets.leftovers import note_unused_images, note_unused_labels
from cst_d2.datasets.paths import absolute, suffix_of, walk
from cst_d2.datasets.split_names import TRAINING, in_order, mentioned_split, split_name, splits_of_paths
from cst_d2.datasets.splits import assign_splits, drop_placeholders
from cst_d2.media.images import IMAGE_SUFFIXES
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import collector_paused


class Format(Protocol):
    def find(self, path: Path, files: Files) -> list[Path]:
        """What `read` should be given, of a named file or folder that holds `files`. Empty for other formats."""

    def read(self, path: Path, images: Path | None, /) -> Labels:
        """All records. Those without `splits` get them from the lists and folders around them."""


# The first that finds anything reads the data.
FORMATS: dict[str, Format] = {
    "yolo": yolo,
    "darknet": darknet,
    "cvat": cvat,
    "labelme": labelme,
    "voc": voc,
    "label studio": label_studio,
    "coco": coco,
}
_KINDS = "a COCO or Label Studio JSON file, a CVAT XML file, a YOLO data.yaml, or a Pascal VOC, LabelMe or YOLO folder"


class NoLabels(UserError):
    """A folder holds no labels of any format that is read."""


class Source(NamedTuple):
    """A data set whose format is known."""

    format: str
    path: Path  # what the format reads; with `parts`, the folder that holds them
    root: Path  # what the user named
    files: Files  # in `root`, if that is a folder
    parts: dict[Path, str] | None = None  # one label file for each split

    @property
    def kind(self) -> str:
        """The format, if `path` is what it reads."""
        return f"{self.format} splits" if self.parts else self.format

    @property
    def is_one_split(self) -> bool:
        """A named file such as train.json is not divided, in whichever folders its images lie."""
        return self.format == "coco" and self.root.is_file() and bool(mentioned_split(self.root.stem))

    @collector_paused()
    def read(self, images: Path | None = None) -> Labels:
        if images is not None and not (images := absolute(images)).is_dir():
            raise UserError(f"--images {images} is not a folder.")
        read = FORMATS[self.format].read
        if self.parts:
            labels = _joined(self.path, [(split, read(file, images)) for file, split in self.parts.items()])
        else:
            labels = read(self.path, images)
        if labels.errors and not any(record.annotations for record in labels.records):
            raise UserError(labels.errors[0])
        if self.root.is_dir():
            if self.format != "yolo":
                if self.path.is_file() and (name := split_name(self.path.stem)):
                    labels.records = [replace(record, splits=(name,)) for record in labels.records]
                assign_splits(labels, self.root, self.files, images)
            note_unused_labels(labels, self.files, "as they are in another format or outside the data set")
            note_unused_images(labels, self.files)
        # A run's own lists have absolute paths, and are one split each.
        elif self.format != "yolo" and not self.is_one_split and not all(str(r.file) == r.name for r in labels.records):
            assign_splits(labels, self.root.parent, self.files, images)
        drop_placeholders(labels)
        for split, cause in labels.missing.items():
            labels.note(labels.path, f"the {split} split is missing: {cause}")
        return labels


def list_files(folder: Path) -> Files:
    files: Files = defaultdict(list)
    for file in sorted(walk(folder), key=str):
        files[suffix_of(str(file))].append(file)
    return files


def identify(given: str | Path, files: Files | None = None) -> Source:
    """`files` is the folder's `list_files`, if the caller has that already."""
    if not (root := absolute(given)).exists():
        raise UserError(f"{given} does not exist.")
    if root.suffix.lower() in (".data", ".names") and root.is_file():  # darknet's files stand for their folder
        root = root.parent
    files = files or list_files(root)
    offered = files if root.is_dir() else defaultdict(list, {root.suffix.lower(): [root]})
    nested = [file for file in files[".yaml"] + files[".yml"] if file.stem.lower() == "data"]
    pictures = [file for suffix in IMAGE_SUFFIXES for file in files[suffix]]
    if (
        len(nested) == 1
        and nested[0].parent != root
        and pictures
        and all(file.is_relative_to(nested[0].parent) for file in pictures)
    ):
        return Source("yolo", nested[0], root, files)
    for name, reader in FORMATS.items():
        if len(found := reader.find(root, offered)) == 1:
            return Source(name, found[0], root, files)
        if found:
            return Source(name, root, root, files, _one_file_a_split(root, found, name != "yolo"))
    if not root.is_dir():
        raise UserError(f"{given} is not {_KINDS}.{' Unpack it first.' * (root.suffix.lower() == '.zip')}")
    if nested:
        return Source("yolo", nested[0], root, files, _one_file_a_split(root, nested, False) if nested[1:] else None)
    if files[".xml"] and not pictures:  # the reader says what is wrong with them
        return Source("voc", root, root, files)
    raise NoLabels(f"{root} holds no labels. Give {_KINDS} (with its classes.txt).")


def _one_file_a_split(root: Path, found: list[Path], joinable: bool) -> dict[Path, str]:
    """The split of each label file, train first. Refuses files that could as well be versions of one another."""
    steps = {file: file.relative_to(root).with_suffix("").parts for file in found}
    names = splits_of_paths(set(steps.values()))
    parts = {file: name for file in found if (name := names[steps[file]])}
    splits = in_order(parts.values())
    rivals = len({(file.parent, name) for file, name in parts.items()}) < len(parts)
    rivals |= len({len(steps[file]) for file in parts}) > 1  # such as the val.json of a run in this folder
    if not joinable or rivals or len(splits) < 2 or (len(parts) < len(found) and splits[0] not in TRAINING):
        listed = ", ".join(str(file.relative_to(root)) for file in found[:6])
        raise UserError(f"{root} holds several files that may be labels. Name one: {listed}.")
    return dict(sorted(parts.items(), key=lambda part: splits.index(part[1])))


def _joined(root: Path, parts: list[tuple[str, Labels]]) -> Labels:
    """Classes are matched by name."""
    classes = list(dict.fromkeys(name for _, part in parts for name in part.classes))
    whole = Labels(root, classes, class_ids=parts[0][1].class_ids)
    for split, part in parts:
        part.reorder(classes)
        whole.records += [replace(record, splits=(split,)) for record in part.records]
        whole.problems += part.problems
        whole.used.add(part.path)
        if not part.records:
            whole.missing[split] = f"{part.path} lists no images"
    return whole


def named_split(labels: Labels, wanted: str) -> str:
    """The data set's own name for the split that a user typed."""
    splits = labels.splits()
    names = [wanted.lower(), split_name(wanted) or wanted]
    if found := next((name for name in names if name in splits), None):
        return found
    cause = next(
        (f" Its {name} split is missing: {labels.missing[name]}." for name in names if name in labels.missing), ""
    )
    raise UserError(f"{labels.path} has no split called {wanted}. It has: {', '.join(splits) or 'no splits'}.{cause}")
