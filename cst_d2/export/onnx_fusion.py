"""The weighted boxes fusion of `ensemble.fusion.fuse`, in a form that ONNX can hold.

The fusion takes one box after the other, best first, and adds it to the cluster whose mean it overlaps most. Here all
boxes choose at once, and again until nothing changes. That ends in the same clusters, since a box's choice depends
only on better boxes, and it takes a few passes in place of one step for each box.

A trace cannot hold a loop. So `fuse` leaves a placeholder in the graph, and `insert_loop` replaces that by an ONNX
Loop whose body is the trace of one pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from cst_d2.export.onnx_tracing import count_up, select, shape_of, trace
from cst_d2.inference.limits import Crowding

_PLACEHOLDER_DOMAIN = "cst_d2"
_SCORE, _COUNT = 4, 5  # columns of `_Clusters.terms` and `sums`, after the four corners


class _Clusters(NamedTuple):
    """The state of the loop, for N boxes, best first. Each cluster is a chain of boxes, which a pass may change."""

    boxes: Tensor  # (N, 4)
    classes: Tensor  # (N,)
    terms: Tensor  # (N, 6): what each box adds to its cluster: score · corners, score, and 1
    sums: Tensor  # (N, 6): of the terms of its cluster, up to and including this box
    followers: Tensor  # (N,): the position of the next box of its cluster, or N if it is the last

    @classmethod
    def singletons(cls, boxes: Tensor, scores: Tensor, classes: Tensor) -> _Clusters:
        weights = scores[:, None]
        terms = torch.cat([boxes * weights, weights, torch.ones_like(weights)], dim=1)
        return cls(boxes, classes, terms, terms.clone(), torch.zeros_like(classes) + shape_of(boxes)[0])


class _Pass(nn.Module):
    """Lets every box choose its cluster once. It returns whether anything changed, and the new `_Clusters`."""

    def __init__(self, least_iou: float) -> None:
        super().__init__()
        self.least_iou = least_iou

    def forward(self, *state: Tensor) -> tuple[Tensor, ...]:
        boxes, classes, terms, sums, followers = state
        count = shape_of(boxes)[0]
        positions = count_up(count)

        # In the (N, N) matrices, the box of a row looks at the cluster that the box of a column ends when it comes.
        is_earlier = positions[None] < positions[:, None]
        is_still_last = followers[None] >= positions[:, None]
        may_join = is_earlier & is_still_last & (classes[None] == classes[:, None])
        iou = _iou_matrix(boxes, sums[:, :4] / sums[:, _SCORE:_COUNT])
        best_iou, predecessors = (iou * may_join.float()).max(dim=1)
        joins = best_iou > self.least_iou

        new_sums = terms + sums[predecessors] * joins.float()[:, None]
        follows = joins[:, None] & (predecessors[:, None] == positions[None])
        new_followers, _ = torch.where(follows, positions[:, None], count).min(dim=0)
        changes = (new_sums != sums).sum() + (new_followers != followers).sum()
        return changes > 0, boxes, classes, terms, new_sums, new_followers


def _iou_matrix(first: Tensor, second: Tensor) -> Tensor:
    """Returns (N, N) IoUs. Runtimes are far quicker with these flat matrices than with torchvision's (N, N, 2)."""
    widths = torch.minimum(first[:, 2:3], second[:, 2]) - torch.maximum(first[:, 0:1], second[:, 0])
    heights = torch.minimum(first[:, 3:4], second[:, 3]) - torch.maximum(first[:, 1:2], second[:, 1])
    shared = widths.clamp(min=0.0) * heights.clamp(min=0.0)
    first_areas = (first[:, 2] - first[:, 0]) * (first[:, 3] - first[:, 1])
    second_areas = (second[:, 2] - second[:, 0]) * (second[:, 3] - second[:, 1])
    return shared / (first_areas[:, None] + second_areas - shared)


class _Placeholder(torch.autograd.Function):
    """Stands for the loop in a trace: one node, whose outputs have the types of its inputs."""

    @staticmethod
    def forward(_context: Any, *state: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in state)

    @staticmethod
    def symbolic(graph: Any, *state: Any) -> Any:
        outputs = graph.op(f"{_PLACEHOLDER_DOMAIN}::Clusters", *state, outputs=len(state))
        for output, value, sizes in zip(outputs, state, ([None, 4], [None], [None, 6], [None, 6], [None]), strict=True):
            output.setType(value.type().with_sizes(sizes))
        return outputs


def fuse(members: Sequence[list[Tensor]], cap: int, crowding: Crowding | None) -> list[Tensor]:
    """Fuses the detections in one image. Call it only in a trace, and give the result of that to `insert_loop`.

    Args:
        members: For each detector its boxes (N, 4), scores (N,) and classes (N,), and maybe masks (N, S, S).
        cap: The most detections to keep.
        crowding: If given, the cap is dropped where it would cut off confident detections, as in `Predictor`.

    Returns:
        The same tensors for the fusion, best first.
    """
    boxes, scores, classes, *masks = map(torch.cat, zip(*members, strict=True))
    # One box more, of no class, so that no step meets an empty tensor.
    boxes = torch.cat([boxes, torch.tensor([[0.0, 0, 1, 1]])])
    scores = torch.cat([scores, torch.ones(1)])
    classes = torch.cat([classes, torch.tensor([-1])])

    order = scores.argsort(descending=True)
    clusters = _Clusters(*_Placeholder.apply(*_Clusters.singletons(boxes[order], scores[order], classes[order])))
    ends_cluster = (clusters.followers == shape_of(boxes)[0]) & (clusters.classes >= 0)
    mean_scores = clusters.sums[:, _SCORE] / clusters.sums[:, _COUNT].clamp(min=len(members))
    mean_boxes = clusters.sums[:, :4] / clusters.sums[:, _SCORE:_COUNT]

    fused_scores, ranking = (mean_scores * ends_cluster.float()).sort(descending=True)
    fused_boxes = mean_boxes[ranking]
    fused_classes = clusters.classes[ranking]
    fused = [fused_boxes, fused_scores, fused_classes]
    for grids in masks:  # a fused box takes the mask of the nearest box of its class
        distances = (fused_boxes[:, None] - boxes).abs().sum(dim=2) + 1e9 * (fused_classes[:, None] != classes).float()
        grids = torch.cat([grids, grids.new_zeros(1, *grids.shape[1:])])
        fused.append(grids[distances.argmin(dim=1)])
    return capped(fused, cap, crowding)


def capped(fused: list[Tensor], cap: int, crowding: Crowding | None) -> list[Tensor]:
    """Returns the rows of a fusion, which comes best first, that have a score and lie within the cap. See `fuse`."""
    fused_scores = fused[1]
    is_within_cap = count_up(shape_of(fused_scores)[0]) < cap
    if crowding:
        is_within_cap = is_within_cap | crowding.finds_more(fused_scores[:cap], fused_scores)
    return select(is_within_cap & (fused_scores > 0), *fused)


def insert_loop(model: onnx.ModelProto, least_iou: float) -> None:
    """Replaces the placeholder that `fuse` left in a graph by the loop. Boxes join above an IoU of `least_iou`."""
    (node,) = (node for node in model.graph.node if node.domain == _PLACEHOLDER_DOMAIN)
    model.graph.initializer.append(helper.make_tensor("fusion.start", TensorProto.BOOL, [], [True]))
    no_trip_count = ""
    inputs = [no_trip_count, "fusion.start", *node.input]
    node.CopyFrom(helper.make_node("Loop", inputs, node.output, "fusion", body=_loop_body(least_iou)))
    (placeholder_opset,) = (opset for opset in model.opset_import if opset.domain == _PLACEHOLDER_DOMAIN)
    model.opset_import.remove(placeholder_opset)


def _loop_body(least_iou: float) -> onnx.GraphProto:
    example = _Clusters.singletons(torch.tensor([[0.0, 0, 1, 1]] * 3), torch.ones(3), torch.arange(3))
    new_names = [f"new_{name}" for name in _Clusters._fields]
    free_axes = {name: ["candidates"] for name in [*_Clusters._fields, *new_names]}
    body = trace(_Pass(least_iou), example._asdict(), ["changed", *new_names], free_axes).graph
    # A Loop hands its body these two before the state.
    body.input.insert(0, helper.make_tensor_value_info("iteration", TensorProto.INT64, []))
    body.input.insert(1, helper.make_tensor_value_info("going", TensorProto.BOOL, []))
    return onnx.compose.add_prefix_graph(body, "fusion.")
