"""Builds the detector that a config names."""

import torch
from detectron2.config import CfgNode

from cst_d2.errors import UserError
from cst_d2.modeling import faster_rcnn  # noqa: F401  (registers itself)
from cst_d2.modeling.detector import DETECTOR_REGISTRY, Detector
from cst_d2.modeling.fast.convolution import speed_up_convolutions


def build_detector(cfg: CfgNode, seed: int = 0) -> Detector:
    """A detector on the CPU, its weights drawn from `seed`."""
    if cfg.MODEL.DETECTOR not in DETECTOR_REGISTRY:
        known = ", ".join(name for name, _ in DETECTOR_REGISTRY)
        raise UserError(f"MODEL.DETECTOR must be one of {known}, not {cfg.MODEL.DETECTOR}.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            detector = DETECTOR_REGISTRY.get(cfg.MODEL.DETECTOR)(cfg)
        except (AssertionError, KeyError) as error:  # how Detectron2's builders refuse a setting
            raise UserError(f"The MODEL settings do not make a detector: {error}") from error
    speed_up_convolutions(detector)
    return detector
