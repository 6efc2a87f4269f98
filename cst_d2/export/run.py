"""Writes a run's network in forms that work without this package."""

import json
import logging
import os
from itertools import product
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2 import modeling
from detectron2.config import CfgNode, get_cfg

from cst_d2.export.onnx_graph import to_onnx
from cst_d2.inference.limits import Crowding
from cst_d2.inference.run import Trained, TrainedRun, load_run
from cst_d2.inference.tiles import trained_tile
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.meta_arch.dense import DenseDetector
from cst_d2.modeling.proposal_generator.rpn import SampledRPN
from cst_d2.modeling.roi_heads.roi_heads import WeightedROIHeads
from cst_d2.runs.weight_files import State
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import replacing, write_json, write_text

FORMATS = ("detectron2", "onnx")
_REPLACED_METHODS = {  # both formats have code of their own for these steps
    Detector: ("features", "detect", "segment"),
    DenseDetector: ("predict",),
    SampledRPN: ("propose", "_best_proposals"),
    WeightedROIHeads: ("embed", "detect", "select"),
}
logger = logging.getLogger(__name__)


def load_for_export(folder: Path, network: str | None, format: str = "onnx") -> Trained:
    """As `load_run`. Detectron2's format holds one detector, so there the best one stands in for a default fusion."""
    run = load_run(folder, network)
    if isinstance(run, TrainedRun):
        if format == "detectron2" and network is None and len(run.detectors) > 1:
            logger.info("`predict` fuses two detectors, but this format holds one. ONNX holds both.")
            run.choose(run.best_single)
        logger.info("Exporting %s, whose threshold is %.2f.", run.network, run.threshold)
    return run


def export_run(run: Trained, format: str, out: Path, *, batch: bool = False) -> list[Path]:
    """Write `run.network` to the new folder or ONNX file `out`, which with `batch` takes several images at once.

    Returns the files written.
    """
    if format not in FORMATS:
        raise UserError(f"The format must be {' or '.join(FORMATS)}, not {format}.")
    if not isinstance(run, TrainedRun):
        raise UserError(f"An export holds one network, and {run.folder.path} is an ensemble. Name a member: --network.")
    if format == "detectron2" and batch:
        raise UserError("--batch is for --format onnx. Detectron2's models take batches anyway.")
    if format == "detectron2" and len(run.detectors) > 1:
        raise UserError(f"This format holds one detector, and {run.network} is two. Name a teacher, or use onnx.")
    if os.path.lexists(out) and not (format == "detectron2" and out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} already exists. Remove it, or export to another path.")
    _require_exportable(run.detectors[0], run.cfg, format)
    if tile := trained_tile(run.cfg, run.folder):
        logger.warning(
            "The run was trained on tiles of %d pixels, and an export shrinks whatever it is given to the size of one. "
            "Give it windows of that size, or use `cst-d2 predict`.",
            tile,
        )
    states = [{name: tensor.cpu().contiguous() for name, tensor in each.state_dict().items()} for each in run.detectors]
    return _write_onnx(run, states, out, batch) if format == "onnx" else _write_detectron2(run, states[0], out)


def _require_exportable(teacher: Detector, cfg: CfgNode, format: str) -> None:
    """Refuses a model whose export would not give its detections, or could not be loaded."""
    for module, (kind, names) in product(teacher.modules(), _REPLACED_METHODS.items()):
        for name in names if isinstance(module, kind) else ():
            if not getattr(type(module), name).__module__.startswith("cst_d2."):
                raise UserError(
                    f"An export cannot follow your own {type(module).__name__}.{name}. "
                    "Use `cst-d2 predict` or `cst_d2.load` for this run."
                )
    if format == "detectron2":
        model = cfg.MODEL
        builders = (
            modeling.BACKBONE_REGISTRY.get(model.BACKBONE.NAME),
            modeling.ANCHOR_GENERATOR_REGISTRY.get(model.ANCHOR_GENERATOR.NAME),
            modeling.RPN_HEAD_REGISTRY.get(model.RPN.HEAD_NAME),
            modeling.ROI_BOX_HEAD_REGISTRY.get(model.ROI_BOX_HEAD.NAME),
        )
        parts = [model.DETECTOR] * (model.DETECTOR != "FasterRCNN")
        if parts := parts + [each.__name__ for each in builders if not each.__module__.startswith("detectron2.")]:
            raise UserError(f"Stock Detectron2 cannot build this run's {parts[0]}. Export it with --format onnx.")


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


def _write_onnx(run: TrainedRun, states: list[State], out: Path, batch: bool) -> list[Path]:
    detectors = [build_detector(run.cfg, fast=False) for _ in states]
    for detector, state in zip(detectors, states, strict=True):
        detector.load_state_dict(state)
    short, longest = run.cfg.INPUT.MIN_SIZE_TEST, run.cfg.INPUT.MAX_SIZE_TEST
    model = to_onnx(detectors, run.cfg, batch=batch)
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
