"""Loads and saves a config."""

import warnings
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

from cst_d2.config.checks import check_config
from cst_d2.config.defaults import add_cst_config, default_device
from cst_d2.runs.folder import RunFolder
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import read_yaml_text

# Noise from Detectron2 0.6 and the iopath it pins, about which a user can do nothing.
PathManager.set_logging(False)
g_pathmgr.set_logging(False)
warnings.filterwarnings("ignore", message="torch.meshgrid|TypedStorage is deprecated")


def require_config_file(file: Path, children: tuple[Path, ...] = ()) -> list[Path]:
    """`file` and its bases. They must be within the limits for YAML: Detectron2's loader writes every alias out."""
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
    bases, files = content.get("_BASE_", []), [file]
    for base in map(str, bases if isinstance(bases, list) else [bases]):
        if "://" not in base:
            files += require_config_file(file.parent / Path(base).expanduser(), (*children, file.resolve()))
    return files


def read_config_file(file: Path) -> dict[str, Any]:
    """The settings that `file` and its bases state, without any defaults."""
    require_config_file(file)
    try:
        return CfgNode.load_yaml_with_base(str(file), allow_unsafe=False)
    except (ValueError, TypeError, AssertionError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"{file} is not a valid config: {error}") from error


def _add_missing_keys(cfg: CfgNode, source: dict[str, Any]) -> None:
    for key, value in source.items():
        if isinstance(value, dict) and isinstance(cfg.setdefault(key, CfgNode()), CfgNode):
            _add_missing_keys(cfg[key], value)
        else:
            cfg.setdefault(key, CfgNode._decode_cfg_value(value))


def merge_config(cfg: CfgNode, file: str | Path, overrides: Sequence[Any] = ()) -> None:
    """Merge `file`, then the KEY VALUE pairs of `overrides`, into `cfg`, and check it.

    An unknown key is refused as a typo, unless it is in a run's stored config. That may have been written by a user's
    script or by another version of Detectron2.
    """
    for each in require_config_file(Path(file)):
        run = RunFolder(each.parent)
        if each == run.config and (run.split.exists() or run.has_checkpoint()):
            _add_missing_keys(cfg, read_config_file(each))
    try:
        cfg.merge_from_file(str(file), allow_unsafe=False)
    except (KeyError, ValueError, TypeError, AssertionError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"{file} is not a valid config: {error}") from error
    override_config(cfg, overrides)


def load_config(file: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """The defaults, then `file`, then the KEY VALUE pairs of `overrides`."""
    cfg = get_cfg()
    add_cst_config(cfg)
    merge_config(cfg, file, overrides)
    return cfg


def choose_device(processes: int, overrides: Sequence[Any], file: str | Path | None = None) -> str:
    """The MODEL.DEVICE that `overrides` or `file` state, or else this machine's. Several CPU processes need stating."""
    stated = dict(zip(overrides[::2], overrides[1::2], strict=False)).get("MODEL.DEVICE")
    if not stated and file:
        stated = dict(flatten(read_config_file(Path(file)))).get("MODEL.DEVICE")
    if not stated and processes > 1 and default_device() == "cpu":
        raise UserError(
            f"{processes} GPUs are asked for, but PyTorch {torch.__version__} finds none. Check `nvidia-smi`, and that "
            f"this is PyTorch's CUDA build. To train on {processes} CPU processes instead, add MODEL.DEVICE cpu."
        )
    return str(stated or default_device())


def override_config(cfg: CfgNode, overrides: Sequence[Any]) -> None:
    """Apply KEY VALUE pairs, then check the whole config."""
    if len(overrides) % 2:
        raise UserError(f"Settings come in KEY VALUE pairs, after all options, but got: {list(overrides)}")
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        try:
            *parents, leaf = key.split(".")
            node = reduce(getattr, parents, cfg)
            if isinstance(getattr(node, leaf), CfgNode) or value in (None, "None"):
                raise ValueError
            if isinstance(node[leaf], str):
                node[leaf] = str(value)
            else:  # yacs would refuse "4" for a float
                cfg.merge_from_list([key, float(value) if isinstance(node[leaf], float) else value])
        except AttributeError as error:
            raise UserError(f"There is no setting named {key}.") from error
        except (ValueError, TypeError) as error:
            raise UserError(f"{key} takes a value like {node[leaf]!r}, not {value!r}.") from error
    check_config(cfg)


def dump_config(cfg: CfgNode) -> str:
    """The whole config as YAML, less the device, which belongs to the machine that reads it."""
    portable = cfg.clone()
    del portable.MODEL["DEVICE"]
    return portable.dump(default_flow_style=None)
