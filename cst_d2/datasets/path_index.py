"""Matches a path that was written down elsewhere to one of a list of known paths.

Label files, lists of images and prediction files come from other machines, so only the end of a path can be trusted.
Paths are compared step by step from their ends, whatever their slashes, letter case and Unicode form.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cst_d2.datasets.paths import folded, parts, without_image_suffix
from cst_d2.datasets.split_names import innermost_split

type _Ending = tuple[str, ...]  # the last steps of a path, folded, and the file's name first


class Match(NamedTuple):
    """The known paths that end most like a name."""

    positions: list[int]  # in the index: none if no file has the name, and several if they fit equally well
    shared: int  # how many of its last steps the name shares with them
    nested: bool  # one path is the whole end of the other, so no folder contradicts the match


class PathIndex:
    """A list of paths in which names are looked up by their ends.

    Args:
        paths: The known paths, absolute or relative. `find` heeds folders that are named after a split, so give it
            paths that start at the data set's root.
        any_suffix: Whether `a.jpg`, `a.png` and `a` are the same name.
    """

    def __init__(self, paths: Iterable[str | Path], *, any_suffix: bool = False) -> None:
        self._any_suffix = any_suffix
        self._paths = [parts(str(path)) for path in paths]
        self._endings = [self._ending(steps) for steps in self._paths]
        self._branches: dict[_Ending, dict[str | None, list[int]]] = {}

    def closest(self, name: str) -> Match:
        """Returns the paths that share the longest end with `name`, even if that is only the file's name.

        Among those, a path that is shared whole comes first, and then one that spells the file's name exactly so.
        """
        steps = parts(name)
        ending = self._ending(steps)
        positions: Iterable[int] = range(len(self._paths))
        shared = 0
        while shared < len(ending):
            narrower = self._branch(ending[:shared], positions).get(ending[shared])
            if not narrower:
                break
            positions = narrower
            shared += 1
        if not shared:
            return Match([], 0, False)

        whole = self._branch(ending[:shared], positions).get(None)
        best = list(whole or positions)
        if len(best) > 1:
            best = [position for position in best if self._paths[position][-1] == steps[-1]] or best
        return Match(best, shared, nested=bool(whole) or shared == len(ending))

    def find(self, name: str, likely_split: str | None = None) -> list[int]:
        """Returns the positions of the closest paths, less those that are mere namesakes of a missing file.

        A path is a namesake if it lies in the folder of another split than `name` does, or if the folder that `name`
        states is among the known ones and lacks the file.

        Args:
            name: The path as it was written down.
            likely_split: Breaks a tie in favour of the paths in this split's folder, if `name` states no split.
        """
        positions, shared, _ = self.closest(name)
        steps = parts(name)
        if not positions or self._fits_another_folder(steps, shared):
            return []
        stated_split = innermost_split(steps[:-1])
        if stated_split:
            return self._in_split(positions, stated_split) or self._in_split(positions, None)
        if likely_split and len(positions) > 1:
            return self._in_split(positions, likely_split) or positions
        return positions

    def _ending(self, steps: list[str]) -> _Ending:
        ending = [folded(step) for step in reversed(steps)]
        if ending and self._any_suffix:
            ending[0] = without_image_suffix(ending[0])
        return tuple(ending)

    def _branch(self, ending: _Ending, positions: Iterable[int]) -> dict[str | None, list[int]]:
        """Groups the paths that have `ending` by their step before it, or under None if they have no other."""
        if ending not in self._branches:
            depth = len(ending)
            groups: dict[str | None, list[int]] = defaultdict(list)
            for position in positions:
                own = self._endings[position]
                groups[own[depth] if depth < len(own) else None].append(position)
            self._branches[ending] = groups
        return self._branches[ending]

    @cached_property
    def _folder_endings(self) -> set[_Ending]:
        folders = {ending[1:] for ending in self._endings}
        endings = {folder[:length] for folder in folders for length in range(1, len(folder) + 1)}
        return endings - {("images",)}  # too common a name to tell one folder from another

    def _fits_another_folder(self, steps: list[str], shared: int) -> bool:
        """Tests whether a known folder ends more like the name's folder than that of the matched file does."""
        return shared < len(steps) and self._ending(steps)[1 : shared + 1] in self._folder_endings

    def _in_split(self, positions: list[int], split: str | None) -> list[int]:
        return [position for position in positions if innermost_split(self._paths[position][:-1]) == split]
