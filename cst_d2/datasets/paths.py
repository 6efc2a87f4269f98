"""Lists the files in folders, and follows paths that were written on another system."""

import logging
import os
import unicodedata
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path

from cst_d2.datasets.split_names import mentioned_split
from cst_d2.media.images import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, is_image
from cst_d2.utils.errors import UserError
from cst_d2.utils.output_folders import OUTPUT_MARKER

logger = logging.getLogger(__name__)

IMAGE_LIKE = IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES

# Why an image in a folder is not used.
OWN_OUTPUT = "images in folders that cst-d2 wrote are left out unless the folder is named"
UNSUPPORTED = "images of a kind that is not read are left out (convert them to PNG, JPEG or TIFF)"


def absolute(path: str | Path) -> Path:
    """Makes a path absolute without following symbolic links, because labels lie beside a link and not its target."""
    # Path.expanduser would raise on a file that is called ~x.
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def folded(text: str) -> str:
    """Returns a form of `text` that is the same for all spellings that Windows or macOS would take for one name."""
    return unicodedata.normalize("NFC", text).casefold()


def suffix_of(name: str) -> str:
    """Returns the suffix of a file's name in lower case. This is several times as fast as `Path.suffix`."""
    return os.path.splitext(name)[1].lower()  # noqa: PTH122


def without_image_suffix(name: str) -> str:
    """Returns `a.v1` for both `a.v1.JPG` and `a.v1`."""
    suffix = suffix_of(name)
    return name[: -len(suffix)] if suffix in IMAGE_SUFFIXES else name


def parts(name: str) -> list[str]:
    """Splits a path that was written on any system into its steps."""
    return [step for step in name.replace("\\", "/").split("/") if step not in ("", ".")]


def relative_names(files: Sequence[str | Path]) -> list[str]:
    """Returns each file's path below the deepest folder that holds them all, with forward slashes."""
    if not files:
        return []
    paths = [absolute(file) for file in files]
    shared_folder = Path(os.path.commonpath([path.parent for path in paths]))
    depth = len(shared_folder.parts)
    return ["/".join(path.parts[depth:]) for path in paths]


def descend(folder: Path, *names: str) -> Path:
    """Returns `folder / name / ...`, with each name in the letter case that exists on the disk, if any does."""
    for name in names:
        if folder.is_dir() and not (folder / name).exists():
            state = folder.stat()
            spellings = _spellings(folder, (state.st_mtime_ns, state.st_size, state.st_nlink))
            name = spellings.get(folded(name), name)
        folder = folder.parent if name == ".." else folder / name
    return folder


@lru_cache(maxsize=64)
def _spellings(folder: Path, _state: object) -> dict[str, str]:
    """Maps the folded names in a folder to the real ones. `_state` renews the cached result when the folder changes."""
    return {folded(entry.name): entry.name for entry in reversed(_visible_entries(folder))}


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(visible, key=lambda entry: entry.name)


def walk(folder: Path, suffixes: Collection[str] | None = None) -> Iterator[Path]:
    """Yields the visible files at any depth in a folder, following links.

    A folder that several links lead to is entered only once for each split that its paths name.

    Args:
        folder: Anything that is not a folder yields nothing.
        suffixes: The wanted suffixes, in lower case and with their dot. By default every file is wanted.
    """
    visited = set()
    pending = deque([folder] if folder.is_dir() else [])
    while pending:
        current = pending.pop()
        real_folder = current.resolve()
        splits = map(mentioned_split, current.relative_to(folder).parts)
        visit = real_folder, next(filter(None, splits), None)
        if visit in visited:
            continue
        visited.add(visit)
        for entry in _visible_entries(current):
            if entry.is_dir(follow_symlinks=False):
                pending.append(current / entry.name)
            elif entry.is_symlink() and Path(entry.path).is_dir():
                link = current / entry.name
                if not real_folder.is_relative_to(link.resolve()):  # a link to a parent would take in its siblings
                    pending.appendleft(link)  # after all real folders, so that a file goes by its own name
            elif suffixes is None or suffix_of(entry.name) in suffixes:
                yield current / entry.name


def each_once(files: Iterable[Path]) -> list[Path]:
    """Returns the files without those that an earlier path already reaches through a linked folder."""
    first_paths: dict[tuple[Path, str], Path] = {}
    real_folder = cache(Path.resolve)
    for file in files:
        first_paths.setdefault((real_folder(file.parent), file.name), file)
    return list(first_paths.values())


def own_output(root: Path) -> Callable[[Path], bool]:
    """Returns a cached test of whether a folder below `root` is, or lies in, one that `predict` or `suggest` wrote."""

    @cache
    def is_output(folder: Path) -> bool:
        return root in folder.parents and ((folder / OUTPUT_MARKER).exists() or is_output(folder.parent))

    return is_output


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Lists the named image files, whatever their suffix, and the images at any depth in the named folders.

    A warning counts the files that were passed over.

    Returns:
        Absolute paths, sorted, with each image once.
    """
    images: list[Path] = []
    other_files: list[Path] = []
    passed_over: dict[str, set[Path]] = {OWN_OUTPUT: set(), UNSUPPORTED: set()}
    for named in paths:
        path = absolute(named)
        if not path.exists():
            raise UserError(f"{named} does not exist.")
        if not path.is_dir():  # a shell's `folder/*` hands over the labels and Thumbs.db too
            has_image_name = suffix_of(path.name) in IMAGE_LIKE and not path.name.startswith("._")
            (images if has_image_name or is_image(path) else other_files).append(path)
        is_output = own_output(path)
        for file in walk(path, IMAGE_LIKE):
            if is_output(file.parent):
                passed_over[OWN_OUTPUT].add(file)
            elif suffix_of(file.name) in IMAGE_SUFFIXES:
                images.append(file)
            else:
                passed_over[UNSUPPORTED].add(file)

    if other_files:
        logger.warning("These files are not images, and are left out: %s", ", ".join(map(str, other_files)))
    for cause, files in passed_over.items():
        files.difference_update(images)
        if files:
            logger.warning("%s: %d, such as %s", cause[0].upper() + cause[1:], len(files), min(files))
    return sorted(each_once(images), key=str)
