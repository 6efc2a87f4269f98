"""Loads and saves a config."""

import warnings
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

from cst_d2.config.checks import check_config
from cst_d2.config.defaults import add_cst_config
from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import read_yaml_text

# Noise from Detectron2 0.6 and the iopath it pins, about which a user can do nothing.
PathManager.set_logging(False)
g_pathmgr.set_logging(False)
warnings.filterwarnings("ignore", message="torch.meshgrid|TypedStorage is deprecated")


def require_config_file(file: Path, children: tuple[Path, ...] = ()) -> None:
    """It and its bases must exist, and be within the limits for YAML: Detectron2's loader writes every alias out."""
    if not file.is_file():
        raise UserError(f"The config file {file} does not exist.")
    if file.resolve() in children:
        raise UserError(f"{file} is a _BASE_ of itself.")
    try:
        content = yaml.load(read_yaml_text(file), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not a valid config: {error}") from error
    bases = content.get("_BASE_", []) if isinstance(content, dict) else []
    for base in map(str, bases if isinstance(bases, list) else [bases]):
        if "://" not in base:
            require_config_file(file.parent / Path(base).expanduser(), (*children, file.resolve()))


def load_config(file: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """The defaults, then `file`, then the KEY VALUE pairs of `overrides`."""
    cfg = get_cfg()
    add_cst_config(cfg)
    require_config_file(Path(file))
    try:
        cfg.merge_from_file(str(file), allow_unsafe=False)
    except (KeyError, ValueError, AssertionError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"{file} is not a valid config: {error}") from error
    override_config(cfg, overrides)
    return cfg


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
