"""Finding the image files that a label file names."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from cst_d2.datasets.paths import absolute, descend, each_once, folded, parts, suffix_of, walk
from cst_d2.datasets.split_names import innermost_split
from cst_d2.media.images import HEIF_SUFFIXES, IMAGE_SUFFIXES
from cst_d2.utils.output_folders import CONVERTED, PICTURES, SLASH, output_around

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)(?=.)")  # what Label Studio puts before a name, on upload and on export


def only_one(files: Sequence[Path]) -> Path | None:
    """The one image that a name can mean. Of a phone's HEIC and its converted copy, tools label the copy."""
    if len(files) > 1:
        files = [file for file in files if file.suffix.lower() not in HEIF_SUFFIXES]
    return files[0] if len(files) == 1 else None


def _is_spare(file: Path, out: Path | None) -> bool:
    """In a folder that cst-d2 wrote: a picture with boxes on it, or an image that has a converted copy."""
    if not out:
        return False
    first, *rest = file.relative_to(out).parts
    copies = (out.joinpath(CONVERTED, *rest).with_suffix(suffix) for suffix in (".png", ".jpg"))
    return first == PICTURES or (first == "images" and any(map(Path.exists, copies)))


def _as_uploaded(name: str) -> str:
    """What Label Studio leaves of the name of a file that is uploaded to it."""
    return re.sub(r"[^-\w.]", "", folded(name).strip().replace(" ", "_"))


class Finder:
    """Looks images up by name, listing each folder once. Where two files fit equally well, it finds neither."""

    def __init__(self, *, any_suffix: bool = False, spelling: Callable[[str], str] = folded) -> None:
        self._any_suffix, self._spelling = any_suffix, spelling
        self._folders: dict[Path, dict[str, list[str]]] = {}
        self._trees: dict[Path, dict[str, list[Path]]] = {}

    def locate(self, names: Sequence[str], places: Sequence[Path], images: Path | None) -> list[Path | None]:
        """The file of each name: under `images` if it is there, else at its absolute path or under one of `places`.

        Names that share a folder are all taken from one folder, so a missing image is never replaced by a namesake.
        """
        groups: dict[str, dict[int, str]] = defaultdict(dict)
        for index, name in enumerate(names):
            literal = "\\" not in name or (name.startswith("/") and os.path.isfile(name))  # noqa: PTH113
            folder, slash, base = (name if literal else name.replace("\\", "/")).rpartition("/")
            groups[folder + slash][index] = base
        found: dict[int, Path] = {}
        uploads = Finder(any_suffix=self._any_suffix, spelling=_as_uploaded)
        output = None if images else next(filter(None, map(output_around, places)), None)
        for folder, bases in groups.items():
            hits = self._group(folder, bases, places, images)
            prefixes = "" if hits else "".join(base[:8] for base in bases.values() if _UPLOAD_PREFIX.match(base))
            if prefixes and not prefixes.isdigit():  # or they are dates
                originals = {index: _UPLOAD_PREFIX.sub("", base) for index, base in bases.items()}
                hits = {} if output else self._group(folder, originals, places, images)
                for index, name in originals.items():  # an upload has lost its folder, and some letters
                    for each in (name, _UPLOAD_PREFIX.sub("", name))[: 1 + (bases[index][8:10] == "__")]:
                        if index not in hits and (file := uploads._upload(unquote(each), places, images or output)):
                            hits[index] = file
            for index, base in bases.items():
                root = (images or output) if index not in hits and SLASH in base else None
                if root and (file := self._below(root, base.replace(SLASH, "/"))):
                    hits[index] = file
            found |= hits
        return [found.get(index) for index in range(len(names))]

    def _upload(self, name: str, places: Sequence[Path], root: Path | None) -> Path | None:
        """The only file of this name at any depth below `root`; without a root, directly in one of `places`."""
        if root:
            return self._below(root, name)
        return only_one(each_once(p / each for p in places for each in self._listing(p).get(self._key(name), ())))

    def _group(
        self, folder: str, bases: dict[int, str], places: Sequence[Path], images: Path | None
    ) -> dict[int, Path]:
        hits = {}
        if images is not None:
            within = [images, *(place for place in places if place.is_relative_to(images))]
            hits = self._best(_readings(folder, within), folder, bases) or {
                index: file for index, base in bases.items() if (file := self._below(images, folder + base))
            }
        stated = [absolute(folder)] if Path(folder).is_absolute() else []
        return hits or self._best(_readings(folder, places, stated), folder, bases)

    def _best(self, folders: Iterable[Path], stated: str, bases: dict[int, str]) -> dict[int, Path]:
        """The hits in the first folder that has any, or in a later one that has more and contradicts none of them.

        Once a folder of images bears the name of a split, or the `stated` name, only its subfolders are still tried.
        """
        best: dict[int, Path] = {}
        home, own_names = None, {folded(step) for step in parts(stated)[-1:]} - {"images", ".."}
        for folder in folders:
            if home and not folder.is_relative_to(home):
                continue
            hits = {index: file for index, base in bases.items() if (file := self._inside(folder, base))}
            if len(hits) > len(best) and all(_same(hits[at], best[at]) for at in sorted(hits.keys() & best)[:3]):
                best = hits
            if len(best) == len(bases):
                break
            named = innermost_split(folder.parts[-1 - (folder.name.lower() == "images") :])
            if (named or folded(folder.name) in own_names) and self._has_images(folder):
                home = home or folder
        return best

    def _key(self, name: str) -> str:
        stem, dot, suffix = self._spelling(name).rpartition(".")
        return stem if self._any_suffix and dot + suffix in IMAGE_SUFFIXES else stem + dot + suffix

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._folders:
            listing = self._folders[folder] = defaultdict(list)
            for entry in os.listdir(folder) if os.path.isdir(folder) else ():  # noqa: PTH112, PTH208
                if not self._any_suffix or suffix_of(entry) in IMAGE_SUFFIXES:
                    listing[self._key(entry)].append(entry)
        return self._folders[folder]

    def _has_images(self, folder: Path) -> bool:
        return any(suffix_of(names[0]) in IMAGE_SUFFIXES for names in self._listing(folder).values())

    def _inside(self, folder: Path, name: str) -> Path | None:
        fitting = self._listing(folder).get(self._key(name), [])
        return folder / name if name in fitting else only_one([folder / each for each in fitting])

    def _below(self, root: Path, name: str) -> Path | None:
        """The file at any depth whose path ends most like `name`, unless it lies in another split's folder."""
        if root not in self._trees:
            tree = self._trees[root] = defaultdict(list)
            output = cache(output_around)
            for file in (each for each in walk(root, IMAGE_SUFFIXES) if not _is_spare(each, output(each.parent))):
                tree[self._key(file.name)].append(file)
                tree[f"{folded(file.parent.name)}/{self._key(file.name)}"].append(file)
        *folders, base = parts(name) or [""]
        fitting = self._trees[root].get(self._key(base), [])
        split = innermost_split(folders)
        if folders and len(fitting) > 1:
            same_folder = self._trees[root].get(f"{folded(folders[-1])}/{self._key(base)}", [])
            fitting = same_folder or (fitting if split else [])
        if split:
            splits = {file: innermost_split(file.parts[len(root.parts) : -1]) for file in fitting}
            fitting = [file for file in fitting if splits[file] == split] or [f for f in fitting if not splits[f]]
        for depth, folder in enumerate(reversed(folders[:-1]), start=3):
            if len(fitting) > 1:
                fitting = [file for file in fitting if folded(("", *file.parts)[-depth]) == folded(folder)]
        return only_one(each_once(fitting) if len(fitting) > 1 else fitting)


def _same(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _readings(folder: str, places: Sequence[Path], first: Sequence[Path] = ()) -> Iterator[Path]:
    """Where a folder from another machine may be now: under one of `places`, less ever more of its start."""
    yield from first
    steps = parts(folder)
    for start in range(len(steps) + 1):
        for place in places:
            yield descend(place, *steps[start:])
