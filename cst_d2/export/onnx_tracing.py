"""Tracing a module into an ONNX graph, and tensor operations that survive it.

Tracing runs a module once and records its operators. That freezes every Python branch and number, so traced code
keeps sizes in tensors and never branches on the image. docs/export.md says why `torch.export` is not used.
"""

import io
import warnings
from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from cst_d2.utils.errors import UserError

OPSET = 16  # the first whose RoiAlign has Detectron2's half-pixel alignment


def trace(
    module: nn.Module, inputs: dict[str, Tensor], output_names: Sequence[str], free_axes: dict[str, list[str]]
) -> onnx.ModelProto:
    """Traces a module without printing anything.

    Args:
        module: It takes the inputs in their order, and returns a tuple of tensors.
        inputs: An example of each input, by its name in the graph.
        output_names: One for each tensor that the module returns.
        free_axes: For an input or an output, the names of its first axes, whose sizes may differ from the example's.
    """
    example_outputs: list[Tensor] = []
    module.register_forward_hook(lambda _module, _inputs, outputs: example_outputs.extend(outputs))
    # The exporter turns its log on before it traces, and on a failure would print the whole graph there.
    module.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False))
    buffer = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer warns of every assertion in Detectron2
        try:
            torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                buffer,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=list(output_names),
                dynamic_axes={name: dict(enumerate(axes)) for name, axes in free_axes.items()},
                opset_version=OPSET,
                dynamo=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause, _, _graph_excerpt = str(error).partition("[Caused by")
            raise UserError(f"This run's model uses an operator that ONNX lacks: {cause.strip()}") from error

    # The exporter cannot infer the shape of every output.
    model = onnx.load_from_string(buffer.getvalue())
    for output, example in zip(model.graph.output, example_outputs, strict=True):
        axes = free_axes.get(output.name, [])
        shape: list[str | int] = [*axes, *map(int, example.shape[len(axes) :])]
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, output.type.tensor_type.elem_type, shape))
    return model


def shape_of(tensor: Tensor) -> Tensor:
    """Returns a tensor's shape as a tensor."""
    return torch._shape_as_tensor(tensor)


def count_up(count: Tensor) -> Tensor:
    """Returns 0, 1, ... up to a `count` that is a tensor."""
    return torch.arange(count)  # type: ignore[call-overload]


def select(mask: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Returns the rows of each (N, ...) tensor at which the (N,) `mask` is true."""
    rows = mask.nonzero()[:, 0]
    return [tensor[rows] for tensor in tensors]


def clip(boxes: Tensor, extent: Tensor) -> Tensor:
    """Clips (N, 4) boxes to an image whose `extent` is its width, height, width and height."""
    return torch.minimum(boxes.clamp(min=0), extent)


def larger_than(boxes: Tensor, side: float) -> Tensor:
    """Says which of (N, 4) boxes are both wider and higher than `side`."""
    return (boxes[:, 2] - boxes[:, 0] > side) & (boxes[:, 3] - boxes[:, 1] > side)
