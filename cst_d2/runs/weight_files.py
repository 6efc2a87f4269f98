"""Reads weights from our checkpoints, Detectron2's, Unbiased Teacher's and timm's. No file can run code."""

import _codecs
import errno
import pickle
import re
import zipfile
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from detectron2.utils.file_io import PathManager
from torch import Tensor

from cst_d2.runs.folder import require_format
from cst_d2.utils.errors import UserError

TIMM = "timm://"
BACKBONE = "backbone.bottom_up."
MASK_HEADS = "mask_heads."
State = dict[str, Tensor]

_PLAIN_DATA: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": _codecs.encode,
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
} | {
    f"numpy.{core}.{module}.{function.__name__}": function
    for core in ("core", "_core")
    for module, function in [
        ("multiarray", np.empty(0).__reduce__()[0]),
        ("multiarray", np.float32(0).__reduce__()[0]),
        ("numeric", np.empty(1).__reduce_ex__(5)[0]),
    ]
    if callable(function)
}


class DamagedFile(UserError):
    pass


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _PLAIN_DATA:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return _PLAIN_DATA[f"{module}.{name}"]


@dataclass
class Weights:
    source: str
    networks: list[State]  # the teachers; or the one detector or backbone that the file holds
    classes: list[str] | None = None  # these two are known for our own checkpoints
    step: int | None = None
    timm_config: dict[str, Any] | None = None  # for timm's weights: their `architecture`, and pixel `mean` and `std`
    settings: dict[str, Any] | None = None  # of the network, by dotted key, if the checkpoint has them
    controls: list[State] = field(default_factory=list)  # the detectors of the network `supervised`
    control_wins: bool = False  # in validation

    @property
    def best_networks(self) -> list[State]:
        return self.controls if self.control_wins else self.networks

    @property
    def has_masks(self) -> bool:
        return any(key.startswith(MASK_HEADS) for key in self.networks[0])

    @property
    def is_backbone(self) -> bool:
        return all(key.startswith(BACKBONE) for key in self.networks[0])


def _require_checksums(file: str | Path) -> None:
    """PyTorch writes them unless it is told not to, but never checks them."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile


def read_file(file: str | Path) -> dict[str, Any]:
    """The content of a .pth or .pkl file, provided that it is tensors, arrays and plain values."""
    dtypes = [type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")]
    try:
        if Path(file).suffix == ".pkl":
            with Path(file).open("rb") as stream:
                content = _DataUnpickler(stream, encoding="latin1").load()
        else:
            _require_checksums(file)
            with torch.serialization.safe_globals([*((value, name) for name, value in _PLAIN_DATA.items()), *dtypes]):
                content = torch.load(file, map_location="cpu", weights_only=True)
    except FileNotFoundError as error:
        raise UserError(f"The weights file {file} does not exist.") from error
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # the machine's trouble, which may pass
        if called := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(f"{file} is refused: loading it would run code ({called[1]}).") from error
        raise DamagedFile(f"{file} is damaged, or is not a weights file ({type(error).__name__}).") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} holds a {type(content).__name__}, not named weights.")
    require_format(file, content.get("cst_d2_format", 0))
    return content


def _download_failed(source: str, error: Exception) -> UserError:
    return UserError(
        f"The download of {source} failed: {str(error).rstrip('.')}. If this machine has no network, get it with "
        "`cst-d2 fetch` on one that has, or set MODEL.WEIGHTS to a local file."
    )


def read_weights(source: str) -> Weights:
    """`source` is a file, a `detectron2://` or https address, or `timm://` and the name of a timm model."""
    if source.startswith(TIMM):
        return _read_timm(source)
    try:
        file = PathManager.get_local_path(source)
    except (OSError, AssertionError) as error:
        raise _download_failed(source, error) from error
    content = read_file(file)
    entries = content.get("model", content.get("blobs", content))
    state = {
        str(key).removeprefix("module."): value if isinstance(value, Tensor) else torch.tensor(value)
        for key, value in (entries.items() if isinstance(entries, dict) else ())
        if isinstance(value, Tensor | np.ndarray) and not str(key).endswith("_momentum")
    }
    if not state:
        raise UserError(f"{source} holds no weights; its entries are {', '.join(map(str, list(content)[:8]))}.")
    if "cst_d2_format" in content:
        teachers, controls = (
            [own for index in range(2) if (own := _below(state, f"{kind}.{index}."))]
            for kind in ("teachers", "controls")
        )
        classes, step = content["classes"], content["step"]
        wins = "control" in content and content["control"]["AP"] > content["AP"]
        return Weights(
            source, teachers, classes, step, settings=content.get("settings"), controls=controls, control_wins=wins
        )
    if "conv1_w" in state:
        state = convert_c2_detectron_names(state)[0]
        state.pop("stem.conv1.bias", None)  # in MSRA's files; Detectron2's ResNet has none and passes over it too
    if "stem.conv1.weight" in state:
        state = {BACKBONE + key: value for key, value in state.items() if key.startswith(("stem.", "res"))}
    return Weights(source, [_unbiased_teacher(state) or state])


def _below(state: State, prefix: str) -> State:
    return {
        key.removeprefix(prefix).removeprefix("module."): value
        for key, value in state.items()
        if key.startswith(prefix)
    }


def _unbiased_teacher(state: State) -> State:
    """The teacher; or the student, in a checkpoint from the burn-in, when that code's teacher is still untrained."""
    teacher, student = _below(state, "modelTeacher."), _below(state, "modelStudent.")
    bias = teacher.get("roi_heads.box_predictor.cls_score.bias")  # starts at zero
    return student if student and (bias is None or not bias.any()) else teacher


def create_pretrained(source: str, **options: Any) -> Any:
    """The timm model that `timm://NAME` names, with its pretrained weights."""
    try:
        import timm

        return timm.create_model(source.removeprefix(TIMM), pretrained=True, **options)
    except Exception as error:  # timm and the hub client share no base class for an unknown name or no network
        raise _download_failed(source, error) from error


def _read_timm(source: str) -> Weights:
    """A pretrained timm model as a backbone, under timm's own keys."""
    model = create_pretrained(source)
    state = {BACKBONE + key: value for key, value in model.state_dict().items() if "num_batches" not in key}
    return Weights(source, [state], timm_config=model.pretrained_cfg)
