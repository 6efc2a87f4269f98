"""From the gradients of a step's micro-batches, on all processes, to new weights for the students."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d
from detectron2.solver import build_lr_scheduler, get_default_optimizer_params
from detectron2.utils import comm
from torch import Tensor, distributed, nn

from cst_d2.modeling.precision import reduced_dtype
from cst_d2.runs.weight_files import BACKBONE
from cst_d2.solver.muon import Muon
from cst_d2.utils.errors import UserError


def _flat_gradient(student: nn.Module) -> Tensor:
    """Make every gradient a view of one buffer. A layer that a micro-batch did not reach then has zeros, not None."""
    parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
    sizes = [parameter.numel() for parameter in parameters]
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, part in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = part.as_strided(parameter.shape, parameter.stride())
    return flat


def _in_memory_order(parameter: Tensor) -> Tensor:
    """A contiguous view of a weight and its gradient. The CPU's fused AdamW copies any other gradient at each step."""
    if parameter.dim() != 4:
        return parameter
    view = parameter.detach().permute(0, 2, 3, 1)
    view.grad = parameter.grad.permute(0, 2, 3, 1)  # type: ignore[union-attr]
    return view


def _permuted(state: dict[str, Any], *order: int) -> dict[str, Any]:
    """An optimiser's state with the axes of its convolutions' moments in another order."""
    moments = {
        index: {name: each.permute(order) if getattr(each, "ndim", 0) == 4 else each for name, each in own.items()}
        for index, own in state["state"].items()
    }
    return state | {"state": moments}


def _hidden_weights(students: nn.Module) -> set[int]:
    """The ids of the matrices and kernels, less those that give a detector's outputs."""
    outputs = ("logits.", "class_probe.", "box_predictor.")
    named = students.named_parameters()
    return {id(each) for name, each in named if each.dim() > 1 and not any(part in name for part in outputs)}


def build_optimizer(cfg: CfgNode, students: nn.Module) -> torch.optim.Optimizer:
    """Fused SGD, fused AdamW or Muon, for students whose gradients `StudentOptimizer` has allocated."""
    solver = cfg.SOLVER
    pretrained = {id(parameter) for name, parameter in students.named_parameters() if BACKBONE in name}
    decays = solver.WEIGHT_DECAY, solver.WEIGHT_DECAY_NORM
    norms = {
        id(p) for module in students.modules() if isinstance(module, FrozenBatchNorm2d) for p in module.parameters()
    }
    hidden = _hidden_weights(students) if solver.OPTIMIZER == "muon" else set()
    # Detectron2 0.6 makes a group of each parameter, which defeats the fused kernel.
    groups: dict[tuple[float, float, bool], list[Tensor]] = defaultdict(list)
    for group in get_default_optimizer_params(
        students, solver.BASE_LR, *decays, solver.BIAS_LR_FACTOR, solver.WEIGHT_DECAY_BIAS
    ):
        for parameter in group["params"]:
            factor = solver.BACKBONE_LR_FACTOR if id(parameter) in pretrained else 1.0
            decay = solver.WEIGHT_DECAY_NORM if id(parameter) in norms else group["weight_decay"]
            groups[group["lr"] * factor, decay, id(parameter) in hidden].append(_in_memory_order(parameter))
    merged = [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay, _), members in groups.items()]
    if solver.OPTIMIZER == "muon":
        marked = [group | {"muon": is_hidden} for group, (*_, is_hidden) in zip(merged, groups, strict=True)]
        dtype = reduced_dtype(torch.device(cfg.MODEL.DEVICE)) if solver.AMP.ENABLED else None
        return Muon(marked, solver.BASE_LR, solver.MOMENTUM, dtype if dtype is torch.bfloat16 else None)
    if solver.OPTIMIZER == "adamw":
        return torch.optim.AdamW(merged, solver.BASE_LR, fused=True)
    optimizer = torch.optim.SGD(merged, solver.BASE_LR, solver.MOMENTUM, nesterov=solver.NESTEROV, fused=True)
    for members in groups.values():
        for parameter in members:  # the fused kernel would leave these uninitialised if the first step is skipped
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


class StudentOptimizer:
    """Steps any number of networks. It makes one all-reduce for each, however many micro-batches an update has."""

    def __init__(
        self, cfg: CfgNode, students: Sequence[nn.Module], build: Callable[[], torch.optim.Optimizer] | None = None
    ) -> None:
        self._gradients = [_flat_gradient(student) for student in students]
        self._students = list(students)
        self._sums = [(each, each.grad) for each in nn.ModuleList(students).parameters() if each.grad is not None]
        self._all_reduces: dict[nn.Module, Any] = {}  # that this update has started
        self._device = self._gradients[0].device
        self.dtype = reduced_dtype(self._device) if cfg.SOLVER.AMP.ENABLED else None
        self.optimizer = build() if build else build_optimizer(cfg, nn.ModuleList(students))
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=self.dtype is torch.float16)
        self._base_lr = cfg.SOLVER.BASE_LR
        self.scheduler = build_lr_scheduler(cfg, self.optimizer)
        clip = cfg.SOLVER.CLIP_GRADIENTS
        self._max_norm: float | None = clip.CLIP_VALUE if clip.ENABLED else None
        self._norm_type: float = clip.NORM_TYPE
        self.skipped = torch.zeros((), device=self._device)  # updates left out for a non-finite gradient
        self.skipped_in_a_row = torch.zeros((), device=self._device)
        self._loss = torch.zeros((), device=self._device)  # of this step, in fp16 training

    @property
    def lr(self) -> float:
        """The present learning rate of the weights that have no factor on SOLVER.BASE_LR, or else the nearest."""
        return min(self.optimizer.param_groups, key=lambda group: abs(group["initial_lr"] - self._base_lr))["lr"]

    def autocast(self) -> torch.autocast:
        # Its cache would hand a weight that was first cast without a gradient to a call that needs one.
        return torch.autocast(self._device.type, self.dtype, enabled=self.dtype is not None, cache_enabled=False)

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of `loss` to the update's, all in one call. Autograd would launch one for each weight."""
        for parameter, _ in self._sums:
            parameter.grad = None
        with torch.autocast(self._device.type, enabled=False):
            self.scaler.scale(loss).backward()
        if reached := [(total, parameter.grad) for parameter, total in self._sums if parameter.grad is not None]:
            torch._foreach_add_(*zip(*reached, strict=True))
        for parameter, total in self._sums:
            parameter.grad = total
        if self.scaler.is_enabled():
            self._loss += loss.detach()

    def start_all_reduce(self, student: nn.Module) -> None:
        """Start summing a network's finished gradient over the processes, while the next network's is computed.

        Every process must name the networks in the same order. `step` does it for those that were not named.
        """
        if comm.get_world_size() > 1 and student not in self._all_reduces:
            gradient = self._gradients[self._students.index(student)]  # each loss was already weighted by its share
            self._all_reduces[student] = distributed.all_reduce(gradient, async_op=True)

    def step(self, step: int) -> None:
        """Apply and clear the gradients. If any is not finite, on any process, all processes keep their weights."""
        for student in self._students:
            self.start_all_reduce(student)
        if self._all_reduces and self.scaler.is_enabled():
            distributed.all_reduce(self._loss)
        while self._all_reduces:
            self._all_reduces.popitem()[1].wait()
        self.scaler.unscale_(self.optimizer)
        norms = torch.stack([torch.linalg.vector_norm(gradient, self._norm_type) for gradient in self._gradients])
        if self._max_norm is not None:
            torch._foreach_mul_(self._gradients, list((self._max_norm / (norms + 1e-6)).clamp(max=1)))

        self.scheduler.last_epoch = step  # the learning rate follows from the step alone
        for group, lr in zip(self.optimizer.param_groups, self.scheduler.get_lr(), strict=True):
            group["lr"] = lr
        failed = (~norms.isfinite().all()).float()
        if all(group.get("fused") for group in self.optimizer.param_groups):  # no need to wait for the device
            self.optimizer.found_inf = failed  # type: ignore[attr-defined]  # makes a fused step do nothing
            self.optimizer.step()
        elif not failed:
            self.optimizer.step()
        counted = failed
        if self.scaler.is_enabled():  # it finds its scale by overflowing now and then, which is no divergence
            routine = self._loss.isfinite() & (self.scaler.scale(torch.ones_like(failed)) > 1)
            counted = failed * ~routine
            self._loss.zero_()
        self.scaler.update()
        self.skipped += counted
        self.skipped_in_a_row.add_(counted).mul_(failed)
        torch._foreach_zero_(self._gradients)

    def state_dict(self) -> dict[str, Any]:
        optimizer = _permuted(self.optimizer.state_dict(), 0, 3, 1, 2)  # moments have the shapes of their weights
        return {"optimizer": optimizer, "scaler": self.scaler.state_dict(), "skipped": self.skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        settings = self.optimizer.state_dict()["param_groups"]  # momentum and decay are the config's
        if [group["params"] for group in settings] != [group["params"] for group in state["optimizer"]["param_groups"]]:
            raise UserError(  # the moments are stored by position
                "The run cannot be resumed with these SOLVER.BACKBONE_LR_FACTOR, BIAS_LR_FACTOR and WEIGHT_DECAY keys: "
                "they group the weights otherwise than at its start."
            )
        self.optimizer.load_state_dict(_permuted(state["optimizer"], 0, 2, 3, 1) | {"param_groups": settings})
        if state["scaler"]:  # empty if it was saved on hardware that needs none
            self.scaler.load_state_dict(state["scaler"])
        self.skipped.copy_(state["skipped"])
