"""Makes an ONNX graph small and quick: its weights are stored in eight bits, and a transformer computes in them too."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_FEWEST_VALUES = 4096  # of a weight that is worth rounding
_WEIGHT_RANKS = (2, 4)  # those of linear layers and of convolutions


def to_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a graph with the same inputs and outputs, a good quarter of the size, and only standard operators.

    The products of tokens with a matrix run in eight bits, with a scale that is found anew for each input. So no
    images are needed for calibration. Convolutions stay in float32, because they would be slower that way.
    """
    weights = {
        weight.name: weight
        for weight in model.graph.initializer
        if weight.data_type == TensorProto.FLOAT
        and len(weight.dims) in _WEIGHT_RANKS
        and np.prod(weight.dims) >= _FEWEST_VALUES
    }
    products = [node for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    matrix_names = {node.input[1] for node in products}
    product_names = [node.name for node in products]
    for name, weight in weights.items():
        if name not in matrix_names:
            _store_in_int8(model.graph, weight)
    return _compute_in_int8(model, product_names) if product_names else model


def _store_in_int8(graph: onnx.GraphProto, weight: TensorProto) -> None:
    """Replaces a weight by whole numbers times a scale for each output channel. A runtime folds that when it loads."""
    name = weight.name
    values = numpy_helper.to_array(weight)
    largest = np.abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True)
    scales = np.maximum(largest / 127, np.finfo(np.float32).tiny)
    weight.CopyFrom(numpy_helper.from_array(np.round(values / scales).astype(np.int8), f"{name}.int8"))
    graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scales"))
    # ONNX Runtime would not fold a DequantizeLinear, but run it for every image.
    graph.node.insert(0, helper.make_node("Cast", [f"{name}.int8"], [f"{name}.whole"], to=TensorProto.FLOAT))
    graph.node.insert(1, helper.make_node("Mul", [f"{name}.whole", f"{name}.scales"], [name]))


def _compute_in_int8(model: onnx.ModelProto, product_names: list[str]) -> onnx.ModelProto:
    """Applies ONNX Runtime's dynamic quantiser to the named MatMul nodes."""
    from onnxruntime import quantization  # an optional dependency

    _separate_gemm_weights(model.graph)
    # The quantiser logs to the root logger, which would give itself a handler for the rest of the process.
    silencer = logging.NullHandler()
    logging.root.addHandler(silencer)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "int8.onnx")
            quantization.quantize_dynamic(
                model,
                file,
                op_types_to_quantize=["MatMul"],
                nodes_to_quantize=product_names,
                per_channel=True,
                reduce_range=True,  # on a CPU without VNNI, sums of products with all eight bits would saturate
            )
            return onnx.load(file)
    finally:
        logging.root.removeHandler(silencer)


def _separate_gemm_weights(graph: onnx.GraphProto) -> None:
    """Gives each Gemm its weight under a name of its own. The quantiser transposes a shared one once for every use."""
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Gemm":
            weight_name = node.input[1]
            node.input[1] = f"{node.output[0]}.weight"
            graph.node.insert(index, helper.make_node("Identity", [weight_name], [node.input[1]]))
