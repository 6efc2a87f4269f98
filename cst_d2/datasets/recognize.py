"""Tells what kind of labels a path holds, and reads them with all their splits."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, Protocol

from cst_d2.datasets.formats import coco, cvat, darknet, foreign, label_studio, labelme, spreadsheets, table, voc, yolo
from cst_d2.datasets.formats.finder import Finder
from cst_d2.datasets.labels import Files, Labels
from cst_d2.datasets.paths import absolute, suffix_of, walk
from cst_d2.datasets.split_names import TRAINING, in_order, mentioned_split, split_name, splits_of_paths
from cst_d2.datasets.splits import apply_split_tables, assign_splits, drop_placeholders
from cst_d2.datasets.unread import note_unused_images, note_unused_labels
from cst_d2.media.images import IMAGE_SUFFIXES
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import collector_paused


class Format(Protocol):
    """What a module in `formats/` offers."""

    def find(self, path: Path, files: Files, /) -> list[Path]:
        """Returns the files or the folder that `read` should be given, or [] if the labels are in another format.

        Args:
            path: The file or folder that the user named.
            files: That file, or the files in that folder.
        """

    def read(self, path: Path, finder: Finder, /) -> Labels:
        """Reads what `find` gave. Records without `splits` later get them from the lists and folders around them."""


# The first that finds anything reads the data.
FORMATS: dict[str, Format] = {
    "yolo": yolo,
    "darknet": darknet,
    "cvat": cvat,
    "labelme": labelme,
    "voc": voc,
    "label studio": label_studio,
    "coco": coco,
    "table": table,
}
_KINDS = (
    "a COCO or Label Studio JSON file, a CVAT XML file, a CSV table of boxes, a YOLO data.yaml, "
    "or a Pascal VOC, LabelMe or YOLO folder"
)


class NoLabels(UserError):
    """A folder holds no labels of any format that is read."""


class Source(NamedTuple):
    """A data set whose format is known, and that has not been read yet.

    Attributes:
        format: A key of `FORMATS`.
        path: What the format reads. With `parts`, the folder that holds them.
        root: What the user named.
        files: The files in `root`, if that is a folder.
        parts: The label files, if there are several, each with its split, or all with None if they are not splits.
    """

    format: str
    path: Path
    root: Path
    files: Files
    parts: dict[Path, str | None] | None = None

    @property
    def kind(self) -> str:
        """The format if `path` is what it reads, and otherwise a text such as "coco splits"."""
        return f"{self.format} splits" if self.parts else self.format

    @property
    def is_one_split(self) -> bool:
        """Whether the user named a file such as train.json, which the folders of its images do not divide."""
        return self.format == "coco" and self._is_named_after_split

    @property
    def _is_named_after_split(self) -> bool:
        return self.root.is_file() and mentioned_split(self.root.stem) is not None

    @collector_paused()
    def read(self, images: Path | None = None) -> Labels:
        """Reads the labels, finds their images, and gives each image its splits.

        Args:
            images: A folder that is searched for the images first, and at any depth.
        """
        if images is not None:
            images = absolute(images)
            if not images.is_dir():
                raise UserError(f"--images {images} is not a folder.")
        labels = self._read_files(images)
        if labels.errors and not any(record.annotations for record in labels.records):
            raise UserError(labels.errors[0])
        if images is None and not any(record.file for record in labels.records):
            labels = self._with_images_below_root() or labels

        self._assign_splits(labels, images)
        if self.root.is_dir():
            note_unused_labels(labels, self.files, "as they are in another format or outside the data set")
            note_unused_images(labels, self.files)
        for split, cause in labels.missing.items():
            labels.note(labels.path, f"the {split} split is missing: {cause}")
        return labels

    def _read_files(self, images: Path | None) -> Labels:
        reader, finder = FORMATS[self.format], Finder(images)
        if not self.parts:
            return reader.read(self.path, finder)
        parts = []
        for file, split in self.parts.items():
            part = reader.read(file, finder)
            if split is None and len(part.records) > 1:
                raise _several_label_files(self.root, list(self.parts))
            parts.append((part, split))
        labels = _joined(self.path, parts)
        if not any(self.parts.values()) and _repeats_an_image(labels):
            raise _several_label_files(self.root, list(self.parts))
        return labels

    def _with_images_below_root(self) -> Labels | None:
        """Reads the labels again with the named folder as `--images`, unless several records then claim one image."""
        if not _images_among(self.files):
            return None
        labels = self._read_files(self.root)
        return None if _repeats_an_image(labels) else labels

    def _assign_splits(self, labels: Labels, images: Path | None) -> None:
        if self.root.is_dir():
            folder, files = self.root, self.files
        else:
            folder, files = self.root.parent, _tables_beside(self.root)

        if self.format == "yolo":  # a data.yaml leaves nothing to lists and folders
            drop_placeholders(labels)
            apply_split_tables(labels, folder, files)
            return
        if self.root.is_dir():
            split = split_name(self.path.stem) if self.path.is_file() else None
            if split:
                _put_into_split(labels, split)
            assign_splits(labels, folder, files, images)
        elif not (self.format in ("coco", "table") and self._is_named_after_split) and not _is_run_list(labels):
            assign_splits(labels, folder, files, images)
        drop_placeholders(labels)


def list_files(folder: Path) -> Files:
    """Returns all visible files at any depth in a folder. Anything that is not a folder has none."""
    files: Files = defaultdict(list)
    for file in sorted(walk(folder), key=str):
        files[suffix_of(file.name)].append(file)
    return files


def identify(path: str | Path, files: Files | None = None) -> Source:
    """Tells the format of the labels in a file or a folder, without reading them.

    Args:
        path: What the user named.
        files: The result of `list_files` for it, if the caller has that already.

    Raises:
        NoLabels: If a folder holds no labels that are read.
        UserError: If the path does not exist, is a file of another kind, or holds label files that may be rivals.
    """
    root = absolute(path)
    if not root.exists():
        raise UserError(f"{path} does not exist.")
    if root.is_file() and root.suffix.lower() in (".data", ".names"):  # darknet's files stand for their folder
        root = root.parent
    files = files or list_files(root)
    images = _images_among(files)

    # An archive often unpacks into a further folder.
    data_yamls = [file for file in files[".yaml"] + files[".yml"] if file.stem.lower() == "data"]
    if len(data_yamls) == 1 and images and all(image.is_relative_to(data_yamls[0].parent) for image in images):
        return Source("yolo", data_yamls[0], root, files)

    offered = files if root.is_dir() else defaultdict(list, {root.suffix.lower(): [root]})
    for name, reader in FORMATS.items():
        label_paths = reader.find(root, offered)
        if len(label_paths) == 1:
            return Source(name, label_paths[0], root, files)
        if label_paths:
            return Source(name, root, root, files, _parts(name, root, label_paths))

    if len(data_yamls) > 1:
        raise _several_label_files(root, data_yamls)
    if data_yamls:
        return Source("yolo", data_yamls[0], root, files)
    if files[".xml"] and not images:  # the reader says what is wrong with them
        return Source("voc", root, root, files)
    raise _no_labels(root, offered)


def named_split(labels: Labels, wanted: str) -> str:
    """Returns the data set's own name for the split that a user typed, or raises a `UserError` that lists them."""
    splits = labels.splits()
    spellings = [wanted.lower(), split_name(wanted) or wanted]
    for spelling in spellings:
        if spelling in splits:
            return spelling
    message = f"{labels.path} has no split called {wanted}. It has: {', '.join(splits) or 'no splits'}."
    missing = next((spelling for spelling in spellings if spelling in labels.missing), None)
    if missing:
        message += f" Its {missing} split is missing: {labels.missing[missing]}."
    raise UserError(message)


def _images_among(files: Files) -> list[Path]:
    return [file for suffix in IMAGE_SUFFIXES for file in files[suffix]]


def _tables_beside(label_file: Path) -> Files:
    """Returns the tables directly beside a label file, which may state its splits."""
    files: Files = defaultdict(list)
    for suffix in spreadsheets.SUFFIXES:
        files[suffix] = sorted(label_file.parent.glob(f"[!.]*{suffix}", case_sensitive=False))
    return files


def _is_run_list(labels: Labels) -> bool:
    """Tests whether the labels name every image by its absolute path, as the lists in a run's folder do."""
    return all(str(record.file) == record.name for record in labels.records)


def _repeats_an_image(labels: Labels) -> bool:
    images = [record.file or record.name for record in labels.records]
    return len(set(images)) < len(images)


def _no_labels(root: Path, files: Files) -> UserError:
    """Returns the error for a path without labels that are read. It names a foreign format if there is one."""
    candidates = (file for suffix in foreign.SUFFIXES for file in files[suffix])
    refusals = (foreign.refusal(file, name) for file in candidates if (name := foreign.foreign_format(file)))
    refusal = next(refusals, None)
    if root.is_dir():
        return NoLabels(f"{root} holds no labels. {refusal or f'Give {_KINDS} (with its classes.txt).'}")
    advice = " Unpack it first." if root.suffix.lower() == ".zip" else ""
    return UserError(refusal or f"{root} is not {_KINDS}.{advice}")


def _several_label_files(root: Path, label_files: list[Path]) -> UserError:
    listed = ", ".join(str(file.relative_to(root)) for file in label_files[:6])
    return UserError(f"{root} holds several files that may be labels. Name one: {listed}.")


def _parts(format_name: str, root: Path, label_files: list[Path]) -> dict[Path, str | None]:
    """Returns the split of each of several label files, train first.

    If they are not one file for each split, none gets a split. Reading then refuses them unless each is about an image
    of its own, because they could as well be versions of one another.
    """
    if format_name == "yolo":
        raise _several_label_files(root, label_files)
    steps = {file: file.relative_to(root).with_suffix("").parts for file in label_files}
    splits_by_steps = splits_of_paths(set(steps.values()))
    split_of = {file: split for file in label_files if (split := splits_by_steps[steps[file]])}
    splits = in_order(split_of.values())

    share_a_folder = len({(file.parent, split) for file, split in split_of.items()}) < len(split_of)
    differ_in_depth = len({len(steps[file]) for file in split_of}) > 1  # such as the val.json of a run in this folder
    may_lack_train = len(split_of) < len(label_files) and not set(splits[:1]) <= set(TRAINING)
    if len(splits) < 2 or share_a_folder or differ_in_depth or may_lack_train:
        return dict.fromkeys(label_files)
    return {file: split for split in splits for file in split_of if split_of[file] == split}


def _put_into_split(labels: Labels, split: str) -> None:
    """Gives the records the split that their file is named after. A training file may state finer splits itself."""
    for record in labels.records:
        if not (record.splits and split in TRAINING):
            record.splits = (split,)


def _joined(root: Path, parts: list[tuple[Labels, str | None]]) -> Labels:
    """Joins the labels of several files, each with its split if it has one. Classes are matched by name."""
    classes = list(dict.fromkeys(name for part, _ in parts for name in part.classes))
    first_part, first_split = parts[0]
    whole = Labels(root, classes, class_ids=first_part.class_ids if first_split else {})
    for part, split in parts:
        part.reorder(classes)
        if split:
            _put_into_split(part, split)
            if not part.records:
                whole.missing[split] = f"{part.path} lists no images"
        whole.records += part.records
        whole.problems += part.problems
        whole.errors += part.errors
        whole.used.add(part.path)
    return whole
