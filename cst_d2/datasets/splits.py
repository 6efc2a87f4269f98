"""Which split each image of a data set is in, by lists of images and by folder names. The same for every format."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from cst_d2.datasets.labels import Files, Labels, Record, looks_like, read_lines
from cst_d2.datasets.paths import descend, folded, parts
from cst_d2.datasets.split_names import (
    SCORING,
    TRAINING,
    Steps,
    mentioned_split,
    split_name,
    splits_of_paths,
)
from cst_d2.media.images import IMAGE_SUFFIXES

_SUFFIXES = {*IMAGE_SUFFIXES, ".xml", ".json", ".txt"}
_FLAG = re.compile(r"\s+(1|0|-1)$")  # ends each line of VOC's per-class lists


def assign_splits(labels: Labels, root: Path, files: Files, images: Path | None = None) -> None:
    """Gives splits to the records that have none: by the lists among `files`, else by their folders below `root`.

    Beside a val or test split, and without a stated train split, the remaining images are the train split.
    """
    listed = not labels.splits() and _by_lists(labels, root, files)
    stated = {*labels.splits(), *labels.missing}
    _by_folders([record for record in labels.records if not record.splits], stated, root, images)
    if not listed and (found := labels.splits()):
        for folder in (*root.glob("*"), *descend(root, "images").glob("*")) if any(files.values()) else ():
            if (name := split_name(folder.name, plain=True)) and name not in found and not folder.is_file():
                labels.missing[name] = f"{folder} {'has no labelled images' if folder.exists() else 'leads nowhere'}"
        scored = {record.file for record in labels.records if record.splits}
        present = {record.file for record in labels.records}.union(*(files[suffix] for suffix in IMAGE_SUFFIXES))
        if len(found) == 1 and found[0] in SCORING and not labels.missing and present <= scored:
            for record in labels.records:  # the user named nothing else, so this is all their data
                record.splits = ()
            return
    known = {*labels.splits(), *labels.missing}
    if "train" not in stated and known & {"train", *SCORING} and ("trainval" not in known or "val" in known):
        _fill_train(labels, within=("trainval",) if "trainval" in stated else ())
    elif {"trainval", "val"} <= {*labels.splits()} and not labels.missing:  # of two VOC years, one may lack a train.txt
        _fill_train(labels, within=("trainval",))
    if labels.splits() and (rest := [record for record in labels.records if not record.splits]):
        labels.note(labels.path, f"labelled images that are in no split: {len(rest):,}, such as {rest[0].name}")


def drop_placeholders(labels: Labels) -> None:
    """Tools that demand a val split are often given the train split again. That is no val split."""
    for split in [name for name in labels.splits() if name in SCORING]:
        if all((split in record.splits) == ("train" in record.splits) for record in labels.records):
            labels.note(labels.path, f"the {split} split only repeats the train split, so there is no {split} split")
            for record in labels.records:
                record.splits = tuple(name for name in record.splits if name != split)


def _fill_train(labels: Labels, within: tuple[str, ...]) -> None:
    """Adds the images that are in no val or test split, not even under another path by a link."""
    rest = [r for r in labels.records if not {*r.splits} & {"train", *SCORING} and {*within} <= {*r.splits}]
    taken = {os.path.realpath(r.file) for r in labels.records if rest and r.file and {*r.splits} & {"train", *SCORING}}
    aliases = {record.file for record in rest if record.file and os.path.realpath(record.file) in taken}
    for record in rest:
        record.splits += ("train",) * (record.file not in aliases)
    labels.used |= {record.source for record in rest}
    labels.records = [record for record in labels.records if record.splits or record.file not in aliases]
    kept = {record.file for record in labels.records}
    labels.leave_out(aliases - kept, "images that a split's folder links to are used only in that split")


def _by_folders(records: list[Record], stated: set[str], root: Path, images: Path | None) -> None:
    """The label file's folder counts before the image's."""

    def folders(files: Iterable[Path | None]) -> list[Steps]:
        paths = [file.parts[:-1] if file else () for file in files]
        starts = [start.parts for start in (images, root) if start]
        return [next((path[len(start) :] for start in starts if path[: len(start)] == start), ()) for path in paths]

    for paths in (folders(record.source for record in records), folders(record.file for record in records)):
        names = splits_of_paths(set(paths))
        for record, path in zip(records, paths, strict=True):
            if not record.splits and (name := names[path]) and name not in stated:
                record.splits = (name,)


def _by_lists(labels: Labels, root: Path, files: Files) -> bool:
    """Returns whether there are any lists."""
    sources = {record.source for record in labels.records}
    # The image test1.jpg may have a label file test1.txt.
    own_labels = {record.file.with_suffix(".txt") for record in labels.records if record.file and files[".txt"]}
    texts = [file for file in files[".txt"] if file not in sources and file not in own_labels]
    lists = _darknet_lists(labels, files[".data"], texts) or _usual_lists(root, texts)
    index = _Index(labels.records if lists else [])
    what = "has no XML file" if any(source.suffix.lower() == ".xml" for source in sources) else "was not found"
    for split, own in lists.items():
        lost: dict[str, Path] = {}
        for file in own:
            labels.used.add(file)
            # A VOC folder's lists speak of that folder alone.
            home = next((above.parent for above in file.parents[:2] if above.name.lower() == "imagesets"), root)
            for line in filter(None, read_lines(file)):
                if record := index.find(line, split, home):
                    record.splits = tuple(dict.fromkeys((*record.splits, split)))
                else:
                    lost.setdefault(line, file)
        if split not in labels.splits():
            labels.missing[split] = f"{own[0]} names no image that is there"
            continue
        for line, file in lost.items():
            labels.note(file, f"{line} {what}, or several files could be meant; left out")
    return bool(lists or labels.missing)


def _darknet_lists(labels: Labels, settings: list[Path], texts: list[Path]) -> dict[str, list[Path]]:
    """Those that an obj.data names. Its paths start in darknet's own folder."""
    lists: dict[str, list[Path]] = defaultdict(list)
    for file in settings:
        lines = read_lines(file) if looks_like(file, rb"(?m)^\W*(train|valid)\s*=") else []
        for key, _, value in (line.partition("=") for line in lines):
            if (
                (split := split_name(key.strip(), plain=True))
                and (steps := parts(value.strip(" \t'\"")))
                and "." in value
            ):
                places = (descend(file.parent, *steps[start:]) for start in range(len(steps)))
                if found := next(filter(os.path.isfile, places), None):
                    lists[split].append(found)
                else:
                    labels.missing[split] = f"{file} names {value.strip()}, which does not exist"
    if lists:  # darknet has no key for a test list
        for split, own in _usual_lists(settings[0].parent, texts).items():
            if split not in {*lists, *labels.missing} and not any(own[0] in each for each in lists.values()):
                lists[split] = own
    return lists


def _usual_lists(root: Path, texts: list[Path]) -> dict[str, list[Path]]:
    """All lists in ImageSets/Main, and those in `root` or ImageSets that are named after a split.

    Without any, those of the first folder that has both a training and a scoring list.
    """
    voc = [file for file in texts if [step.lower() for step in file.parts[-3:-1]] == ["imagesets", "main"]]
    beside = [file for file in texts if file.parent == root or file.parent.name.lower() in ("imagesets", "splits")]
    if not voc and not any(mentioned_split(file.stem) for file in beside):
        homes = [{file.parent for file in texts if split_name(file.stem) in kind} for kind in (TRAINING, SCORING)]
        home = min(set.intersection(*homes), default=None)
        beside = [file for file in texts if file.parent == home]
    names = splits_of_paths({(file.stem,) for file in voc + beside} | {()})
    lists: dict[str, list[Path]] = defaultdict(list)
    per_class: dict[str, list[Path]] = defaultdict(list)
    plain = any(split_name(file.stem) for file in voc + beside)
    for file in voc + beside:
        name = split_name(file.stem) if plain else names[file.stem,]
        if file in beside and not name:
            continue
        lines = [line for line in read_lines(file) if line]
        if "_" in file.stem and lines and all(map(_FLAG.search, lines)):
            per_class[mentioned_split(file.stem) or file.stem.rpartition("_")[2].lower()].append(file)
        elif name or lines:
            lists[name or file.stem.lower()].append(file)
    for name, own in list(lists.items()):
        if len({re.sub(r"\D", "", file.stem) for file in own}) > 1:  # folds, such as val1 and val2, are not joined
            del lists[name]
            lists |= {file.stem.lower(): [file] for file in own}
    return per_class | lists


def _steps(name: str) -> Steps:
    """The steps of a path without its file's suffix, the last step first."""
    *folders, base = parts(name) or [""]
    stem, dot, suffix = base.rpartition(".")
    return (stem if dot + suffix.lower() in _SUFFIXES and stem else base), *reversed(folders)


class _Index:
    """Finds the record that a line of a list means, by the end of its image's or its label file's path."""

    def __init__(self, records: list[Record]) -> None:
        self._by_end: dict[Steps, list[tuple[Steps, Record]]] = defaultdict(list)
        self._folders: set[str] = set()
        for record in records:
            for steps in {_steps(str(record.file or record.name)), _steps(str(record.source))}:
                end = tuple(map(folded, steps[:3]))
                self._folders.update(end[1:])
                for length in range(len(end)):
                    self._by_end[end[: length + 1]].append((steps, record))

    def find(self, line: str, split: str, home: Path) -> Record | None:
        """A line may go on with a flag or with the label file's path."""
        for steps in map(_steps, dict.fromkeys((line, _FLAG.sub("", line), line.split()[0]))):
            ends = (tuple(map(folded, steps[:length])) for length in (3, 2, 1))
            ranks: dict[tuple[int, ...], dict[int, Record]] = defaultdict(dict)
            for own, record in next(filter(None, map(self._by_end.get, ends)), []):
                pairs = list(zip(map(folded, steps), map(folded, own), strict=False))
                alike = next((at for at, (a, b) in enumerate(pairs) if a != b), len(pairs))
                if alike >= min(len(pairs), 3) or not self._are_other_folders(*pairs[alike]):
                    in_split = any(split_name(step) == split for step in own[1:3])
                    rank = record.source.is_relative_to(home), alike, in_split, own[0] == steps[0], -len(own)
                    ranks[rank][id(record)] = record
            if ranks:
                best, *ties = ranks[max(ranks)].values()
                return None if ties else best
        return None

    def _are_other_folders(self, stated: str, found: str) -> bool:
        """Then the image that was found is only a namesake of a missing one."""
        if split_name(stated) and split_name(found):
            return split_name(stated) != split_name(found)
        return stated in self._folders
