"""Builds the detector that a config names. Importing this module registers every detector, head and backbone."""

import torch
from detectron2.config import CfgNode

from cst_d2.modeling.detector import DETECTOR_REGISTRY, Detector
from cst_d2.modeling.kernels.convolution import speed_up_convolutions
from cst_d2.modeling.kernels.deformable import use_portable_kernels
from cst_d2.modeling.meta_arch import cascade, faster_rcnn, gfl, light_gfl, tood  # noqa: F401
from cst_d2.utils.errors import UserError

_HOW_TO_IMPORT = "If it is your own, import the file that registers it first: `cst-d2 --import FILE.py COMMAND ...`."


def build_detector(cfg: CfgNode, seed: int = 0, *, fast: bool = True) -> Detector:
    """Builds MODEL.DETECTOR on the CPU, with random weights.

    Args:
        cfg: Describes the detector.
        seed: Decides the weights. PyTorch's global random state is left as it is.
        fast: Whether to use the faster convolutions of `kernels`. They cannot be traced, so an export turns them off.

    Raises:
        UserError: If the config's settings do not make a detector.
    """
    name = cfg.MODEL.DETECTOR
    if name not in DETECTOR_REGISTRY:
        known_names = ", ".join(known_name for known_name, _ in DETECTOR_REGISTRY)
        raise UserError(f"MODEL.DETECTOR must be one of {known_names}, not {name}. {_HOW_TO_IMPORT}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            detector = DETECTOR_REGISTRY.get(name)(cfg)
        except (AssertionError, KeyError) as error:  # this is how Detectron2's builders refuse a setting
            cause = f"{error.args[0]} {_HOW_TO_IMPORT}" if "registry" in str(error) else error
            raise UserError(f"The MODEL settings do not make a detector: {cause}") from error
    if cfg.MODEL.MASK_ON and not detector.has_masks:
        raise UserError(f"MODEL.MASK_ON must be False: {name} has no mask head, as CascadeRCNN has.")
    use_portable_kernels(detector)
    if fast:
        speed_up_convolutions(detector)
    return detector
