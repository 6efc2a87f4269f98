"""Which inputs go into an output folder, and what each is called there."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from cst_d2.datasets.paths import absolute, folded, relative_names
from cst_d2.media.images import VIDEO_SUFFIXES
from cst_d2.utils.output_folders import CONVERTED, IMAGES, OUTPUT_MARKER, PICTURES, SLASH, VIDEOS

logger = logging.getLogger(__name__)


def without_own_outputs(inputs: Sequence[Path]) -> list[Path]:
    """Leaves out earlier output folders and their drawn pictures, which a shell's wildcard names with the images."""
    outputs = {path for path in inputs if _is_own_output(absolute(path))}
    if outputs:
        logger.warning("Left out: %d inputs that cst-d2 wrote, such as %s.", len(outputs), min(outputs))
    return [path for path in inputs if path not in outputs]


def _is_own_output(path: Path) -> bool:
    drawn_folders = [folder for folder in (path, *path.parents) if folder.name in (PICTURES, VIDEOS)]
    candidates = [path, *(folder.parent for folder in drawn_folders)]
    return any((folder / OUTPUT_MARKER).exists() for folder in candidates)


def output_names(files: Sequence[Path]) -> list[PurePosixPath]:
    """Names each file by its path below the folder that all share, changed where a tool would confuse two names."""
    names = []
    for relative_name in relative_names(files):
        # YOLO finds a label file by replacing the last `images` of a path, which must be the output's own.
        steps = [f"{step}_" if step.lower() == IMAGES else step for step in relative_name.split("/")]
        names.append(PurePosixPath(*steps))
    return distinct_names(names)


def distinct_names(names: Iterable[PurePosixPath]) -> list[PurePosixPath]:
    """Returns the names, with `a.png` changed to `a_png.png` where a tool would take it for an earlier one."""
    distinct = []
    taken = set()
    for name in names:
        while _name_key(name) in taken:
            name = name.with_stem(f"{name.stem}_{name.suffix[1:]}")
        taken.add(_name_key(name))
        distinct.append(name)
    return distinct


def _name_key(name: PurePosixPath) -> tuple[str, bool]:
    """Reduces a name to what every tool tells apart. YOLO drops suffixes, CVAT folders, and many disks letter case."""
    stem = folded(flat_name(str(name.with_suffix(""))))
    is_video = name.suffix.lower() in VIDEO_SUFFIXES
    return re.sub(f"^({CONVERTED}{SLASH})+", "", stem), is_video


def flat_name(name: str) -> str:
    """Turns a relative path into one file name that XML can hold. CVAT imports images from a single folder."""
    return re.sub(r"[\x00-\x1f\ud800-\udfff]", "_", name).replace("/", SLASH)
