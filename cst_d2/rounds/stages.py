"""Stages: steps of the pipeline that each fill one folder, and are redone only when their inputs change."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cst_d2.utils.digests import digest
from cst_d2.utils.files import load_json, write_json

logger = logging.getLogger(__name__)
_NOTE = "stage.json"  # in each stage's folder: the digest of its inputs, and whether it is done
_SHELF = "superseded"


class Stages:
    """Runs stages in the folder `root`.

    A stage can take days, so an outdated folder is not deleted. It moves to superseded/ until its inputs return.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._visited: set[str] = set()

    def run(self, name: str, inputs: Any, work: Callable[[Path], object]) -> Path:
        """Runs one stage, unless it has been finished with the same inputs.

        Args:
            name: The stage's folder, relative to the root.
            inputs: All that its result depends on, as a value that JSON can hold.
            work: Fills the folder that it is given, which may hold what an interrupted call has left.

        Returns:
            The stage's folder.
        """
        folder = self._root / name
        key = digest(inputs)
        self._visited.add(name)
        if load_json(folder / _NOTE).get("key", key) != key:
            self._shelve(name, "its inputs have changed")
        shelved = self._shelf(name, key)
        if shelved.exists() and not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            shelved.rename(folder)
        if self.is_done(name):
            logger.info("%s: finished before.", name)
            return folder
        logger.info("\n%s", name)
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / _NOTE, {"key": key, "done": False})
        work(folder)
        write_json(folder / _NOTE, {"key": key, "done": True})
        return folder

    def is_done(self, name: str) -> bool:
        """Says whether the stage `name` has been finished, with whichever inputs."""
        return bool(load_json(self._root / name / _NOTE).get("done"))

    def shelve_others(self) -> None:
        """Moves to superseded/ the folders of stages that `run` was not called for."""
        for note in sorted(self._root.rglob(_NOTE)):
            name = note.parent.relative_to(self._root).as_posix()
            if name not in self._visited and not name.startswith(_SHELF):
                self._shelve(name, "it is no longer in the config")

    def _shelf(self, name: str, key: str) -> Path:
        return self._root / _SHELF / f"{name.replace('/', '-')}-{key[:12]}"

    def _shelve(self, name: str, reason: str) -> None:
        shelf = self._shelf(name, load_json(self._root / name / _NOTE)["key"])
        shelf.parent.mkdir(exist_ok=True)
        (self._root / name).rename(shelf)
        logger.info("%s: %s. What it held is now in %s.", name, reason, shelf)
