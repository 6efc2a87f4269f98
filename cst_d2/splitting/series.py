"""Orders and groups files by the plain structure of their paths: folders, counters, and a user's pattern."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import PurePath

from cst_d2.utils.errors import UserError

# What Label Studio puts before an upload. Nothing confirms it here, so a date or the start of a UUID does not count.
_UPLOAD_PREFIX = re.compile(r"^(?!(?:19|20)\d{6})[0-9a-f]{8}(?:-|__)(?![0-9a-f]{4}-)")
_LAST_COUNTER = re.compile(r"[\W_]*\d+\)?$")  # _12, -12 or (12)
_MOST_COUNTERS = 6  # at the end of one name, as in a date with a time
_GENERIC_FOLDER = re.compile(
    r"(?:train|val|valid|validation|test)(?:ing|val)?\d*|(?:un)?label+ed|(?:jpeg)?(?:images|imgs?)\d?|frames|tiles|data"
)


def plain_stem(file: str) -> str:
    """Returns a file's name in lower case, without its suffix and the prefix that a labelling tool has added."""
    stem = os.path.splitext(os.path.basename(file))[0]  # noqa: PTH119, PTH122  (several times as fast as Path)
    return _UPLOAD_PREFIX.sub("", stem.lower())


def own_folder(file: str) -> str:
    """Returns the name of the nearest folder around a file that is not a generic one, such as `images` or `train`."""
    return _nearest_named(os.path.dirname(file))  # noqa: PTH120


@lru_cache(maxsize=1024)
def _nearest_named(folder: str) -> str:
    return next((part for part in reversed(PurePath(folder).parts) if not _GENERIC_FOLDER.fullmatch(part.lower())), "")


def name_ranks(files: Sequence[str]) -> list[int]:
    """Returns the rank of each file in name order, in which frame_9 comes before frame_10.

    Folders count only where names repeat, because one video may be spread over several, such as `train` and `val`.
    """
    keys = [_natural_key(name) for name in _distinct_names(files, len(files))]
    ranks = [0] * len(files)
    for rank, position in enumerate(sorted(range(len(files)), key=keys.__getitem__)):
        ranks[position] = rank
    return ranks


def _natural_key(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]


def _distinct_names(files: Sequence[str], count: int) -> list[str]:
    """Returns each file's stem, after its folder's name if a stem of the first `count` files is in two folders."""
    stems = [plain_stem(file) for file in files]
    names = [f"{own_folder(file)}/{stem}" for file, stem in zip(files, stems, strict=True)]
    return names if len(set(names[:count])) > len(set(stems[:count])) else stems


def likely_groupings(files: Sequence[str], labeled_count: int) -> Iterator[list[str]]:
    """Yields ways in which the paths may group the files, the likeliest first.

    They are the names without all their trailing counters, then without fewer and fewer of them, and last the folders.
    So `slide3_12` is in the group `slide`, and then in `slide3`.

    Args:
        files: The labelled files, and then any others.
        labeled_count: How many are labelled. A grouping that joins all those, or leaves most alone, is passed over.

    Yields:
        The name of each file's group.
    """
    names = _distinct_names(files, labeled_count)
    groupings: list[list[str]] = []
    for _ in range(_MOST_COUNTERS):
        names = [_without_last_counter(name) for name in names]
        if names in groupings[:1]:
            break
        groupings.insert(0, names)
    groupings.append([own_folder(file) for file in files])
    for grouping in groupings:
        if 1 < len(set(grouping[:labeled_count])) <= labeled_count / 2:
            yield grouping


def _without_last_counter(name: str) -> str:
    folder, slash, stem = name.rpartition("/")
    return folder + slash + _LAST_COUNTER.sub("", stem)


def pattern_keys(files: Sequence[str], pattern: str) -> list[tuple[str, ...] | None]:
    """Returns what the `--group` pattern first matches in each path: its groups if it has any, or else all of it."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--group {pattern} is not a regular expression: {error}.") from error
    matches = (expression.search(file.replace(os.sep, "/")) for file in files)
    return [(match.groups() or (match[0],)) if match else None for match in matches]


def require_matching_pattern(files: Sequence[str], pattern: str | None) -> None:
    """Refuses a `--group` pattern that is malformed or matches none of the files, since it would protect nothing."""
    if pattern and files and not any(pattern_keys(files, pattern)):
        raise UserError(f"--group {pattern} matches the path of no image, such as {files[0]}.")
