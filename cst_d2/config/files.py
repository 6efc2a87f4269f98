"""Reads a config from files and KEY VALUE pairs, and writes it as YAML."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

from cst_d2.config.checks import check_config, config_value
from cst_d2.config.defaults import add_cst_config, default_device
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import read_yaml_text
from cst_d2.utils.spelling import did_you_mean

# Detectron2 0.6 and the iopath that it pins make noise about which a user can do nothing.
PathManager.set_logging(False)
g_pathmgr.set_logging(False)
warnings.filterwarnings("ignore", message="torch.meshgrid|TypedStorage is deprecated")

# What yacs and Detectron2 raise for a file with wrong content.
_CONTENT_ERRORS = (KeyError, ValueError, TypeError, AssertionError, AttributeError, yaml.YAMLError)


def load_config(file: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """Returns the checked config that the defaults, then `file`, and then the KEY VALUE pairs of `overrides` give."""
    cfg = get_cfg()
    add_cst_config(cfg)
    merge_config(cfg, file, overrides)
    return cfg


def merge_config(cfg: CfgNode, file: str | Path, overrides: Sequence[Any] = ()) -> None:
    """Merges a YAML file and then KEY VALUE pairs into a config, and checks the result.

    An unknown key is refused as a typo, unless it is in a run's stored config. That may have been written by a user's
    script, or by another version of Detectron2.

    Args:
        cfg: A config that has been through `add_cst_config`.
        file: The YAML file, which may name others as its `_BASE_`.
        overrides: Keys and values in turn, as on a command line.
    """
    for config_file in _file_and_bases(Path(file)):
        if _is_stored_config(config_file):
            _add_missing_keys(cfg, read_config_file(config_file))
    try:
        cfg.merge_from_file(str(file), allow_unsafe=False)
    except _CONTENT_ERRORS as error:
        raise UserError(f"{file} is not a valid config: {error}") from error
    override_config(cfg, overrides)


def override_config(cfg: CfgNode, overrides: Sequence[Any]) -> None:
    """Sets KEY VALUE pairs in a config, and then checks the whole of it. A value may be text, as on a command line."""
    if len(overrides) % 2:
        raise UserError(f"Settings come in KEY VALUE pairs, after all options, but got: {list(overrides)}")
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        _set_value(cfg, key, value)
    check_config(cfg)


def stated_settings(overrides: Sequence[Any]) -> dict[str, Any]:
    """Returns KEY VALUE pairs as a mapping. Of a key that is repeated, the last value counts."""
    return dict(zip(overrides[::2], overrides[1::2], strict=False))


def read_config_file(file: Path) -> dict[str, Any]:
    """Returns the nested settings that a file and its bases state, without any defaults."""
    _file_and_bases(file)
    try:
        return CfgNode.load_yaml_with_base(str(file), allow_unsafe=False)
    except _CONTENT_ERRORS as error:
        raise UserError(f"{file} is not a valid config: {error}") from error


def dump_config(cfg: CfgNode) -> str:
    """Returns the whole config as YAML, less the device, which belongs to the machine that reads it."""
    portable = cfg.clone()
    del portable.MODEL["DEVICE"]
    return portable.dump(default_flow_style=None)


def choose_device(processes: int, overrides: Sequence[Any], file: str | Path | None = None) -> str:
    """Returns the MODEL.DEVICE that `overrides` or `file` state, or else this machine's default.

    Raises:
        UserError: If several processes would land on the CPU without that having been stated.
    """
    stated = stated_settings(overrides).get("MODEL.DEVICE")
    if not stated and file:
        stated = dict(flatten(read_config_file(Path(file)))).get("MODEL.DEVICE")
    if not stated and processes > 1 and default_device() == "cpu":
        raise UserError(
            f"{processes} GPUs are asked for, but PyTorch {torch.__version__} finds none. Check `nvidia-smi`, and that "
            f"this is PyTorch's CUDA build. To train on {processes} CPU processes instead, add MODEL.DEVICE cpu."
        )
    return str(stated or default_device())


def _set_value(cfg: CfgNode, key: str, value: Any) -> None:
    try:
        present = config_value(cfg, key)
    except AttributeError as error:
        raise UserError(f"There is no setting named {key}.{did_you_mean(key, dict(flatten(cfg)))}") from error

    refusal = UserError(f"{key} takes a value like {present!r}, not {value!r}.")
    if isinstance(present, CfgNode) or value in (None, "None"):
        raise refusal
    try:
        # yacs reads text as a Python literal, and so it would take "4" for an int even where a float or text belongs.
        if isinstance(present, str):
            value = repr(str(value))
        elif isinstance(present, float):
            value = float(value)
        cfg.merge_from_list([key, value])
    except (ValueError, TypeError) as error:
        raise refusal from error


def _file_and_bases(file: Path, children: tuple[Path, ...] = ()) -> list[Path]:
    """Returns a config file and all its `_BASE_` files, after checking that each exists and holds settings.

    Each must also be within the limits for YAML, because Detectron2's loader writes every alias out.
    """
    if not file.is_file():
        raise UserError(f"The config file {file} does not exist.")
    if file.resolve() in children:
        raise UserError(f"{file} is a _BASE_ of itself.")
    try:
        content = yaml.load(read_yaml_text(file), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not a valid config: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} is not a valid config: it holds no KEY: VALUE settings.")

    bases = content.get("_BASE_", [])
    files = [file]
    for base in map(str, bases if isinstance(bases, list) else [bases]):
        if "://" not in base:
            files += _file_and_bases(file.parent / Path(base).expanduser(), (*children, file.resolve()))
    return files


def _is_stored_config(file: Path) -> bool:
    """Says whether a trainer wrote this file, which then has its record of the split or a checkpoint beside it."""
    folder = file.parent
    return file.name == "config.yaml" and ((folder / "split.json").exists() or any(folder.glob("model_*.pth")))


def _add_missing_keys(cfg: CfgNode, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if not isinstance(value, dict):
            cfg.setdefault(key, CfgNode._decode_cfg_value(value))
        elif isinstance(cfg.setdefault(key, CfgNode()), CfgNode):
            _add_missing_keys(cfg[key], value)
