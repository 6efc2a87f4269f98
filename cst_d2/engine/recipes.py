"""Chooses between the two ways to train. The trainer sees only the `Recipe` that comes of it."""

import torch
from detectron2.config import CfgNode

from cst_d2.config.recipe import uses_cached_views
from cst_d2.data.splits import TrainingData
from cst_d2.inference.encoding import Encoder
from cst_d2.semisup.cached.recipe import CachedRecipe
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.semisup.recipe import OnlineRecipe, Recipe
from cst_d2.solver.precision import Precision
from cst_d2.structures.features import Features
from cst_d2.utils.devices import to_device


def build_recipe(cfg: CfgNode, model: CycleSelfTraining, data: TrainingData, precision: Precision) -> Recipe:
    """Returns the paper's online recipe, or the cached one if `cfg` gives INPUT.CACHE any room."""
    if not uses_cached_views(cfg):
        return OnlineRecipe(cfg, model, data)

    device = precision.device
    encoder = Encoder(device, amp=cfg.SOLVER.AMP.ENABLED, eight_bits=cfg.MODEL.BACKBONE.EIGHT_BITS)

    def encode(images: list[torch.Tensor]) -> Features:
        """Runs the frozen part with the kernels of inference, also within a step's autocast."""
        with torch.autocast(device.type, enabled=False), encoder.kernels:
            return model.students[0].run_stem([to_device(image, device) for image in images])

    return CachedRecipe(cfg, model, data, encode, precision.dtype, precision.autocast)
