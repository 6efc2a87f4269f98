"""The many spellings of train, val and test, in the names of folders, lists and label files."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import takewhile

TRAINING = ("train", "trainval")
SCORING = ("val", "test")

_VAL = "val(?:i|id(?:ate|ation|ating)?)?"
_SPELLINGS = {
    "trainval": f"train(?:ing)?(?:and)?{_VAL}",
    "train": "train(?:ing)?|trn",
    "test": "test(?:ing)?|tst|h[eo]ldout",
    "val": f"{_VAL}|eval(?:uation)?|dev",
}
_FILLERS = "(?:images?|imgs?|labels?|annotations?|anns?|data|sets?|split|obj|instances|coco|list|files|info|dev)*"

Steps = tuple[str, ...]


@lru_cache(maxsize=4096)
def split_name(text: str, *, plain: bool = False) -> str | None:
    """The split that a name such as Valid, val2017 or obj_valid_data stands for. If `plain`, only the first kind."""
    letters, around = (text.lower(), "") if plain else (re.sub(r"[\W\d_]", "", text.lower()), _FILLERS)
    return next(
        (name for name, word in _SPELLINGS.items() if re.fullmatch(f"{around}(?:{word}){around}", letters)), None
    )


def mentioned_split(text: str) -> str | None:
    """As `split_name`, with any other words beside it: eggs_test, but also test_tubes."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)
    return split_name(text) or next(filter(None, (split_name(word, plain=True) for word in reversed(words))), None)


def innermost_split(steps: Iterable[str]) -> str | None:
    return next(filter(None, map(split_name, reversed(list(steps)))), None)


def splits_of_paths(paths: Collection[Steps]) -> dict[Steps, str | None]:
    """The split that each path names, in its first step that names one. The steps that all paths share come last.

    A split that is only mentioned counts if the paths then hold both a training and a scoring split.
    """
    shared = len(list(takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False))))
    strict, loose = (
        {path: next(filter(None, map(name, path[shared:])), None) for path in paths}
        for name in (split_name, mentioned_split)
    )
    both = {path: strict[path] or loose[path] for path in paths}
    named = both if {*both.values()} & {*TRAINING} and {*both.values()} & {*SCORING} else strict
    return named if any(named.values()) else {path: innermost_split(path[:shared]) for path in paths}


def in_order(names: Iterable[str]) -> list[str]:
    """Each once: a data set's own names first, then train, trainval, val and test."""
    return sorted(set(names), key=lambda name: (name in _SPELLINGS and 1 + (TRAINING + SCORING).index(name), name))
