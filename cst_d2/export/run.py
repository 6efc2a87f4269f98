"""Writes a run's teacher in forms that work without this package."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode, get_cfg

from cst_d2.checkpoint.weight_files import State
from cst_d2.export.onnx_graph import to_onnx
from cst_d2.inference.limits import Crowding
from cst_d2.inference.predictor import FUSED
from cst_d2.inference.run import Trained, TrainedRun, load_run
from cst_d2.modeling.build import build_detector
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import replacing, write_json, write_text

FORMATS = ("detectron2", "onnx")
logger = logging.getLogger(__name__)


def load_for_export(folder: Path, network: str | None) -> Trained:
    """As `load_run`, but with the best teacher where a fusion would be used without having been asked for."""
    run = load_run(folder, network)
    if isinstance(run, TrainedRun):
        if run.network == FUSED != network:
            run.choose(run.best_teacher)
            logger.info("`predict` fuses both teachers, but an export holds one network, so it takes the better one.")
        logger.info("Exporting %s, whose threshold is %.2f.", run.network, run.threshold)
    return run


def export_run(run: Trained, format: str, out: Path) -> list[Path]:
    """Write the teacher that `run.network` names to the new folder or ONNX file `out`. Returns the files written."""
    if format not in FORMATS:
        raise UserError(f"The format must be {' or '.join(FORMATS)}, not {format}.")
    if not isinstance(run, TrainedRun):
        raise UserError(f"An export holds one network, and {run.folder.path} is an ensemble. Name a member: --network.")
    if run.network == FUSED:
        raise UserError(f"An export holds one network, and {FUSED} is two. Choose teacher1 or teacher2.")
    if os.path.lexists(out) and not (format == "detectron2" and out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} already exists. Remove it, or export to another path.")
    model = run.cfg.MODEL
    if format == "detectron2" and (model.DETECTOR != "FasterRCNN" or model.BACKBONE.NAME == "build_pyramid"):
        part = model.DETECTOR if model.DETECTOR != "FasterRCNN" else "backbone"
        raise UserError(f"Stock Detectron2 cannot build this run's {part}. Export it with --format onnx.")
    teacher = run.teachers[run.networks.index(run.network)]
    state = {name: tensor.cpu().contiguous() for name, tensor in teacher.state_dict().items()}
    return (_write_onnx if format == "onnx" else _write_detectron2)(run, state, out)


def _changes(ours: CfgNode, defaults: CfgNode) -> dict[str, Any]:
    """The stock keys that differ from `defaults`. Leaving out the rest suits every version of Detectron2."""
    changes = {}
    for key, default in defaults.items():
        if not isinstance(default, CfgNode):
            if json.dumps(ours[key]) != json.dumps(default):  # tuples and lists are alike
                changes[key] = ours[key]
        elif below := _changes(ours[key], default):
            changes[key] = below
    return changes


def _stock_settings(cfg: CfgNode, *, weights: str, device: str) -> dict[str, Any]:
    """The same detector in Detectron2's own classes, and nothing about the run's data or training."""
    cfg, defaults = cfg.clone(), get_cfg()
    if crowding := Crowding.of(cfg):  # stock Detectron2 cannot raise its caps for one image, so it has the raised ones
        crowding.raised.store(cfg)
    model = _changes(cfg.MODEL, defaults.MODEL)
    model.pop("ROI_MASK_HEAD", None)
    model |= {"META_ARCHITECTURE": "GeneralizedRCNN", "WEIGHTS": weights, "DEVICE": device}
    model["PROPOSAL_GENERATOR"]["NAME"] = "RPN"
    model["ROI_HEADS"] |= {"NAME": "StandardROIHeads", "SCORE_THRESH_TEST": cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST}
    return {
        "VERSION": cfg.VERSION,
        "MODEL": model,
        "INPUT": {key: cfg.INPUT[key] for key in ("FORMAT", "MIN_SIZE_TEST", "MAX_SIZE_TEST")},
        "TEST": {"DETECTIONS_PER_IMAGE": cfg.TEST.DETECTIONS_PER_IMAGE},
    }


def _write_detectron2(run: TrainedRun, state: State, out: Path) -> list[Path]:
    weights, config, classes = out / "model.pth", out / "config.yaml", out / "classes.json"
    settings = _stock_settings(run.cfg, weights=str(weights.resolve()), device=run.cfg.MODEL.DEVICE)
    out.mkdir(parents=True, exist_ok=True)
    with replacing(weights) as file:
        torch.save({"model": state}, file)
    write_text(config, yaml.safe_dump(settings, default_flow_style=None))
    write_json(classes, {"classes": run.classes, "threshold": run.threshold})
    return [weights, config, classes]


def _write_onnx(run: TrainedRun, state: State, out: Path) -> list[Path]:
    detector = build_detector(run.cfg, fast=False)
    detector.load_state_dict(state)
    short, longest = run.cfg.INPUT.MIN_SIZE_TEST, run.cfg.INPUT.MAX_SIZE_TEST
    model = to_onnx(detector, run.cfg)
    about = {
        "classes": run.classes,
        "threshold": run.threshold,
        "channel_order": "RGB",
        "resize": {"in_graph": True, "filter": "bilinear", "short_side": short, "max_side": longest},
    }
    for key, value in about.items():
        model.metadata_props.add(key=key, value=value if isinstance(value, str) else json.dumps(value))
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        file.write(model.SerializeToString())
    return [out]
