"""Writes a Faster R-CNN as a config and weights that Detectron2 loads without this package."""

import json
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2 import modeling
from detectron2.config import CfgNode, get_cfg

from cst_d2.inference.limits import Crowding
from cst_d2.inference.run import TrainedRun
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import replacing, write_json, write_text


def write_detectron2(run: TrainedRun, out: Path) -> list[Path]:
    """Writes the run's chosen network, which must be one detector, into the folder `out`. Returns the files."""
    if len(run.detectors) > 1:
        raise UserError(f"This format holds one detector, and {run.network} is two. Name a teacher, or use onnx.")
    _require_stock_parts(run.cfg)
    weights_file, config_file, classes_file = out / "model.pth", out / "config.yaml", out / "classes.json"
    state = {name: tensor.cpu().contiguous() for name, tensor in run.detectors[0].state_dict().items()}
    settings = _stock_settings(run.cfg, weights_file.resolve())
    out.mkdir(parents=True, exist_ok=True)
    with replacing(weights_file) as stream:
        torch.save({"model": state}, stream)
    write_text(config_file, yaml.safe_dump(settings, default_flow_style=None))
    write_json(
        classes_file, {"classes": run.classes, "threshold": run.threshold, "thresholds": run.thresholds.tolist()}
    )
    return [weights_file, config_file, classes_file]


def _require_stock_parts(cfg: CfgNode) -> None:
    foreign_parts = [] if cfg.MODEL.DETECTOR == "FasterRCNN" else [cfg.MODEL.DETECTOR]
    builders = (
        modeling.BACKBONE_REGISTRY.get(cfg.MODEL.BACKBONE.NAME),
        modeling.ANCHOR_GENERATOR_REGISTRY.get(cfg.MODEL.ANCHOR_GENERATOR.NAME),
        modeling.RPN_HEAD_REGISTRY.get(cfg.MODEL.RPN.HEAD_NAME),
        modeling.ROI_BOX_HEAD_REGISTRY.get(cfg.MODEL.ROI_BOX_HEAD.NAME),
    )
    foreign_parts += [builder.__name__ for builder in builders if not builder.__module__.startswith("detectron2.")]
    if foreign_parts:
        raise UserError(f"Stock Detectron2 cannot build this run's {foreign_parts[0]}. Export it with --format onnx.")


def _stock_settings(cfg: CfgNode, weights_file: Path) -> dict[str, Any]:
    """Returns the config of the same detector in Detectron2's own classes, with nothing about data or training."""
    cfg = cfg.clone()
    crowding = Crowding.from_config(cfg)
    if crowding:  # stock Detectron2 cannot raise its caps for one image, so it always has the raised ones
        crowding.raised.store(cfg)
    model = _changed_keys(cfg.MODEL, get_cfg().MODEL)
    model.pop("ROI_MASK_HEAD", None)
    model |= {"META_ARCHITECTURE": "GeneralizedRCNN", "WEIGHTS": str(weights_file), "DEVICE": cfg.MODEL.DEVICE}
    model["PROPOSAL_GENERATOR"]["NAME"] = "RPN"
    model["ROI_HEADS"] |= {"NAME": "StandardROIHeads", "SCORE_THRESH_TEST": cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST}
    return {
        "VERSION": cfg.VERSION,
        "MODEL": model,
        "INPUT": {key: cfg.INPUT[key] for key in ("FORMAT", "MIN_SIZE_TEST", "MAX_SIZE_TEST")},
        "TEST": {"DETECTIONS_PER_IMAGE": cfg.TEST.DETECTIONS_PER_IMAGE},
    }


def _changed_keys(node: CfgNode, defaults: CfgNode) -> dict[str, Any]:
    """Returns the stock keys that differ from their defaults. Leaving out the rest suits every Detectron2 version."""
    changed: dict[str, Any] = {}
    for key, default in defaults.items():
        if isinstance(default, CfgNode):
            changed_below = _changed_keys(node[key], default)
            if changed_below:
                changed[key] = changed_below
        elif json.dumps(node[key]) != json.dumps(default):  # in JSON, tuples and lists are alike
            changed[key] = node[key]
    return changed
