"""Saves a run's checkpoints and finds the one to resume from."""

import copy
import io
import logging
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.utils import comm
from torch import Tensor

from cst_d2.runs.folder import FORMAT_VERSION, RunFolder
from cst_d2.runs.weight_files import DamagedFile, read_file
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import replacing

logger = logging.getLogger(__name__)
_KEPT = 2  # periodic checkpoints


class Best(NamedTuple):
    ap: float
    step: int
    settings: dict[str, str] | None  # with which it was scored


def _require_plain(hook_states: dict[str, Any]) -> None:
    """Anything else would make a checkpoint that cannot be loaded."""
    for name, state in hook_states.items():
        try:
            torch.save(state, buffer := io.BytesIO())
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise UserError(f"{name}.state_dict() may hold only tensors and Python's plain values.") from error


class Checkpointer:
    """A checkpoint holds tensors and plain values alone, so it loads under `weights_only`."""

    def __init__(
        self, folder: RunFolder, model: CycleSelfTraining, optimizer: Any, classes: list[str], settings: dict[str, Any]
    ) -> None:
        """`settings` describe the network, for a later run that starts from a checkpoint."""
        self._settings = settings
        self._folder, self._model, self._optimizer, self._classes = folder, model, optimizer, classes
        self.best: dict[str, Best] = {}  # of the `teachers` and of the `controls`
        self.hook_states: dict[str, Any] = {}  # saved and resumed with the rest
        self._seen = self._listing()  # before any is read
        self._damaged: list[Path] = []
        self._resumed_from: Path | None = None

    def _listing(self) -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in self._folder.path.glob("model_*.pth")}

    def _compact(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """With the frozen matrices in fp16 where that loses nothing. Loading widens them again."""
        frozen = {each.data_ptr(): each for each in self._model.students[0].frozen_tensors() if each.dim() > 1}
        halves = {place: half for place, each in frozen.items() if torch.equal(half := each.detach().half(), each)}
        compact = copy.copy(state)  # which keeps the modules' version numbers
        compact.update({key: halves[each.data_ptr()] for key, each in state.items() if each.data_ptr() in halves})
        return compact

    def _write(self, path: Path, step: int, content: dict[str, Any]) -> None:
        content = content | {"model": self._compact(content["model"]), "settings": self._settings}
        with replacing(path) as file:
            try:
                torch.save({"cst_d2_format": FORMAT_VERSION, "classes": self._classes, "step": step, **content}, file)
            except RuntimeError as error:  # PyTorch raises its own, after the system's
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

    def save(self, step: int, *, final: bool = False) -> None:
        """Everything that training needs to go on after `step` steps."""
        path = self._folder.final if final else self._folder.checkpoint(step)
        _require_plain(self.hook_states)
        hooks = {"hooks": self.hook_states} if self.hook_states else {}
        self._write(path, step, {"model": self._model.state_dict(), **self._optimizer.state_dict(), **hooks})
        self._prune(final)

    def settle(self, step: int, *, final: bool) -> None:
        """Before training, under the folder's lock: set damaged files aside, and finish what a stop left half done."""
        if self._listing() != self._seen:
            raise UserError(f"Another job has written into {self._folder.path} while this one was starting.")
        for path in self._damaged:
            path.replace(path.with_suffix(".damaged"))
        for path in self._folder.path.glob(".model_*.partial"):
            path.unlink()
        if final and self._resumed_from != self._folder.final:  # SOLVER.MAX_ITER was lowered to this step
            self.save(step, final=True)
        self._prune(final)

    def _prune(self, final: bool) -> None:
        """Remove old periodic checkpoints. One to fall back on always stays."""
        periodic = self._folder.checkpoints()
        for old in periodic[: -1 if final else -_KEPT]:
            old.unlink()
        if final and periodic:
            periodic[-1].replace(self._folder.previous)

    def save_if_best(self, scored: dict[str, Best]) -> set[str]:
        """Save the `teachers`, and any `controls`, unless another step has had a higher AP. Returns those it saved.

        Each of the two keeps its own best step, so that the control has the same choice as the teachers.
        """
        better = {
            part: new
            for part, new in scored.items()  # a resumed run may score a step again
            if not (old := self.best.get(part)) or new.ap >= old.ap or new.step == old.step
        }
        if better:
            state = self._model.teachers.state_dict(prefix="teachers.")
            self._model.controls.state_dict(destination=state, prefix="controls.")
            if stale := tuple(scored.keys() - better.keys()):
                frozen = {each.data_ptr() for each in self._model.students[0].frozen_tensors()}
                old_state = read_file(self._folder.best)["model"]
                state.update(
                    {
                        key: old_state[key]
                        for key, now in state.items()
                        if key.startswith(stale) and now.data_ptr() not in frozen
                    }
                )
            self.best |= better
            (ap, step, settings), control = self.best["teachers"], self.best.get("controls")
            further = {"control": {"AP": control.ap, "step": control.step}} if control else {}
            self._write(self._folder.best, step, {"model": state, "AP": ap, "scored_with": settings} | further)
        return set(better)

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
        found = self._sound([folder.final]) + self._sound(reversed(folder.checkpoints()))
        found = found or self._sound([folder.previous])
        if self._damaged and not found:
            raise UserError(f"Every checkpoint in {folder.path} is damaged. Delete them to start the run anew.")
        if folder.best.exists() and not found:
            raise UserError(f"{folder.path} has only {folder.best.name}, from which a run cannot be resumed.")
        for _, best in self._sound([folder.best]):
            parts = {"teachers": best, "controls": best.get("control")}
            self.best = {
                part: Best(own["AP"], own["step"], best.get("scored_with")) for part, own in parts.items() if own
            }
        if not found:
            return None
        path, content = max(found, key=lambda pair: pair[1].get("step", -1))
        if "cst_d2_format" not in content:
            raise UserError(f"{path} was not written by cst_d2. To start from it, name it in MODEL.WEIGHTS.")
        if content["classes"] != self._classes:
            raise UserError(f"{path} was trained on the classes {content['classes']}, not {self._classes}.")
        try:
            self._model.load_state_dict(content["model"])
            self._optimizer.load_state_dict(content)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{path} is from another model than this config's: {str(error)[:600]}") from error
        self._resumed_from, self.hook_states = path, content.get("hooks", {})
        return content["step"]
