"""From the gradients of a step's micro-batches, on all processes, to new weights for the students."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import build_lr_scheduler
from detectron2.utils import comm
from torch import Tensor, distributed, nn

from cst_d2.solver.build import build_optimizer
from cst_d2.solver.precision import Precision
from cst_d2.utils.errors import UserError

_TO_MEMORY_ORDER, _TO_WEIGHT_ORDER = (0, 2, 3, 1), (0, 3, 1, 2)  # of the axes of a channels-last kernel


class StudentOptimizer:
    """Accumulates the gradients of any number of networks, sums them over the processes, and applies them.

    It takes the place of `DistributedDataParallel`, and makes one all-reduce for each network, however many backward
    passes an update has. It also applies the schedule, the clipping and fp16's loss scale.

    Args:
        cfg: The run's config.
        students: The networks to train.
        build: Returns PyTorch's optimiser, once the gradients are allocated. By default it is `build_optimizer`'s.

    Attributes:
        skipped: A scalar on the device: the updates left out because their gradient was not finite.
        skipped_in_a_row: The same, since the last update that was applied.
    """

    def __init__(
        self, cfg: CfgNode, students: Iterable[nn.Module], build: Callable[[], torch.optim.Optimizer] | None = None
    ) -> None:
        networks = nn.ModuleList(students)
        self._flat_gradients = {student: _allocate_flat_gradient(student) for student in networks}
        self._accumulators = [(weight, weight.grad) for weight in networks.parameters() if weight.grad is not None]
        self._reduced_students: set[nn.Module] = set()  # whose all-reduce this update has started
        self._running_all_reduces: list[Any] = []

        self.precision = Precision.from_config(cfg)
        self.optimizer = build() if build else build_optimizer(cfg, networks)
        self.scheduler = build_lr_scheduler(cfg, self.optimizer)
        self._base_lr = cfg.SOLVER.BASE_LR
        self._clipping = cfg.SOLVER.CLIP_GRADIENTS

        device = self.precision.device
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision.dtype is torch.float16)
        self.skipped = torch.zeros((), device=device)
        self.skipped_in_a_row = torch.zeros((), device=device)
        self._step_loss = torch.zeros((), device=device)  # kept only in fp16

    @property
    def lr(self) -> float:
        """The present learning rate of the weights that have no factor on SOLVER.BASE_LR, or else the nearest."""
        return min(self.optimizer.param_groups, key=lambda group: abs(group["initial_lr"] - self._base_lr))["lr"]

    def backward(self, loss: Tensor) -> None:
        """Adds the gradients of the scalar `loss` to those of the update."""
        # Autograd would launch one addition for each weight. So it is given none to add to, and one call adds them all.
        for weight, _ in self._accumulators:
            weight.grad = None
        with torch.autocast(self.precision.device.type, enabled=False):
            self.scaler.scale(loss).backward()
        accumulators, new_gradients = [], []
        for weight, accumulator in self._accumulators:
            if weight.grad is not None:
                accumulators.append(accumulator)
                new_gradients.append(weight.grad)
            weight.grad = accumulator
        if accumulators:
            torch._foreach_add_(accumulators, new_gradients)
        if self.scaler.is_enabled():
            self._step_loss += loss.detach()

    def start_all_reduce(self, student: nn.Module) -> None:
        """Starts to sum one network's finished gradient over the processes, while other work goes on.

        Every process must name the networks in the same order. It is a sum, since each loss is weighted by its share.
        """
        if comm.get_world_size() > 1 and student not in self._reduced_students:
            self._reduced_students.add(student)
            self._running_all_reduces.append(distributed.all_reduce(self._flat_gradients[student], async_op=True))

    def finish_all_reduce(self) -> None:
        """Returns once every network's gradient is summed over the processes."""
        for student in self._flat_gradients:
            self.start_all_reduce(student)
        while self._running_all_reduces:
            self._running_all_reduces.pop().wait()

    def step(self, steps_done: int) -> None:
        """Applies and clears the gradients. If any is not finite, on any process, all processes keep their weights.

        Args:
            steps_done: The number of steps before this one, from which alone the learning rate follows.
        """
        self.finish_all_reduce()
        self._reduced_students.clear()
        gradients = list(self._flat_gradients.values())
        self.scaler.unscale_(self.optimizer)
        norms = torch.stack([torch.linalg.vector_norm(gradient, self._clipping.NORM_TYPE) for gradient in gradients])
        if self._clipping.ENABLED:
            factors = (self._clipping.CLIP_VALUE / (norms + 1e-6)).clamp(max=1)
            torch._foreach_mul_(gradients, list(factors))

        self.scheduler.last_epoch = steps_done
        for group, lr in zip(self.optimizer.param_groups, self.scheduler.get_lr(), strict=True):
            group["lr"] = lr
        failed = (~norms.isfinite().all()).float()
        if all(group.get("fused") for group in self.optimizer.param_groups):
            # A fused step reads this flag on the device, so there is no need to wait for it.
            self.optimizer.found_inf = failed  # type: ignore[attr-defined]
            self.optimizer.step()
        elif not failed:
            self.optimizer.step()
        self._count_failure(failed)
        self.scaler.update()
        torch._foreach_zero_(gradients)

    def _count_failure(self, failed: Tensor) -> None:
        """Counts a skipped update, unless the loss scaler caused it. That finds its scale by overflowing at times."""
        diverged = failed
        if self.scaler.is_enabled():
            if comm.get_world_size() > 1:
                distributed.all_reduce(self._step_loss)
            scale = self.scaler.scale(torch.ones_like(failed))  # `get_scale` would wait for the device
            is_overflow = self._step_loss.isfinite() & (scale > 1)
            diverged = failed * ~is_overflow
            self._step_loss.zero_()
        self.skipped += diverged
        self.skipped_in_a_row.add_(diverged).mul_(failed)

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint holds of it. The moments have the shapes of their weights."""
        optimizer = _permute_moments(self.optimizer.state_dict(), _TO_WEIGHT_ORDER)
        return {"optimizer": optimizer, "scaler": self.scaler.state_dict(), "skipped": self.skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` gave. Settings such as momentum and weight decay stay those of the config.

        Raises:
            UserError: If the config groups the weights otherwise, since the moments are stored by position.
        """
        groups = self.optimizer.state_dict()["param_groups"]
        stored_groups = state["optimizer"]["param_groups"]
        if [group["params"] for group in groups] != [group["params"] for group in stored_groups]:
            raise UserError(
                "The run cannot be resumed with these SOLVER.BACKBONE_LR_FACTOR, BIAS_LR_FACTOR and WEIGHT_DECAY keys: "
                "they group the weights otherwise than at its start."
            )
        stored = _permute_moments(state["optimizer"], _TO_MEMORY_ORDER)
        self.optimizer.load_state_dict(stored | {"param_groups": groups})
        if state["scaler"]:  # empty if it was saved on hardware that needs none
            self.scaler.load_state_dict(state["scaler"])
        self.skipped.copy_(state["skipped"])


def _allocate_flat_gradient(student: nn.Module) -> Tensor:
    """Makes every gradient of `student` a view of one buffer, and returns that.

    A layer that no micro-batch has reached then has zeros, not None, and all processes reduce the same tensor.
    """
    weights = [weight for weight in student.parameters() if weight.requires_grad]
    sizes = [weight.numel() for weight in weights]
    flat_gradient = weights[0].new_zeros(sum(sizes))
    for weight, part in zip(weights, flat_gradient.split(sizes), strict=True):
        weight.grad = part.as_strided(weight.shape, weight.stride())
    return flat_gradient


def _permute_moments(state: dict[str, Any], axes: tuple[int, ...]) -> dict[str, Any]:
    """Returns an optimiser's state with the axes of its kernels' moments in another order."""

    def permuted(value: Any) -> Any:
        return value.permute(axes) if isinstance(value, Tensor) and value.dim() == 4 else value

    moments = {}
    for position, weight_state in state["state"].items():
        moments[position] = {name: permuted(value) for name, value in weight_state.items()}
    return state | {"state": moments}
