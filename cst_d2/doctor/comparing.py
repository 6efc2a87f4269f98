"""Measures how far a device's results lie from the CPU's, and takes away the reasons why they may rightly differ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass, replace
from typing import Any
from unittest import mock

import torch
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cst_d2.doctor.checks import Verdict
from cst_d2.modeling.meta_arch.dense import DenseDetector
from cst_d2.modeling.roi_heads.roi_heads import WeightedROIHeads

_RANDOM_FUNCTIONS = (torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.multinomial, F.dropout)
# The methods that choose what a loss is taken on. Their first argument is what the network has predicted.
_CHOOSING_METHODS = {WeightedROIHeads: "sample", DenseDetector: "cell_targets"}


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns ‖actual − expected‖ / ‖expected‖, where each list of tensors counts as one long vector."""
    actual_values = torch.cat([tensor.detach().cpu().float().flatten() for tensor in actual])
    expected_values = torch.cat([tensor.detach().flatten() for tensor in expected])
    return float((actual_values - expected_values).norm() / expected_values.norm())


def judge(errors: Mapping[str, float], limits: Mapping[str, float]) -> Verdict:
    """Passes if every named error is within its limit, which NaN never is. The detail gives each with its limit."""
    is_within = {name: error <= limits[name] for name, error in errors.items()}
    parts = [
        f"{name} {error:.1e} ({'limit' if is_within[name] else 'OVER the limit of'} {limits[name]:g})"
        for name, error in errors.items()
    ]
    return all(is_within.values()), f"error in {', '.join(parts)}."


@contextmanager
def stock_kernels() -> Iterator[None]:
    """Within this block, detectors are built and run with the stock convolution, ROIAlign and RPN head."""

    def stock_pool(pooler: nn.Module, maps: list[Tensor], boxes: list[Tensor]) -> Tensor:
        return pooler(maps, [Boxes(image_boxes) for image_boxes in boxes])

    replacements: dict[str, Callable[..., Any]] = {
        "build.speed_up_convolutions": lambda model: model.to(memory_format=torch.channels_last),
        "roi_heads.roi_heads.pool": stock_pool,
        "meta_arch.cascade.pool": stock_pool,
        "proposal_generator.rpn.runs_on_patches": lambda head: False,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(f"cst_d2.modeling.{name}", replacement))
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Within this block a GPU computes fp32 in full. By default its convolutions keep only 10 bits of each factor."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    earlier = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = earlier


class DrawingOnCpu(TorchFunctionMode):
    """A block in which the detectors' random numbers come from the CPU's generator, and are then sent to `device`.

    A GPU has a generator of its own, which gives other numbers for the same seed.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _RANDOM_FUNCTIONS:
            return function(*args, **kwargs)
        options = {name: value for name, value in kwargs.items() if name != "device"}
        return function(*_moved(args, torch.device("cpu")), **options).to(self._device)


class SameChoices:
    """Makes every step choose its boxes and cells from the predictions of the first step.

    Top-k, NMS and the assigners turn the smallest rounding error into another set of boxes, and so into another loss.
    A later step still runs all of them, but its samplers and assigners are handed the first step's predictions.
    """

    def __init__(self) -> None:
        self._predictions: list[Any] = []  # one for each call of a choosing method in a step

    @contextmanager
    def step(self, detector: nn.Module, device: torch.device) -> Iterator[None]:
        """Returns a block in which to take the losses of `detector`, which is on `device`, once."""
        calls = 0

        def choosing_alike(choose: Callable[..., Any]) -> Callable[..., Any]:
            def call(predictions: Any, *arguments: Any) -> Any:
                nonlocal calls
                if calls == len(self._predictions):
                    self._predictions.append(predictions)
                calls += 1
                return choose(_moved(self._predictions[calls - 1], device), *arguments)

            return call

        with ExitStack() as stack:
            for module in detector.modules():
                for kind, name in _CHOOSING_METHODS.items():
                    if isinstance(module, kind):
                        stack.enter_context(mock.patch.object(module, name, choosing_alike(getattr(module, name))))
            yield


def _moved(value: Any, device: torch.device) -> Any:
    """Returns a tensor, or a list, tuple or dataclass that holds tensors, on `device` and without gradients."""
    if isinstance(value, Tensor):
        return value.detach().to(device)
    if isinstance(value, list | tuple):
        return type(value)([_moved(item, device) for item in value])
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: _moved(item, device) for name, item in vars(value).items()})
    return value
