"""Finding image files: all of them in a folder, or those that a label file names."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from cst_d2.utils.errors import UserError

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".jp2", ".avif",
    ".pgm", ".ppm",
}  # fmt: skip


def absolute(path: str | Path) -> Path:
    """Leaves symbolic links alone: labels lie beside the link, not beside its target."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111  (which takes ~x for a name)


def folded(text: str) -> str:
    """The same for spellings that Windows or macOS would take for the same."""
    return unicodedata.normalize("NFC", text).casefold()


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(visible, key=lambda entry: entry.name)


def walk(folder: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """Visible files at any depth. A folder that links lead to several times is entered once."""
    seen = set()
    pending = [folder] if folder.is_dir() else []
    while pending:
        current = pending.pop()
        if (real := current.resolve()) in seen:
            continue
        seen.add(real)
        for entry in _entries(current):
            path = current / entry.name
            if entry.is_symlink() and path.is_dir():
                if not real.is_relative_to(path.resolve()):  # a link to a parent would take in its siblings
                    pending.insert(0, path)  # real folders first, so that a file goes by its own name
            elif not entry.is_symlink() and entry.is_dir():
                pending.append(path)
            elif path.suffix.lower() in suffixes:
                yield path


def find_images(paths: Iterable[Path]) -> list[Path]:
    """The given files, and the images at any depth in the given folders: absolute, sorted, each once."""
    found: dict[tuple[Path, str], Path] = {}
    real: dict[Path, Path] = {}
    for given in paths:
        path = absolute(given)
        if not path.exists():
            raise UserError(f"{given} does not exist.")
        for file in walk(path, IMAGE_SUFFIXES) if path.is_dir() else [path]:
            # A shell's `folder/*` hands over the labels and Thumbs.db too.
            if file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith("._"):
                if (folder := file.parent) not in real:
                    real[folder] = folder.resolve()
                found.setdefault((real[folder], file.name), file)
    return sorted(found.values(), key=str)


@lru_cache(maxsize=64)
def _spellings(folder: Path, _state: object) -> dict[str, str]:
    return {folded(entry.name): entry.name for entry in reversed(_entries(folder))}


def descend(folder: Path, *names: str) -> Path:
    """`folder / name / ...`, in the letter case that exists."""
    for name in names:
        # Path's own methods raise on a name that is too long for this system.
        if os.path.isdir(folder) and not os.path.exists(folder / name):  # noqa: PTH110, PTH112
            state = folder.stat()
            name = _spellings(folder, (state.st_mtime_ns, state.st_size, state.st_nlink)).get(folded(name), name)
        folder = folder.parent if name == ".." else folder / name
    return folder


def parts(name: str) -> list[str]:
    """The steps of a path that was written on any system."""
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def relative_names(files: Sequence[str | Path]) -> list[str]:
    """Each file's path below the folder that all share."""
    paths = [absolute(file) for file in files]
    depth = len(Path(os.path.commonpath([path.parent for path in paths] or [Path("/")])).parts)
    return ["/".join(path.parts[depth:]) for path in paths]


class Finder:
    """Looks images up by name, listing each folder once. Where two files fit equally well, it finds neither."""

    def __init__(self, *, any_suffix: bool = False) -> None:
        self._any_suffix = any_suffix
        self._folders: dict[Path, dict[str, list[str]]] = {}
        self._trees: dict[Path, dict[str, list[Path]]] = {}

    def _key(self, name: str) -> str:
        stem, dot, suffix = folded(name).rpartition(".")
        return stem if self._any_suffix and dot + suffix in IMAGE_SUFFIXES else stem + dot + suffix

    def inside(self, folder: Path, name: str) -> Path | None:
        if folder not in self._folders:
            listing = self._folders[folder] = defaultdict(list)
            for entry in os.listdir(folder) if os.path.isdir(folder) else ():  # noqa: PTH112, PTH208
                if not self._any_suffix or Path(entry).suffix.lower() in IMAGE_SUFFIXES:
                    listing[self._key(entry)].append(entry)
        fitting = self._folders[folder].get(self._key(name), [])
        if name in fitting:
            return folder / name
        return folder / fitting[0] if len(fitting) == 1 else None

    def below(self, root: Path, name: str) -> Path | None:
        """The file at any depth whose path ends most like `name`."""
        if root not in self._trees:
            tree = self._trees[root] = defaultdict(list)
            for file in walk(root, IMAGE_SUFFIXES):
                tree[self._key(file.name)].append(file)
                tree[f"{folded(file.parent.name)}/{self._key(file.name)}"].append(file)
        *folders, base = parts(name) or [""]
        fitting = self._trees[root].get(self._key(base), [])
        if folders and len(fitting) > 1:
            fitting = self._trees[root].get(f"{folded(folders[-1])}/{self._key(base)}", [])
        for depth, folder in enumerate(reversed(folders[:-1]), start=3):
            if len(fitting) > 1:
                fitting = [file for file in fitting if folded(("", *file.parts)[-depth]) == folded(folder)]
        return fitting[0] if len(fitting) == 1 else None

    def locate(self, names: Sequence[str], places: Sequence[Path], images: Path | None) -> list[Path | None]:
        """The file of each name: under `images` if it is there, else at its absolute path or under one of `places`.

        Names that share a folder are all taken from one folder, the one that has most of them. So a missing image is
        never replaced by its namesake from another split.
        """
        groups: dict[str, dict[int, str]] = defaultdict(dict)
        for index, name in enumerate(names):
            literal = "\\" not in name or (name.startswith("/") and os.path.isfile(name))  # noqa: PTH113
            folder, slash, base = (name if literal else name.replace("\\", "/")).rpartition("/")
            groups[folder + slash][index] = base
        found: dict[int, Path] = {}
        for folder, bases in groups.items():
            hits = {}
            if images is not None:
                hits = self._best(_readings(folder, [images]), bases)
                if not hits:
                    hits = {index: file for index in bases if (file := self.below(images, names[index]))}
            if not hits and Path(folder).is_absolute():
                hits = self._best([absolute(folder)], bases)
            found |= hits or self._best(_readings(folder, places), bases)
        return [found.get(index) for index in range(len(names))]

    def _best(self, folders: Iterable[Path], bases: dict[int, str]) -> dict[int, Path]:
        best: dict[int, Path] = {}
        for folder in folders:
            hits = {index: file for index, base in bases.items() if (file := self.inside(folder, base))}
            best = max(best, hits, key=len)
            if len(best) == len(bases):
                break
        return best


def _readings(folder: str, places: Sequence[Path]) -> Iterator[Path]:
    """Where a folder from another machine may be now: under one of `places`, less ever more of its start."""
    steps = parts(folder)
    for start in range(len(steps) + 1):
        for place in places:
            yield descend(place, *steps[start:])
