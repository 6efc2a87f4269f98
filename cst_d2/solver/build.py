"""Builds the optimiser that a config names, with as few parameter groups as its settings allow."""

from collections import defaultdict
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d
from detectron2.solver import get_default_optimizer_params
from torch import Tensor, nn

from cst_d2.solver.muon import Muon

_PRETRAINED_STAGES = "backbone.bottom_up."
_OUTPUT_LAYERS = ("logits.", "class_probe.", "box_predictor.")


def build_optimizer(cfg: CfgNode, students: nn.Module) -> torch.optim.Optimizer:
    """Returns SOLVER.OPTIMIZER: fused SGD, fused AdamW or Muon.

    Args:
        cfg: The run's config.
        students: All networks to train. `StudentOptimizer` must have allocated their gradients.
    """
    solver = cfg.SOLVER
    groups = _parameter_groups(cfg, students)
    if solver.OPTIMIZER == "muon":
        return Muon(groups, solver.BASE_LR, solver.MOMENTUM)
    if solver.OPTIMIZER == "adamw":
        return torch.optim.AdamW(groups, solver.BASE_LR, fused=True)
    optimizer = torch.optim.SGD(groups, solver.BASE_LR, solver.MOMENTUM, nesterov=solver.NESTEROV, fused=True)
    for group in groups:
        for parameter in group["params"]:  # the fused kernel would leave these uninitialised if step 1 is skipped
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _parameter_groups(cfg: CfgNode, students: nn.Module) -> list[dict[str, Any]]:
    """Merges Detectron2's groups, of one parameter each, that have equal settings. A fused kernel steps a group."""
    solver = cfg.SOLVER
    uses_muon = solver.OPTIMIZER == "muon"
    names = {parameter: name for name, parameter in students.named_parameters()}
    frozen_norms = (module for module in students.modules() if isinstance(module, FrozenBatchNorm2d))
    norm_parameters = {parameter for module in frozen_norms for parameter in module.parameters()}
    stock_groups = get_default_optimizer_params(
        students,
        base_lr=solver.BASE_LR,
        weight_decay=solver.WEIGHT_DECAY,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )

    parameters_by_settings: dict[tuple[float, float, bool], list[Tensor]] = defaultdict(list)
    for stock_group in stock_groups:
        for parameter in stock_group["params"]:
            name = names[parameter]
            lr = stock_group["lr"] * (solver.BACKBONE_LR_FACTOR if _PRETRAINED_STAGES in name else 1.0)
            decay = solver.WEIGHT_DECAY_NORM if parameter in norm_parameters else stock_group["weight_decay"]
            is_hidden_weight = parameter.dim() > 1 and not any(layer in name for layer in _OUTPUT_LAYERS)
            parameters_by_settings[lr, decay, uses_muon and is_hidden_weight].append(_in_memory_order(parameter))

    groups = []
    for (lr, decay, is_for_muon), parameters in parameters_by_settings.items():
        group: dict[str, Any] = {"params": parameters, "lr": lr, "weight_decay": decay}
        if uses_muon:
            group["muon"] = is_for_muon
        groups.append(group)
    return groups


def _in_memory_order(parameter: Tensor) -> Tensor:
    """Returns a contiguous view of a channels-last kernel, with a like view of its gradient.

    The CPU's fused AdamW would copy any other gradient at each step.
    """
    if parameter.dim() != 4:
        return parameter
    assert parameter.grad is not None
    view = parameter.detach().permute(0, 2, 3, 1)
    view.grad = parameter.grad.permute(0, 2, 3, 1)
    return view
