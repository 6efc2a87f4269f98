"""Saves a run's checkpoints and finds the one to resume from."""

from pathlib import Path
from typing import Any

import torch

from cst_d2.engine.updater import Updater
from cst_d2.errors import UserError
from cst_d2.files import replacing
from cst_d2.modeling.weight_files import read_file
from cst_d2.run_folder import FORMAT_VERSION, RunFolder
from cst_d2.semisup.cycle import CycleSelfTraining

_KEPT = 2  # periodic checkpoints


class Checkpoints:
    """A checkpoint holds tensors and plain values alone, so it loads under `weights_only`."""

    def __init__(self, folder: RunFolder, model: CycleSelfTraining, updater: Updater, classes: list[str]) -> None:
        self._folder, self._model, self._updater, self._classes = folder, model, updater, classes
        self._best_ap = read_file(folder.best)["AP"] if folder.best.exists() else -1.0

    def _write(self, path: Path, step: int, content: dict[str, Any]) -> None:
        with replacing(path) as file:
            torch.save({"cst_d2_format": FORMAT_VERSION, "classes": self._classes, "step": step, **content}, file)

    def save(self, step: int, *, final: bool = False) -> None:
        """Everything that training needs to go on after `step` steps."""
        path = self._folder.final if final else self._folder.checkpoint(step)
        self._write(path, step, {"model": self._model.state_dict(), **self._updater.state_dict()})
        periodic = self._folder.checkpoints()
        for old in periodic if final else periodic[:-_KEPT]:
            old.unlink()

    def save_if_best(self, step: int, ap: float) -> bool:
        """The teachers alone, if teacher 1 has never had a higher AP."""
        if ap < self._best_ap:
            return False
        self._best_ap = ap
        self._write(self._folder.best, step, {"model": self._model.teachers.state_dict(prefix="teachers."), "AP": ap})
        return True

    def resume(self) -> int | None:
        """Load the latest checkpoint and give its number of steps, or None if the run has none yet."""
        # A finished run has no periodic checkpoints, unless it was then made longer.
        paths = [path for path in (self._folder.final, *self._folder.checkpoints()[-1:]) if path.exists()]
        if not paths:
            return None
        path, content = max(((path, read_file(path)) for path in paths), key=lambda pair: pair[1].get("step", -1))
        if "cst_d2_format" not in content:
            raise UserError(f"{path} was not written by cst_d2. To start from it, name it in MODEL.WEIGHTS.")
        if content["classes"] != self._classes:
            raise UserError(f"{path} was trained on the classes {content['classes']}, not {self._classes}.")
        try:
            self._model.load_state_dict(content["model"])
            self._updater.load_state_dict(content)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{path} is from another model than this config's: {str(error)[:600]}") from error
        return content["step"]
