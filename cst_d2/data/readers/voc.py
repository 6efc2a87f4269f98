"""Pascal VOC XML."""

from pathlib import Path
from xml.etree import ElementTree

from cst_d2.data.readers.labels import Labels, Record, class_name, enclosing, parsing, read_lines, stated_size
from cst_d2.data.readers.paths import descend, folded, parts, walk
from cst_d2.data.readers.sidecars import gather, note_unlabeled
from cst_d2.structures.dataset import Annotation
from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import MOST_LEVELS, read_limited


class _WithoutDoctype(ElementTree.TreeBuilder):
    def doctype(self, *_: str) -> None:
        raise ValueError("it has a DOCTYPE, which a VOC file does not need and whose entities could fill the memory")


def split_lists(root: Path) -> dict[str, Path]:
    """The lists in ImageSets/Main, less the per-class ones: cat_train.txt, whose lines end in 1, 0 or -1."""
    files = {file.stem: file for file in sorted(walk(descend(root, "ImageSets", "Main"), {".txt"}))}
    lists = {}
    for name, file in files.items():
        rows = [line.split() for line in read_lines(file) if line]
        if rows and not ("_" in name and all(len(row) > 1 and row[-1] in ("1", "0", "-1") for row in rows)):
            lists[name] = file
    return lists


def read(root: Path, split: str | None, images: Path | None) -> Labels:
    folder = annotations if (annotations := descend(root, "Annotations")).is_dir() else root
    names: dict[str, int] = {}
    # All files are read whatever the split, so that every split has the same classes.
    records = [record for file in sorted(walk(folder, {".xml"}), key=str) if (record := _record(file, names))]
    if not records:
        raise UserError(f"{root} has no Pascal VOC file: none of its XML files starts with <annotation>.")
    labels = gather(root, records, list(names), images)
    if split is None:
        note_unlabeled(labels)
        return labels
    listing = split_lists(root)[split]
    stems = {record.source.relative_to(folder).with_suffix("").as_posix(): record for record in records}
    loose = {folded(stem): record for stem, record in stems.items()}
    labels.records = []
    for stem in dict.fromkeys("/".join(parts(line)) for line in read_lines(listing) if line):
        if record := stems.get(stem) or loose.get(folded(stem)) or stems.get(stem.rpartition(".")[0]):
            labels.records.append(record)
        else:
            labels.note(listing, f"{stem} has no XML file; left out")
    return labels


def read_xml(file: Path) -> ElementTree.Element:
    with parsing(file):
        level = [root := ElementTree.fromstring(read_limited(file), ElementTree.XMLParser(target=_WithoutDoctype()))]
        for _ in range(MOST_LEVELS):
            if not (level := [child for node in level for child in node]):
                return root
        raise ValueError(f"it is nested more than {MOST_LEVELS} levels deep")


def _record(file: Path, names: dict[str, int]) -> Record | None:
    root = read_xml(file)
    for node in root.iter():
        node.tag = node.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        return None
    size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
    record = Record(file, root.findtext("filename", "").strip(), size=size)
    # VOC counts pixels from 1, but CVAT, Label Studio and LabelImg write the same corners as in their other formats.
    # Only Roboflow adds 1, to all four.
    offset = int(root.findtext("source/database", "").strip().startswith("roboflow"))
    for number, node in enumerate(root.findall("object"), start=1):
        place = f"object {number}"
        with parsing(file, place):
            corners = {child.tag: child.text or "" for child in node.findall("bndbox/*")}
            box = enclosing(float(corners[key]) - offset for key in ("xmin", "ymin", "xmax", "ymax"))
            category = names.setdefault(class_name(node.findtext("name")), len(names))
            difficult = node.findtext("difficult", "").strip().lower() in ("1", "true")
            record.annotations.append((place, Annotation(box, category, difficult=difficult)))
    return record
