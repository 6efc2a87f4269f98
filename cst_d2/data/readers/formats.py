"""Telling what kind of labels a path holds, and handing it to that reader."""

from pathlib import Path
from typing import Literal, NamedTuple

from cst_d2.data.readers import coco, labelme, voc, yolo
from cst_d2.data.readers.labels import Labels, read_json
from cst_d2.data.readers.paths import IMAGE_SUFFIXES, absolute, descend, folded, walk
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import collector_paused

_KINDS = "a COCO JSON file, a YOLO data.yaml, or a Pascal VOC, LabelMe or YOLO folder"
_NAME_LISTS = (("classes.txt",), ("labels", "classes.txt"), ("obj.names",), ("images", "classes.txt"))


class Source(NamedTuple):
    kind: Literal["coco", "yolo", "bare yolo", "voc", "labelme"]
    path: Path
    names: Path = Path()  # bare YOLO's list of classes

    def splits(self) -> list[str]:
        if self.kind == "yolo":
            return yolo.splits(self.path)
        return list(voc.split_lists(self.path)) if self.kind == "voc" else []

    @collector_paused()
    def read(self, split: str | None, images: Path | None) -> Labels:
        if images is not None and not (images := absolute(images)).is_dir():
            raise UserError(f"--images {images} is not a folder.")
        split = None if split is None else self._split(split)
        match self.kind:
            case "coco":
                return coco.read(self.path, images)
            case "yolo":
                return yolo.read(self.path, split, images)
            case "bare yolo":
                return yolo.read_bare(self.path, self.names, images)
            case "voc":
                return voc.read(self.path, split, images)
            case "labelme":
                return labelme.read(self.path, images)

    def _split(self, wanted: str) -> str:
        splits = self.splits()
        same = ("val", "valid", "validation") if wanted.lower() in ("val", "valid", "validation") else (wanted.lower(),)
        if fitting := [wanted] if wanted in splits else [split for split in splits if split.lower() in same]:
            return fitting[0]
        raise UserError(f"{self.path} has no split called {wanted}. It has: {', '.join(splits) or 'no splits'}.")


def identify(given: str | Path) -> Source:
    path = absolute(given)
    if not path.exists():
        raise UserError(f"{given} does not exist.")
    if path.is_dir():
        return _identify_folder(path)
    if path.suffix.lower() == ".json":
        return Source("coco", path)
    if path.suffix.lower() in yolo.YAML_SUFFIXES:
        return Source("yolo", path)
    raise UserError(f"{given} is not {_KINDS}.{' Unpack it first.' * (path.suffix.lower() == '.zip')}")


def _file_for_each_image(root: Path, xmls: list[Path], jsons: list[Path]) -> Source | None:
    if len(jsons) > len(xmls) and any(labelme.is_labelme(read_json(file)) for file in jsons[:20]):
        return Source("labelme", root)
    return Source("voc", root) if xmls else None


def _has_yolo_rows(root: Path, names: Path, jsons: list[Path]) -> bool:
    """Users keep a classes.txt and notes beside LabelMe's files too."""
    texts = {folded(file.stem) for file in walk(root, {".txt"}) if file != names and file.parent.name != "Main"}
    stems = {folded(file.stem) for file in walk(root, IMAGE_SUFFIXES)} if jsons else set()
    return bool(texts & stems if any(folded(file.stem) in stems for file in jsons) else texts)


def _identify_folder(root: Path) -> Source:
    files = sorted(walk(root, {".xml", ".json", *yolo.YAML_SUFFIXES}), key=str)
    yamls = [file for file in files if file.suffix.lower() in yolo.YAML_SUFFIXES]
    xmls, jsons = ([file for file in files if file.suffix.lower() == suffix] for suffix in (".xml", ".json"))
    beside = [file for file in yamls if file.parent == root]
    usual = [file for file in beside if file.stem.lower() == "data"]
    try:
        described = usual or [file for file in beside if "names" in yolo.load_yaml(file)]
    except UserError:
        if source := _file_for_each_image(root, xmls, jsons):  # so that YAML file is about something else
            return source
        raise
    if len(described) == 1:
        return Source("yolo", described[0])
    if not described:
        names = next((file for steps in _NAME_LISTS if (file := descend(root, *steps)).is_file()), None)
        if names and not xmls and _has_yolo_rows(root, names, jsons):
            return Source("bare yolo", root, names)
        if source := _file_for_each_image(root, xmls, jsons):
            return source
    candidates = described or [file for file in yamls if file.stem.lower() == "data"] or jsons
    if len(candidates) == 1:
        return identify(candidates[0])
    if candidates:
        listed = ", ".join(str(file.relative_to(root)) for file in candidates[:6])
        raise UserError(f"{root} holds several files that may be labels. Name one: {listed}.")
    raise UserError(f"{root} holds no labels. Give {_KINDS} (with its classes.txt).")
