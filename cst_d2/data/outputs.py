"""The folders that `predict` and `suggest` write, as later commands know them."""

import os
from pathlib import Path

OUTPUT_MARKER = ".cst_d2_output"  # an empty file in each folder that `predict` writes
CONVERTED = "converted"  # in such a folder: copies of the images that a browser cannot show
SLASH = "~~"  # stands for / in the image names that CVAT is given


def output_around(path: Path) -> Path | None:
    """The folder that `predict` or `suggest` wrote, if `path` is one or lies in one."""
    return next((each for each in (path, *path.parents) if os.path.exists(each / OUTPUT_MARKER)), None)  # noqa: PTH110
