"""Listing files, and following paths that were written on another system."""

import logging
import os
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path

from cst_d2.datasets.split_names import mentioned_split
from cst_d2.media.images import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, is_image
from cst_d2.utils.errors import UserError
from cst_d2.utils.output_folders import OUTPUT_MARKER

logger = logging.getLogger(__name__)
IMAGE_LIKE = IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES
OWN_OUTPUT = "images in folders that cst-d2 wrote are left out unless the folder is named"
UNSUPPORTED = "images of a kind that is not read are left out (convert them to PNG, JPEG or TIFF)"


def absolute(path: str | Path) -> Path:
    """Leaves symbolic links alone: labels lie beside the link, not beside its target."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111  (which takes ~x for a name)


def folded(text: str) -> str:
    """The same for spellings that Windows or macOS would take for the same."""
    return unicodedata.normalize("NFC", text).casefold()


def suffix_of(name: str) -> str:
    """In lower case. Several times as fast as `Path.suffix`."""
    return os.path.splitext(name)[1].lower()  # noqa: PTH122


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(visible, key=lambda entry: entry.name)


def walk(folder: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """Visible files at any depth. A folder that links lead to several times is entered once for each split."""
    seen = set()
    pending = [folder] if folder.is_dir() else []
    while pending:
        current = pending.pop()
        real, steps = current.resolve(), current.parts[len(folder.parts) :]
        if (key := (real, next(filter(None, map(mentioned_split, steps)), None))) in seen:
            continue
        seen.add(key)
        for entry in _entries(current):
            if entry.is_symlink() and (path := current / entry.name).is_dir():
                if not real.is_relative_to(path.resolve()):  # a link to a parent would take in its siblings
                    pending.insert(0, path)  # real folders first, so that a file goes by its own name
            elif not entry.is_symlink() and entry.is_dir():
                pending.append(current / entry.name)
            elif suffix_of(entry.name) in suffixes:
                yield current / entry.name


def each_once(files: Iterable[Path]) -> list[Path]:
    """Without the files that an earlier path already reaches through a linked folder."""
    found: dict[tuple[Path, str], Path] = {}
    real = cache(Path.resolve)
    for file in files:
        found.setdefault((real(file.parent), file.name), file)
    return list(found.values())


def own_output(root: Path) -> Callable[[Path], bool]:
    """Tells whether a folder below `root` is, or lies in, one that `predict` wrote."""

    @cache
    def inside(folder: Path) -> bool:
        return root in folder.parents and ((folder / OUTPUT_MARKER).exists() or inside(folder.parent))

    return inside


def find_images(paths: Iterable[Path]) -> list[Path]:
    """The given image files, whatever their suffix, and the images at any depth in the given folders.

    The paths are absolute and sorted, each once. A warning says what was passed over.
    """
    found: list[Path] = []
    foreign: list[Path] = []
    passed: dict[str, list[Path]] = {OWN_OUTPUT: [], UNSUPPORTED: []}
    for given in paths:
        if not (path := absolute(given)).exists():
            raise UserError(f"{given} does not exist.")
        if not path.is_dir():  # a shell's `folder/*` hands over the labels and Thumbs.db too
            usual = path.suffix.lower() in IMAGE_LIKE and not path.name.startswith("._")
            (found if usual or is_image(path) else foreign).append(path)
        is_output = own_output(path)
        for file in walk(path, IMAGE_LIKE):
            if is_output(file.parent):
                passed[OWN_OUTPUT].append(file)
            else:
                (found if file.suffix.lower() in IMAGE_SUFFIXES else passed[UNSUPPORTED]).append(file)
    if foreign:
        logger.warning("These files are not images, and are left out: %s", ", ".join(map(str, foreign)))
    for cause, files in passed.items():
        if left := sorted({*files} - {*found}):
            logger.warning("%s: %d, such as %s", cause[0].upper() + cause[1:], len(left), left[0])
    return sorted(each_once(found), key=str)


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
