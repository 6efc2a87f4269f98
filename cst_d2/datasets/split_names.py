"""Understands the many spellings of train, val and test in the names of folders, lists and label files."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

TRAINING = ("train", "trainval")  # the splits that are trained on, the preferred one first
SCORING = ("val", "test")  # likewise for those that are scored

_VAL = "val(?:i|id(?:ate|ation|ating)?)?"
_SPELLINGS = {
    "trainval": f"train(?:ing)?(?:and)?{_VAL}",
    "train": "train(?:ing)?|trn",
    "test": "test(?:ing)?|tst|h[eo]ldout",
    "val": f"{_VAL}|eval(?:uation)?|dev",
}
# Words that may stand before or after a split's name without making it something else.
_FILLERS = "(?:images?|imgs?|labels?|annotations?|anns?|data|sets?|split|obj|instances|coco|list|files|info|dev)*"

Steps = tuple[str, ...]


@lru_cache(maxsize=4096)
def split_name(text: str, *, plain: bool = False) -> str | None:
    """Returns the split that a name such as `Valid`, `val2017` or `obj_valid_data` stands for, or None.

    Args:
        text: The name of a folder, or that of a file without its suffix.
        plain: Accept only the word itself, such as `Valid`, without digits, signs or filler words.
    """
    letters = text.lower() if plain else re.sub(r"[\W\d_]", "", text.lower())
    fillers = "" if plain else _FILLERS
    for split, spelling in _SPELLINGS.items():
        if re.fullmatch(f"{fillers}(?:{spelling}){fillers}", letters):
            return split
    return None


def mentioned_split(text: str) -> str | None:
    """Returns the split that any word of a name stands for: `test` for `eggs_test`, but also for `test_tubes`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)
    return split_name(text) or _first(split_name(word, plain=True) for word in reversed(words))


def innermost_split(steps: Iterable[str]) -> str | None:
    """Returns the split of the last step of a path that is named after one, or None."""
    return _first(split_name(step) for step in reversed(list(steps)))


def splits_of_paths(paths: Collection[Steps]) -> dict[Steps, str | None]:
    """Tells which split each of several paths names, by its first step that names one.

    The steps that all paths share count only if no other step names a split. A split that a step merely mentions
    counts only if the paths then hold both a training and a scoring split, so a lone `test_tubes` is none.
    """
    shared = _shared_steps(paths)
    named = {path: _first(map(split_name, path[shared:])) for path in paths}
    mentioned = {path: named[path] or _first(map(mentioned_split, path[shared:])) for path in paths}
    if has_both_sides(mentioned.values()):
        return mentioned
    if any(named.values()):
        return named
    return {path: innermost_split(path[:shared]) for path in paths}


def has_both_sides(splits: Iterable[str | None]) -> bool:
    """Tests whether there is both a training split and a scoring split among these."""
    present = set(splits)
    return not present.isdisjoint(TRAINING) and not present.isdisjoint(SCORING)


def in_order(names: Iterable[str]) -> list[str]:
    """Sorts the names of splits, each once: a data set's own names first, then train, trainval, val and test."""
    present = set(names)
    usual = TRAINING + SCORING
    return sorted(present.difference(usual)) + [split for split in usual if split in present]


def _shared_steps(paths: Collection[Steps]) -> int:
    count = 0
    for steps in zip(*paths, strict=False):
        if len(set(steps)) > 1:
            break
        count += 1
    return count


def _first(splits: Iterable[str | None]) -> str | None:
    return next(filter(None, splits), None)
