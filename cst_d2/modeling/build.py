"""Builds the detector that a config names."""

import torch
from detectron2.config import CfgNode

from cst_d2.modeling.detector import DETECTOR_REGISTRY, Detector
from cst_d2.modeling.kernels.convolution import speed_up_convolutions
from cst_d2.modeling.kernels.deformable import use_portable_kernels
from cst_d2.modeling.meta_arch import cascade, faster_rcnn, gfl, light_gfl, tood  # noqa: F401  (these imports register what a config may name)
from cst_d2.utils.errors import UserError

_IF_OWN = "If it is your own, import the file that registers it first: `cst-d2 --import FILE.py COMMAND ...`."


def build_detector(cfg: CfgNode, seed: int = 0, *, fast: bool = True) -> Detector:
    """MODEL.DETECTOR on the CPU, with random weights from `seed`. `fast=False` keeps it traceable, for export."""
    if cfg.MODEL.DETECTOR not in DETECTOR_REGISTRY:
        known = ", ".join(name for name, _ in DETECTOR_REGISTRY)
        raise UserError(f"MODEL.DETECTOR must be one of {known}, not {cfg.MODEL.DETECTOR}. {_IF_OWN}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            detector = DETECTOR_REGISTRY.get(cfg.MODEL.DETECTOR)(cfg)
        except (AssertionError, KeyError) as error:  # how Detectron2's builders refuse a setting
            cause = f"{error.args[0]} {_IF_OWN}" if "registry" in str(error) else error
            raise UserError(f"The MODEL settings do not make a detector: {cause}") from error
    if cfg.MODEL.MASK_ON and not detector.has_masks:
        raise UserError(f"MODEL.MASK_ON must be False: {cfg.MODEL.DETECTOR} has no mask head, as CascadeRCNN has.")
    use_portable_kernels(detector)
    if fast:
        speed_up_convolutions(detector)
    return detector
