"""The folders that `predict` and `suggest` write, and how later commands know them."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from cst_d2.utils.errors import UserError

OUTPUT_MARKER = ".cst_d2_output"  # an empty file in each output folder
IMAGES = "images"  # its subfolder with copies of the images
CONVERTED = "converted"  # with upright PNGs or JPEGs of those that a browser cannot show
PICTURES = "pictures"  # with the images and their boxes drawn on them
VIDEOS = "videos"  # likewise for videos
SLASH = "~~"  # stands for / in the image names that CVAT is given


def require_empty(out: Path) -> None:
    """Raises a `UserError` unless `out` is a new or an empty folder."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not empty, and may hold corrected labels. Choose another --out.")


def mark_as_output(out: Path) -> None:
    """Makes the folder `out` if it is new, and marks it so that later commands know its images for copies."""
    out.mkdir(parents=True, exist_ok=True)
    (out / OUTPUT_MARKER).touch()


def output_around(path: Path) -> Path | None:
    """Returns the output folder that `path` is or lies in, if there is one."""
    for folder in (path, *path.parents):
        if os.path.exists(folder / OUTPUT_MARKER):  # noqa: PTH110  (Path.exists may raise on a name that is too long)
            return folder
    return None


def as_originals(files: Sequence[str]) -> list[str]:
    """Gives copies of images the paths of their originals, so that they count as being from the same source.

    A copy is a file in an output folder, or one that CVAT exported with `SLASH` in its name. It is put into the folder
    of the other `files` that holds its name, or a name that differs only in its numbers. If there is no such folder,
    it keeps only its path within the output.

    Returns:
        One path for each of `files`. Those that are no copies are unchanged.
    """
    is_in_output = cache(lambda folder: output_around(Path(folder)) is not None)
    copies = {}  # from a position in `files` to the path within the output
    for position, file in enumerate(files):
        folder, name = os.path.split(file)
        if SLASH in name:
            copies[position] = name.replace(SLASH, "/").removeprefix(f"{CONVERTED}/")
        elif is_in_output(folder):
            copies[position] = re.split(f"/(?:{IMAGES}|{CONVERTED})/", file.replace(os.sep, "/"))[-1]
    if not copies:
        return list(files)

    folders_with: dict[str, dict[str, None]] = defaultdict(dict)  # each value is an ordered set
    for position, file in enumerate(files):
        if position not in copies:
            folder, name = os.path.split(file)
            for pattern in _stem_and_series(name):
                folders_with[pattern][folder] = None

    originals = list(files)
    for position, inner_path in copies.items():
        inner_folder, name = os.path.split(f"/{inner_path}")
        folders = (folder for pattern in _stem_and_series(name) for folder in folders_with[pattern])
        fitting = (folder for folder in folders if folder.replace(os.sep, "/").endswith(inner_folder.rstrip("/")))
        originals[position] = f"{next(fitting, inner_folder)}/{name}"
    return originals


def _stem_and_series(name: str) -> tuple[str, str]:
    """Returns a file's stem, and the same with every number set to 0."""
    stem = name.rpartition(".")[0]
    return stem, re.sub(r"\d+", "0", stem)
