"""A network, from the original pixels to the final boxes, as one ONNX graph."""

import io
import warnings
from collections.abc import Sequence

import onnx
import torch
from detectron2.config import CfgNode
from onnx import TensorProto, helper
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.export.onnx_fusion import fuse
from cst_d2.export.onnx_heads import Maps, clip, detect, larger_than, select, shape_of
from cst_d2.export.onnx_resize import resize
from cst_d2.inference.limits import Caps, Crowding
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.sharing import SharedStem
from cst_d2.utils.errors import UserError

OPSET = 16  # the first whose RoiAlign has Detectron2's half-pixel alignment
_POSITION = "position"  # in a batch, of the image whose detections the traced graph gives


def to_onnx(detectors: Sequence[Detector], cfg: CfgNode, *, batch: bool = False) -> onnx.ModelProto:
    """The graph has no float64, and uint8 only as its input, because TensorRT has no operators for those types."""
    outputs = ["boxes", "scores", "classes"] + ["masks"] * detectors[0].has_masks + ["image_indices"] * batch
    image = torch.zeros(48, 64, 3, dtype=torch.uint8)
    inputs = {"images": torch.stack([image] * 2), _POSITION: torch.tensor(0)} if batch else {"image": image}
    axes = {next(iter(inputs)): dict(enumerate(["batch"] * batch + ["height", "width"]))}
    buffer, module = io.BytesIO(), _Graph(detectors, cfg).eval()
    shapes: list[list[int]] = []
    # The exporter turns its log on before it traces, and on a failure would print the whole graph there.
    module.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False))
    module.register_forward_hook(lambda *call: shapes.extend(list(map(int, each.shape[1:])) for each in call[2]))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer warns of every assertion in Detectron2
        try:
            torch.onnx.export(
                module,
                tuple(inputs.values()),
                buffer,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes=axes | {name: {0: "detections"} for name in outputs},
                opset_version=OPSET,
                dynamo=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error).partition("[Caused by")[0].strip()  # what follows is a part of the graph
            raise UserError(f"This run's model uses an operator that ONNX lacks: {cause}") from error
    model = onnx.load_from_string(buffer.getvalue())
    for output, shape in zip(model.graph.output, shapes, strict=True):  # the exporter cannot infer them all
        output.CopyFrom(helper.make_tensor_value_info(output.name, _type_of(output), ["detections", *shape]))
    if batch:
        _loop_over_images(model.graph, shapes)
    return model


def _type_of(value: onnx.ValueInfoProto) -> int:
    return value.type.tensor_type.elem_type


def _loop_over_images(graph: onnx.GraphProto, shapes: list[list[int]]) -> None:
    """Moves the nodes that depend on the image's position into a loop, which joins the outputs of all images."""
    outside, inside, dependent = [], [], {_POSITION}
    stored = {each.name: each.name for each in graph.initializer}
    for node in graph.node:
        node.input[:] = [stored.get(name, name) for name in node.input]
        if node.op_type == "Identity" and node.input[0] in stored:  # onnxruntime warns of each one that a loop reads
            stored[node.output[0]] = node.input[0]
        elif dependent.isdisjoint(node.input):
            outside.append(node)
        else:
            inside.append(node)
            dependent.update(node.output)
    names, value = [output.name for output in graph.output], helper.make_tensor_value_info
    for node in inside:
        for references in (node.input, node.output):
            references[:] = [f"{name}.own" if name in names else name for name in references]
    inside += [helper.make_node("Concat", [f"{name}.in", f"{name}.own"], [f"{name}.out"], axis=0) for name in names]
    inside.append(helper.make_node("Identity", ["going.in"], ["going.out"]))
    kinds = list(zip(names, map(_type_of, graph.output), shapes, strict=True))
    carried, joined = (
        [value(f"going.{end}", TensorProto.BOOL, [])]
        + [value(f"{name}.{end}", kind, [None, *shape]) for name, kind, shape in kinds]
        for end in ("in", "out")
    )
    body = helper.make_graph(inside, "each_image", [graph.input.pop(), *carried], joined)
    graph.initializer.extend(helper.make_tensor(f"{name}.none", kind, [0, *shape], []) for name, kind, shape in kinds)
    graph.initializer.append(helper.make_tensor("going", TensorProto.BOOL, [], [True]))
    outside += [
        helper.make_node("Shape", ["images"], ["batch.shape"], end=1),
        helper.make_node("Squeeze", ["batch.shape"], ["batch.size"]),
        helper.make_node("Loop", ["batch.size", "going", *(f"{name}.none" for name in names)], names, body=body),
    ]
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.node.extend(outside)


def _extent(images: Tensor) -> Tensor:
    """Width, height, width, height of (B, H, W, 3) images: what a box's coordinates are measured against."""
    return shape_of(images)[[2, 1, 2, 1]].float()


class _Graph(nn.Module):
    def __init__(self, detectors: Sequence[Detector], cfg: CfgNode) -> None:
        super().__init__()
        self.detectors, self.cfg = list(detectors), cfg
        self.held = nn.ModuleList(detectors)
        self.shared = SharedStem(detectors).is_shared() and bool(detectors[0].frozen_modules())

    def forward(self, images: Tensor, position: Tensor | None = None) -> tuple[Tensor, ...]:
        """From (H, W, 3) 8-bit RGB to what `detect` gives, with the boxes in the image's own pixels.

        With `position`, from (B, H, W, 3) to the same for that image, and the position once for each box.
        """
        cfg, members = self.cfg, []
        images = images.float()[None] if position is None else images.float()
        scaled = resize(images, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
        for detector, maps in zip(self.detectors, self._features(scaled), strict=True):
            own = maps if position is None else {name: each[position][None] for name, each in maps.items()}
            boxes, *rest = detect(detector, own, _extent(scaled), Caps.of(cfg), Crowding.of(cfg))
            boxes = clip(boxes * (_extent(images) / _extent(scaled)), _extent(images))
            members.append(select(larger_than(boxes, 0), boxes, *rest))
        found = members[0]
        if len(members) > 1:
            found = fuse(members, cfg.TEST.FUSION_IOU, cfg.TEST.DETECTIONS_PER_IMAGE, Crowding.of(cfg))
        return tuple(found) if position is None else (*found, (found[2] >= 0).long() * position)

    def _features(self, images: Tensor) -> list[Maps]:
        """For each detector. A frozen part that they share runs once."""
        first, pixels = self.detectors[0], images.permute(0, 3, 1, 2)
        if self.cfg.INPUT.FORMAT == "BGR":
            pixels = pixels[:, [2, 1, 0]]
        multiple = max(first.backbone.size_divisibility, 1)
        below, right = ((multiple - side % multiple) % multiple for side in images.shape[1:3])
        pixels = F.pad((pixels - first.pixel_mean) / first.pixel_std, (0, right, 0, below))
        if not self.shared:
            return [each.backbone(pixels) for each in self.detectors]
        frozen = first.backbone.forward_frozen(pixels)
        return [each.backbone.forward_trained(frozen) for each in self.detectors]
