"""Saves a run's checkpoints and finds the one to resume from."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from detectron2.utils import comm

from cst_d2.checkpoint.weight_files import DamagedFile, read_file
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import replacing
from cst_d2.utils.run_folder import FORMAT_VERSION, RunFolder

logger = logging.getLogger(__name__)
_KEPT = 2  # periodic checkpoints


class Checkpointer:
    """A checkpoint holds tensors and plain values alone, so it loads under `weights_only`."""

    def __init__(self, folder: RunFolder, model: CycleSelfTraining, updater: Any, classes: list[str]) -> None:
        self._folder, self._model, self._updater, self._classes = folder, model, updater, classes
        self._best = -1.0, 0  # AP and step
        self._damaged: list[Path] = []
        self._resumed_from: Path | None = None

    def _write(self, path: Path, step: int, content: dict[str, Any]) -> None:
        with replacing(path) as file:
            try:
                torch.save({"cst_d2_format": FORMAT_VERSION, "classes": self._classes, "step": step, **content}, file)
            except RuntimeError as error:  # PyTorch raises its own, after the system's
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

    def save(self, step: int, *, final: bool = False) -> None:
        """Everything that training needs to go on after `step` steps."""
        path = self._folder.final if final else self._folder.checkpoint(step)
        self._write(path, step, {"model": self._model.state_dict(), **self._updater.state_dict()})
        self._prune(final)

    def settle(self, step: int, *, final: bool) -> None:
        """Before training: set damaged files aside, and finish what a stop left half done."""
        for path in self._damaged:
            path.replace(path.with_suffix(".damaged"))
        for path in self._folder.path.glob(".model_*.partial"):
            path.unlink()
        if final and self._resumed_from != self._folder.final:  # SOLVER.MAX_ITER was lowered to this step
            self.save(step, final=True)
        self._prune(final)

    def _prune(self, final: bool) -> None:
        """One to fall back on always stays."""
        periodic = self._folder.checkpoints()
        for old in periodic[: -1 if final else -_KEPT]:
            old.unlink()
        if final and periodic:
            periodic[-1].replace(self._folder.previous)

    def save_if_best(self, step: int, ap: float) -> bool:
        """The teachers alone, if teacher 1 has never had a higher AP."""
        if ap < self._best[0] and step != self._best[1]:  # a resumed run may score that step again
            return False
        self._best = ap, step
        self._write(self._folder.best, step, {"model": self._model.teachers.state_dict(prefix="teachers."), "AP": ap})
        return True

    def _sound(self, paths: Iterable[Path]) -> list[tuple[Path, dict[str, Any]]]:
        """The first of `paths` that can be read, if any, with its content."""
        for path in filter(Path.exists, paths):
            try:
                return [(path, read_file(path))]
            except DamagedFile as error:
                self._damaged.append(path)
                if comm.is_main_process():
                    logger.warning("%s It is passed over.", error)
        return []

    def resume(self) -> int | None:
        """Load the latest sound checkpoint and give its number of steps, or None if the run has none yet."""
        folder = self._folder
        # A finished run has no periodic checkpoints, unless it was then made longer.
        found = self._sound([folder.final]) + self._sound(reversed(folder.checkpoints())) or self._sound(
            [folder.previous]
        )
        if self._damaged and not found:
            raise UserError(f"Every checkpoint in {folder.path} is damaged. Delete them to start the run anew.")
        if folder.best.exists() and not found:
            raise UserError(f"{folder.path} has only {folder.best.name}, from which a run cannot be resumed.")
        self._best = next(((each["AP"], each["step"]) for _, each in self._sound([folder.best])), self._best)
        if not found:
            return None
        path, content = max(found, key=lambda pair: pair[1].get("step", -1))
        if "cst_d2_format" not in content:
            raise UserError(f"{path} was not written by cst_d2. To start from it, name it in MODEL.WEIGHTS.")
        if content["classes"] != self._classes:
            raise UserError(f"{path} was trained on the classes {content['classes']}, not {self._classes}.")
        try:
            self._model.load_state_dict(content["model"])
            self._updater.load_state_dict(content)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{path} is from another model than this config's: {str(error)[:600]}") from error
        self._resumed_from = path
        return content["step"]
