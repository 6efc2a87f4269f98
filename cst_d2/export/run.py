"""`cst-d2 export`: chooses a run's network, checks that an export would be faithful, and writes it."""

import json
import logging
import os
from dataclasses import asdict
from pathlib import Path

from cst_d2.export.onnx_graph import to_onnx
from cst_d2.export.runner import require_runtime
from cst_d2.export.stock_detectron2 import write_detectron2
from cst_d2.inference.run import Trained, TrainedRun, load_run
from cst_d2.inference.run_tiles import trained_tile
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.meta_arch.dense import DenseDetector
from cst_d2.modeling.proposal_generator.rpn import SampledRPN
from cst_d2.modeling.roi_heads.roi_heads import WeightedROIHeads
from cst_d2.runs.folder import shown_name
from cst_d2.tiling.geometry import Tiling
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import replacing

logger = logging.getLogger(__name__)
FORMATS = ("detectron2", "onnx")
# Both formats have code of their own for these steps, so they would ignore a user's version of one.
_REPLACED_METHODS = {
    Detector: ("features", "detect", "segment"),
    DenseDetector: ("predict",),
    SampledRPN: ("forward", "propose", "_best_proposals"),
    WeightedROIHeads: ("forward", "embed", "detect", "select"),
}


def load_for_export(folder: Path, network: str | None, format: str = "onnx") -> Trained:
    """Loads the network to export: the named one, or else the one that `predict` uses.

    Detectron2's format holds one detector, so there the best single one stands in for a default that is a fusion.
    """
    run = load_run(folder, network)
    if isinstance(run, TrainedRun):
        if format == "detectron2" and network is None and len(run.detectors) > 1:
            logger.info("`predict` fuses two detectors, but this format holds one. ONNX holds both.")
            run.choose(run.best_single)
        logger.info("Exporting %s of %s.", shown_name(run.network, run.networks), run.folder.path)
    return run


def export_run(run: Trained, format: str, out: Path, *, batch: bool = False, int8: bool = False) -> list[Path]:
    """Writes a run's chosen network, and returns the files.

    Args:
        run: What `load_for_export` or `cst_d2.load` gave.
        format: `onnx` or `detectron2`.
        out: A new file for ONNX; a new or empty folder for Detectron2.
        batch: For ONNX, whether the graph takes several images of one size at once.
        int8: For ONNX, whether the weights have eight bits.
    """
    if format not in FORMATS:
        raise UserError(f"The format must be {' or '.join(FORMATS)}, not {format}.")
    if not isinstance(run, TrainedRun):
        raise UserError(f"An export holds one network, and {run.folder.path} is an ensemble. Name a member: --network.")
    if format == "detectron2" and batch:
        raise UserError("--batch is for --format onnx. Detectron2's models take batches anyway.")
    if format == "detectron2" and int8:
        raise UserError("--int8 is for --format onnx.")
    if int8:
        require_runtime("--int8")
    may_fill_out = format == "detectron2" and out.is_dir() and not any(out.iterdir())
    if os.path.lexists(out) and not may_fill_out:
        raise UserError(f"{out} already exists. Remove it, or export to another path.")
    _require_standard_steps(run.detectors[0])

    files = _write_onnx(run, out, batch, int8) if format == "onnx" else write_detectron2(run, out)
    _explain_tiles(run, format)
    return files


def _require_standard_steps(detector: Detector) -> None:
    """Refuses a model in which the user has overridden a step that an export replaces."""
    for module in detector.modules():
        for base_class, method_names in _REPLACED_METHODS.items():
            if not isinstance(module, base_class):
                continue
            for name in method_names:
                if not getattr(type(module), name).__module__.startswith(("cst_d2.", "detectron2.")):
                    raise UserError(
                        f"An export cannot follow your own {type(module).__name__}.{name}. "
                        "Use `cst-d2 predict` or `cst_d2.load` for this run."
                    )


def _write_onnx(run: TrainedRun, out: Path, batch: bool, int8: bool) -> list[Path]:
    traceable_detectors = []
    for detector in run.detectors:
        traceable = build_detector(run.cfg, fast=False)
        traceable.load_state_dict(detector.state_dict())
        traceable_detectors.append(traceable)
    model = to_onnx(traceable_detectors, run.cfg, batch=batch, int8=int8)

    tiling = Tiling.from_config(run.cfg)
    resize = {"in_graph": True, "filter": "bilinear", "short_side": tiling.short_side, "max_side": tiling.max_side}
    metadata = {
        "classes": json.dumps(run.classes),
        "threshold": json.dumps(run.threshold),
        "thresholds": json.dumps(run.thresholds.tolist()),
        "channel_order": "RGB",
        "resize": json.dumps(resize),
        "tiles": json.dumps(asdict(tiling)),
    }
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as stream:
        stream.write(model.SerializeToString())
    return [out]


def _explain_tiles(run: TrainedRun, format: str) -> None:
    """Says how to get what `predict` gives on images that need tiles."""
    largest_whole = Tiling.from_config(run.cfg).largest_whole_side
    if format == "onnx" and largest_whole:
        logger.info(
            "Images over %d pixels long may need tiles. Run the file with cst_d2.export.runner.OnnxDetector, which "
            "cuts them as `predict` does.",
            largest_whole,
        )
    if format == "detectron2":
        tile = trained_tile(run.cfg, run.folder)
        if tile:
            logger.warning(
                "The run was trained on tiles of %d pixels, and Detectron2 shrinks whatever it is given to the size "
                "of one. Give it windows of that size, or use --format onnx.",
                tile,
            )
