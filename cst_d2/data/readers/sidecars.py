"""What Pascal VOC and LabelMe share: one label file per image, and classes known only by the names in use."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from cst_d2.data.readers.labels import Labels, Record
from cst_d2.data.readers.paths import IMAGE_SUFFIXES, Finder, descend, parts, walk

_LABEL_FOLDERS = ("annotations", "annotation", "labels", "xml", "xmls", "json", "jsons")


def gather(root: Path, records: list[Record], names: list[str], images: Path | None) -> Labels:
    """Finds the images and sorts the classes. The records' categories are positions in `names`."""
    labels = Labels(root, sorted(names), records)
    position = [labels.classes.index(name) for name in names]
    for record in records:
        record.annotations = [(at, replace(each, category=position[each.category])) for at, each in record.annotations]

    # Files get renamed in pairs, while the name inside the label file stays. So the label file's own name counts first.
    finder, folders = Finder(any_suffix=True), cache(_image_folders)
    own = [str(record.source.relative_to(root).with_suffix(_suffix(record.name))) for record in records]
    for record, name, file in zip(records, own, finder.locate(own, [], images), strict=True):
        beside = (finder.inside(folder, Path(name).name) for folder in folders(record.source.parent))
        record.file = file or next(filter(None, beside), None)
    taken = {record.file for record in records}
    for record in records:
        if record.file is None and record.name:
            (file,) = finder.locate([record.name], folders(record.source.parent), images)
            record.file = None if file in taken else file
        record.name = record.name or record.source.stem
    return labels


def note_unlabeled(labels: Labels) -> None:
    """The tools write no file for an image that nobody has looked at, so such an image is not background."""
    used = {record.file for record in labels.records if record.file}
    folders = {file.parent for file in used}
    others = sorted(file for file in walk(labels.path, IMAGE_SUFFIXES) if file.parent in folders and file not in used)
    if others:
        labels.note(labels.path, f"images without a label file are left out: {len(others):,}, such as {others[0].name}")


def _suffix(name: str) -> str:
    suffix = Path(*parts(name)[-1:]).suffix
    return suffix if suffix.lower() in IMAGE_SUFFIXES else ".jpg"


def _image_folders(folder: Path) -> list[Path]:
    folders = [folder, descend(folder, "images")]
    if above := next((each for each in (folder, *folder.parents) if each.name.lower() in _LABEL_FOLDERS), None):
        below = folder.relative_to(above).parts
        folders += [descend(above.parent, *name, *below) for name in (["JPEGImages"], ["images"], ["img"], [])]
    return folders
