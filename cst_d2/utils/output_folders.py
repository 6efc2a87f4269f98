"""The folders that `predict` and `suggest` write, as later commands know them."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

OUTPUT_MARKER = ".cst_d2_output"  # an empty file in each folder that `predict` writes
PICTURES = "pictures"  # in such a folder: copies of the images with boxes drawn on them
CONVERTED = "converted"  # in such a folder: copies of the images that a browser cannot show
SLASH = "~~"  # stands for / in the image names that CVAT is given


def output_around(path: Path) -> Path | None:
    """The folder that `predict` or `suggest` wrote, if `path` is one or lies in one."""
    return next((each for each in (path, *path.parents) if os.path.exists(each / OUTPUT_MARKER)), None)  # noqa: PTH110


def as_originals(files: Sequence[str]) -> list[str]:
    """The images that `suggest` or `predict` wrote, or CVAT exported, get the folders that they came from."""
    in_output = cache(lambda folder: output_around(Path(folder)) is not None)
    parts = [os.path.split(file) for file in files]
    tails = {
        at: re.split(f"/(?:images|{CONVERTED})/", name if SLASH in name else file)[-1]
        for at, (file, (folder, name)) in enumerate(zip(files, parts, strict=True))
        if SLASH in name or in_output(folder)
    }

    def kinds(name: str) -> tuple[str, str]:
        return (stem := name.rpartition(".")[0]), re.sub(r"\d+", "0", stem)

    homes: dict[str, dict[str, None]] = defaultdict(dict)  # the folders that hold a name, or one of its series
    for at, (folder, name) in enumerate(parts if tails else ()):
        for kind in kinds(name) if at not in tails else ():
            homes[kind][folder] = None
    originals = list(files)
    for at, tail in tails.items():
        below, name = os.path.split("/" + tail.replace(SLASH, "/").removeprefix(f"{CONVERTED}/"))
        fitting = (home for kind in kinds(name) for home in homes[kind] if home.endswith(below.rstrip("/")))
        originals[at] = f"{next(fitting, below)}/{name}"
    return originals
