"""Turns a graph that detects in one image of a batch into one that detects in all of them."""

import onnx
from onnx import TensorProto, helper


def loop_over_images(graph: onnx.GraphProto, images: str, position: str) -> None:
    """Moves the nodes that depend on an image's position into a Loop, which joins the outputs of all images.

    The backbone does not depend on the position, so it still runs once for the whole batch.

    Args:
        graph: It is changed in place. Each output has a row for each detection.
        images: The name of the input that holds the batch.
        position: The name of the scalar input that chooses an image. It becomes the loop's counter.
    """
    shared_nodes, per_image_nodes = _split_nodes(graph, position)
    (position_input,) = (value for value in graph.input if value.name == position)
    body = _loop_body(per_image_nodes, position_input, list(graph.output))
    graph.input.remove(position_input)

    graph.initializer.append(helper.make_tensor("going", TensorProto.BOOL, [], [True]))
    for output in graph.output:
        element_type, row_shape = _row_type(output)
        graph.initializer.append(helper.make_tensor(f"{output.name}.none", element_type, [0, *row_shape], []))
    output_names = [output.name for output in graph.output]
    loop_inputs = ["batch.size", "going", *(f"{name}.none" for name in output_names)]
    loop_nodes = [
        helper.make_node("Shape", [images], ["batch.shape"], end=1),
        helper.make_node("Squeeze", ["batch.shape"], ["batch.size"]),
        helper.make_node("Loop", loop_inputs, output_names, body=body),
    ]
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.node.extend(shared_nodes + loop_nodes)


def _split_nodes(graph: onnx.GraphProto, position: str) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """Returns the nodes that do not depend on the input `position`, and those that do."""
    shared_nodes, per_image_nodes = [], []
    per_image_values = {position}
    weight_by_alias = {weight.name: weight.name for weight in graph.initializer}
    for node in graph.node:
        node.input[:] = [weight_by_alias.get(name, name) for name in node.input]
        # The exporter stores equal weights once, behind aliases. ONNX Runtime warns of each one that a loop reads.
        if node.op_type == "Identity" and node.input[0] in weight_by_alias:
            weight_by_alias[node.output[0]] = node.input[0]
        elif per_image_values.isdisjoint(node.input):
            shared_nodes.append(node)
        else:
            per_image_nodes.append(node)
            per_image_values.update(node.output)
    return shared_nodes, per_image_nodes


def _loop_body(
    nodes: list[onnx.NodeProto], position: onnx.ValueInfoProto, outputs: list[onnx.ValueInfoProto]
) -> onnx.GraphProto:
    """Returns the loop's body. For each output NAME, it joins NAME.in and one image's NAME.own into NAME.out."""
    own_names = {output.name: f"{output.name}.own" for output in outputs}
    for node in nodes:
        node.input[:] = [own_names.get(name, name) for name in node.input]
        node.output[:] = [own_names.get(name, name) for name in node.output]

    joining_nodes = [helper.make_node("Identity", ["going.in"], ["going.out"])]
    body_inputs = [position, helper.make_tensor_value_info("going.in", TensorProto.BOOL, [])]
    body_outputs = [helper.make_tensor_value_info("going.out", TensorProto.BOOL, [])]
    for output in outputs:
        before, after = f"{output.name}.in", f"{output.name}.out"
        element_type, row_shape = _row_type(output)
        joining_nodes.append(helper.make_node("Concat", [before, own_names[output.name]], [after], axis=0))
        body_inputs.append(helper.make_tensor_value_info(before, element_type, [None, *row_shape]))
        body_outputs.append(helper.make_tensor_value_info(after, element_type, [None, *row_shape]))
    return helper.make_graph(nodes + joining_nodes, "each_image", body_inputs, body_outputs)


def _row_type(output: onnx.ValueInfoProto) -> tuple[int, list[int]]:
    """Returns an output's element type, and the shape of one of its rows."""
    tensor_type = output.type.tensor_type
    return tensor_type.elem_type, [axis.dim_value for axis in tensor_type.shape.dim[1:]]
