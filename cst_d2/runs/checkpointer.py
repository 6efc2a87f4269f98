"""Saves a run's checkpoints, and finds the one to resume from."""

import copy
import io
import logging
import pickle
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from detectron2.utils import comm

from cst_d2.modeling.detector import Detector
from cst_d2.runs.changes import NO_EFFECT
from cst_d2.runs.folder import FORMAT_VERSION, RunFolder
from cst_d2.runs.weight_files import DamagedFile, State, read_file
from cst_d2.semisup.networks import RunNetworks
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import replacing

logger = logging.getLogger(__name__)
_KEPT_PERIODIC_CHECKPOINTS = 2


class Best(NamedTuple):
    """A network's best evaluation: its AP, its step, and the `scoring_settings` that it was scored with."""

    ap: float
    step: int
    settings: dict[str, str] | None


class _Checkpoint(NamedTuple):
    path: Path
    content: dict[str, Any]


class Checkpointer:
    """Writes and resumes the checkpoints in a run's folder.

    A checkpoint holds tensors and plain values alone, so it loads under `weights_only`. docs/runs.md has its keys.

    Attributes:
        best: The best evaluation so far of the `teachers`, and of any `controls`.
        hook_states: The state dicts of the trainer's hooks, which are saved and resumed with the rest.
    """

    def __init__(
        self, folder: RunFolder, model: RunNetworks, optimizer: Any, classes: list[str], settings: dict[str, Any]
    ) -> None:
        """Notes which checkpoints the folder holds now, and reads none of them.

        Args:
            folder: The run's folder.
            model: All the run's networks: its `students`, `teachers` and `controls`.
            optimizer: Its `state_dict` is saved beside the weights, and its `load_state_dict` gets a whole checkpoint.
            classes: The class names.
            settings: The `network_settings`, for a later run that starts from one of these checkpoints.
        """
        self.best: dict[str, Best] = {}
        self.hook_states: dict[str, Any] = {}
        self._folder = folder
        self._model = model
        self._optimizer = optimizer
        self._classes = classes
        self._settings = settings
        self._first_modification_times = self._modification_times()
        self._damaged: list[Path] = []
        self._resumed_from: Path | None = None

    def resume(self) -> int | None:
        """Loads the latest sound checkpoint, and returns its number of steps, or None if the run has none yet."""
        folder = self._folder
        latest = self._read_latest()
        if latest is None:
            if self._damaged:
                raise UserError(f"Every checkpoint in {folder.path} is damaged. Delete them to start the run anew.")
            if folder.best.exists():
                raise UserError(f"{folder.path} has only {folder.best.name}, from which a run cannot be resumed.")
            return None
        self.best = self._read_best_scores()

        path, content = latest
        if "cst_d2_format" not in content:
            raise UserError(f"{path} was not written by cst_d2. To start from it, name it in MODEL.WEIGHTS.")
        if content["classes"] != self._classes:
            raise UserError(f"{path} was trained on the classes {content['classes']}, not {self._classes}.")
        try:
            self._model.load_state_dict(content["model"])
            self._optimizer.load_state_dict(content)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{path} is from another model than this config's: {str(error)[:600]}") from error
        self._resumed_from = path
        self.hook_states = content.get("hooks", {})
        return content["step"]

    def settle(self, step: int, *, final: bool) -> None:
        """Sets damaged checkpoints aside, and removes or completes the files that an interrupted run has left.

        Call it before training, while holding the folder's lock.

        Args:
            step: The number of steps done.
            final: Whether that is the end of the run.
        """
        if self._modification_times() != self._first_modification_times:
            raise UserError(f"Another job has written into {self._folder.path} while this one was starting.")
        for path in self._damaged:
            path.replace(path.with_suffix(".damaged"))
        for path in self._folder.path.glob(".model_*.partial"):
            path.unlink()
        if final and self._resumed_from != self._folder.final:  # SOLVER.MAX_ITER was lowered to this step
            self.save(step, final=True)
        self._remove_old_checkpoints(final)

    def save(self, step: int, *, final: bool = False) -> None:
        """Saves everything that training needs to go on after `step` steps, as a periodic or the `final` checkpoint."""
        entries = self._optimizer.state_dict()
        if self.hook_states:
            _require_plain_values(self.hook_states)
            entries = entries | {"hooks": self.hook_states}
        path = self._folder.final if final else self._folder.checkpoint(step)
        self._write(path, step, self._model.state_dict(), entries)
        self._remove_old_checkpoints(final)

    def save_if_best(self, scored: dict[str, Best]) -> set[str]:
        """Saves the teachers, and any controls, into the best checkpoint unless another step had a higher AP.

        Each of the two keeps its own best step, so that the control has the same choice as the teachers.

        Args:
            scored: The present evaluation of the `teachers`, and of any `controls`.

        Returns:
            Those of the two names that were saved.
        """
        improved = {part: new for part, new in scored.items() if _is_new_best(new, self.best.get(part))}
        if not improved:
            return set()
        state = self._best_state(unimproved_parts=scored.keys() - improved.keys())
        self.best |= improved
        teachers = self.best["teachers"]
        entries: dict[str, Any] = {"AP": teachers.ap, "scored_with": teachers.settings}
        if "controls" in self.best:
            entries["control"] = {"AP": self.best["controls"].ap, "step": self.best["controls"].step}
        self._write(self._folder.best, teachers.step, state, entries)
        return set(improved)

    def _best_state(self, unimproved_parts: Collection[str]) -> State:
        """Returns the present teachers and controls, but the best checkpoint's weights for those that got worse."""
        state = self._model.teachers.state_dict(prefix="teachers.")
        self._model.controls.state_dict(destination=state, prefix="controls.")
        if unimproved_parts:
            frozen_addresses = {tensor.data_ptr() for tensor in self._frozen_tensors()}
            earlier_state = read_file(self._folder.best)["model"]
            for key, tensor in state.items():
                if key.startswith(tuple(unimproved_parts)) and tensor.data_ptr() not in frozen_addresses:
                    state[key] = earlier_state[key]
        return state

    def _write(self, path: Path, step: int, state: State, entries: dict[str, Any]) -> None:
        content = {
            "cst_d2_format": FORMAT_VERSION,
            "classes": self._classes,
            "step": step,
            "model": self._with_halved_frozen_matrices(state),
            **entries,
            "settings": self._settings,
        }
        with replacing(path) as file:
            try:
                torch.save(content, file)
            except RuntimeError as error:
                if isinstance(error.__context__, OSError):  # such as a full disk, which PyTorch hides
                    raise error.__context__ from None
                raise

    def _with_halved_frozen_matrices(self, state: State) -> State:
        """Returns `state` with the frozen matrices in fp16 where that loses nothing. Loading widens them again."""
        halves_by_address = {}
        for tensor in self._frozen_tensors():
            half = tensor.detach().half()
            if tensor.dim() > 1 and torch.equal(half, tensor):
                halves_by_address[tensor.data_ptr()] = half
        halved = copy.copy(state)  # which keeps the modules' version numbers
        for key, tensor in state.items():
            halved[key] = halves_by_address.get(tensor.data_ptr(), tensor)
        return halved

    def _frozen_tensors(self) -> Iterable[torch.Tensor]:
        """Returns the weights that never train, which all the networks share."""
        return cast(Detector, self._model.students[0]).frozen_tensors()

    def _remove_old_checkpoints(self, final: bool) -> None:
        """Removes old periodic checkpoints. One to fall back on always stays."""
        periodic = self._folder.checkpoints()
        kept = 1 if final else _KEPT_PERIODIC_CHECKPOINTS
        for path in periodic[:-kept]:
            path.unlink()
        if final and periodic:
            periodic[-1].replace(self._folder.previous)

    def _modification_times(self) -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in self._folder.path.glob("model_*.pth")}

    def _read_latest(self) -> _Checkpoint | None:
        """Returns the sound checkpoint with the most steps. A finished run has periodic ones if it was made longer."""
        final = self._read_first_sound([self._folder.final])
        periodic = self._read_first_sound(reversed(self._folder.checkpoints()))
        if final and periodic:
            return max(final, periodic, key=lambda checkpoint: checkpoint.content.get("step", -1))
        return final or periodic or self._read_first_sound([self._folder.previous])

    def _read_best_scores(self) -> dict[str, Best]:
        checkpoint = self._read_first_sound([self._folder.best])
        if checkpoint is None:
            return {}
        content = checkpoint.content
        settings = content.get("scored_with")
        if settings:  # earlier versions recorded more keys
            settings = {key: value for key, value in settings.items() if key not in NO_EFFECT}
        scores = {"teachers": Best(content["AP"], content["step"], settings)}
        if "control" in content:
            scores["controls"] = Best(content["control"]["AP"], content["control"]["step"], settings)
        return scores

    def _read_first_sound(self, paths: Iterable[Path]) -> _Checkpoint | None:
        """Returns the first of these files that exists and can be read, and notes the damaged ones before it."""
        for path in filter(Path.exists, paths):
            try:
                return _Checkpoint(path, read_file(path))
            except DamagedFile as error:
                self._damaged.append(path)
                if comm.is_main_process():
                    logger.warning("%s It is passed over.", error)
        return None


def _is_new_best(new: Best, old: Best | None) -> bool:
    """Says whether an evaluation replaces the best one. A resumed run may score the best one's own step again."""
    return old is None or new.ap >= old.ap or new.step == old.step


def _require_plain_values(hook_states: dict[str, Any]) -> None:
    """Refuses the state of a hook that would make a checkpoint which cannot be loaded."""
    for name, state in hook_states.items():
        buffer = io.BytesIO()
        try:
            torch.save(state, buffer)
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise UserError(f"{name}.state_dict() may hold only tensors and Python's plain values.") from error
