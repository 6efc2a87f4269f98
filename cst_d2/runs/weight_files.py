"""Reads weights from our files, Detectron2's, Unbiased Teacher's, mmdetection's and timm's. No file can run code."""

import errno
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from detectron2.utils.file_io import PathManager
from torch import Tensor

from cst_d2.runs import mmdetection
from cst_d2.runs.folder import require_format
from cst_d2.runs.pretrained import TIMM, DownloadFailed, create_pretrained
from cst_d2.runs.unpickling import load_data
from cst_d2.utils.errors import UserError

# The prefixes of a detector's keys.
BACKBONE = "backbone.bottom_up."
MASK_HEADS = "mask_heads."

State = dict[str, Tensor]
"""The state dict of one network."""


class DamagedFile(UserError):
    """A weights file exists but cannot be read."""


@dataclass
class Weights:
    """The networks in a weights file, under the keys of one of our detectors.

    Attributes:
        source: The file or address that they were read from.
        networks: The teachers of our own checkpoint, or the one detector or backbone of any other file.
        classes: The class names, if the checkpoint has them.
        step: The number of steps that it had trained for, for our own checkpoint.
        timm_config: For timm's weights, their `architecture` and their pixel `mean` and `std`.
        settings: The network's config by dotted key, as far as it is known.
        mmdetection_model: For a checkpoint of mmdetection's, the name of the full-size model that is nearest to it.
        controls: The detectors of the network `supervised`, if the run trained one.
        control_wins: Whether those scored higher than the teachers in validation.
    """

    source: str
    networks: list[State]
    classes: list[str] | None = None
    step: int | None = None
    timm_config: dict[str, Any] | None = None
    settings: dict[str, Any] | None = None
    mmdetection_model: str | None = None
    controls: list[State] = field(default_factory=list)
    control_wins: bool = False

    @property
    def best_networks(self) -> list[State]:
        """The teachers or the controls, whichever scored higher in validation."""
        return self.controls if self.control_wins else self.networks

    @property
    def has_masks(self) -> bool:
        """Whether the networks have mask heads."""
        return any(key.startswith(MASK_HEADS) for key in self.networks[0])

    @property
    def has_semantic_branch(self) -> bool:
        """Whether the file holds an HTC with the semantic branch, which our detectors lack."""
        return any(key.startswith(mmdetection.SEMANTIC_HEAD) for key in self.networks[0])

    @property
    def is_backbone(self) -> bool:
        """Whether the file holds a backbone alone, without a neck or heads."""
        return all(key.startswith(BACKBONE) for key in self.networks[0])


def read_weights(source: str) -> Weights:
    """Reads a file, a `detectron2://` or https address, or `timm://` and the name of a timm model."""
    if source.startswith(TIMM):
        model = create_pretrained(source)
        state = {BACKBONE + key: value for key, value in model.state_dict().items() if "num_batches" not in key}
        return Weights(source, [state], timm_config=model.pretrained_cfg)

    try:
        file = PathManager.get_local_path(source)
    except (OSError, AssertionError) as error:
        raise DownloadFailed.of(source, error) from error
    content = read_file(file)
    state = _tensors_in(content)
    if not state:
        raise UserError(f"{source} holds no weights; its entries are {', '.join(map(str, list(content)[:8]))}.")
    if "cst_d2_format" in content:
        return _own_checkpoint(source, content, state)
    if mmdetection.is_mmdetection(state):
        return _mmdetection_checkpoint(source, content, state)
    return Weights(source, [_foreign_network(state)])


def read_file(file: str | Path) -> dict[str, Any]:
    """Returns the content of a .pth or .pkl file, provided that it is tensors, arrays and plain values.

    Raises:
        DamagedFile: If the file cannot be read.
        UserError: If it is missing, would run code, or is from a newer cst_d2.
    """
    try:
        content = load_data(Path(file))
    except FileNotFoundError as error:
        raise UserError(f"The weights file {file} does not exist.") from error
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # the machine's trouble, which may pass
        refused_global = re.search(r"GLOBAL (\S+)", str(error))
        if refused_global:
            raise UserError(f"{file} is refused: loading it would run code ({refused_global[1]}).") from error
        raise DamagedFile(f"{file} is damaged, or is not a weights file ({type(error).__name__}).") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} holds a {type(content).__name__}, not named weights.")
    require_format(file, content.get("cst_d2_format", 0))
    return content


def _tensors_in(content: dict[str, Any]) -> State:
    """Returns the weights in a file's content, from Detectron2's, Caffe2's or mmdetection's entry for them."""
    entries = next((content[name] for name in ("model", "blobs", "state_dict") if name in content), content)
    if not isinstance(entries, dict):
        return {}
    state = {}
    for key, value in entries.items():
        if isinstance(value, Tensor | np.ndarray) and not str(key).endswith("_momentum"):
            state[str(key).removeprefix("module.")] = value if isinstance(value, Tensor) else torch.tensor(value)
    return state


def _own_checkpoint(source: str, content: dict[str, Any], state: State) -> Weights:
    def networks(kind: str) -> list[State]:
        first_and_second = [_below(state, f"{kind}.{index}.") for index in range(2)]
        return [network for network in first_and_second if network]

    return Weights(
        source,
        networks("teachers"),
        classes=content["classes"],
        step=content["step"],
        settings=content.get("settings"),
        controls=networks("controls"),
        control_wins="control" in content and content["control"]["AP"] > content["AP"],
    )


def _mmdetection_checkpoint(source: str, content: dict[str, Any], state: State) -> Weights:
    meta = content["meta"] if isinstance(content.get("meta"), dict) else {}
    if mmdetection.is_caffe_style(meta):
        raise UserError(f"{source} has a Caffe-style ResNet. Of mmdetection's, only those in PyTorch's style are read.")
    model = mmdetection.model_name(state)
    if model is None:
        raise UserError(f"{source} is none of mmdetection's detectors that are read: GFL, TOOD, Cascade R-CNN and HTC.")
    return Weights(
        source,
        [mmdetection.translate(state)],
        classes=mmdetection.class_names(meta),
        settings=dict(mmdetection.SETTINGS),
        mmdetection_model=model,
    )


def _foreign_network(state: State) -> State:
    """Returns the detector or backbone in a file of Caffe2's, Detectron2's or Unbiased Teacher's."""
    if "conv1_w" in state:
        state, _ = convert_c2_detectron_names(state)
        state.pop("stem.conv1.bias", None)  # in MSRA's files; Detectron2's ResNet has none and passes over it too
    if "stem.conv1.weight" in state:
        return {BACKBONE + key: value for key, value in state.items() if key.startswith(("stem.", "res"))}

    # Unbiased Teacher leaves its teacher untrained during the burn-in, and this bias is then still zero.
    teacher = _below(state, "modelTeacher.")
    student = _below(state, "modelStudent.")
    bias = teacher.get("roi_heads.box_predictor.cls_score.bias")
    if student and (bias is None or not bias.any()):
        return student
    return teacher or state


def _below(state: State, prefix: str) -> State:
    """Returns the entries whose keys start with `prefix`, without it."""
    return {
        key.removeprefix(prefix).removeprefix("module."): value
        for key, value in state.items()
        if key.startswith(prefix)
    }
