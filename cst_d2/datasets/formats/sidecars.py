"""Finding the images of Pascal VOC and LabelMe, which have one label file for each."""

from collections import defaultdict
from pathlib import Path

from cst_d2.datasets.finder import Finder
from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.paths import descend, parts
from cst_d2.media.images import IMAGE_SUFFIXES

_LABEL_FOLDERS = ("annotations", "annotation", "labels", "xml", "xmls", "json", "jsons")


def attach_images(labels: Labels, images: Path | None) -> None:
    """Files get renamed in pairs, while the name inside the label file stays. So the file's own name counts first."""
    finder, by_folder = Finder(any_suffix=True), defaultdict[Path, list[Record]](list)
    for record in labels.records:
        by_folder[record.source.parent].append(record)
    places = {folder: _image_folders(folder) for folder in by_folder}
    for folder, records in by_folder.items():
        own = [record.source.stem + _suffix(record.name) for record in records]
        given = finder.locate([str(folder.relative_to(labels.path) / name) for name in own], [], images)
        for record, file, beside in zip(records, given, finder.locate(own, places[folder], None), strict=True):
            record.file = file or beside
    taken = {record.file for record in labels.records}
    for folder, records in by_folder.items():
        homes = list({record.file.parent for record in records if record.file})
        within = images if images and all(home.is_relative_to(images) for home in homes) else None
        for record in records:
            if record.file is None and record.name:
                (file,) = finder.locate([record.name], homes or places[folder], within)
                record.file = None if file in taken else file
            record.name = record.name or record.source.stem


def _suffix(name: str) -> str:
    suffix = Path(*parts(name)[-1:]).suffix
    return suffix if suffix.lower() in IMAGE_SUFFIXES else ".jpg"


def _image_folders(folder: Path) -> list[Path]:
    folders = [folder, descend(folder, "images")]
    if above := next((each for each in (folder, *folder.parents) if each.name.lower() in _LABEL_FOLDERS), None):
        below = folder.relative_to(above).parts
        folders += [descend(above.parent, *name, *below) for name in (["JPEGImages"], ["images"], ["img"], [])]
    return folders
