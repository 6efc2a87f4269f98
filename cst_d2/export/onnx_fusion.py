"""The weighted boxes fusion of `ensemble.fusion.fuse`, in a form that ONNX can hold."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cst_d2.export.onnx_heads import count_up, select, shape_of
from cst_d2.inference.limits import Crowding


def _clusters(boxes: Tensor, scores: Tensor, classes: Tensor, least_iou: float) -> tuple[Tensor, Tensor]:
    """For N boxes, best first: the (N, 6) sums of each one's cluster up to it, and whether it ends that cluster.

    The sums are of score · corners, of the scores, and of ones. The fusion takes one box after the other, and adds it
    to the cluster whose mean it overlaps most. Here all boxes choose at once, and again until nothing changes. That has
    the same end, since a choice depends only on better boxes, and takes a few rounds in place of N.
    """
    own = torch.cat([boxes * scores[:, None], scores[:, None], torch.ones_like(scores)[:, None]], dim=1)
    rank = torch.arange(boxes.size(0))
    earlier = (rank[None] < rank[:, None]) & (classes[None] == classes[:, None])
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    sums, follower, changed = own, torch.full_like(rank, boxes.size(0)), torch.ones(1) > 0
    while bool(changed):
        means = sums[:, :4] / sums[:, 4:5]
        width = torch.minimum(boxes[:, 2:3], means[:, 2]) - torch.maximum(boxes[:, 0:1], means[:, 0])
        height = torch.minimum(boxes[:, 3:4], means[:, 3]) - torch.maximum(boxes[:, 1:2], means[:, 1])
        shared = width.clamp(min=0.0) * height.clamp(min=0.0)
        iou = shared / (areas[:, None] + (means[:, 2] - means[:, 0]) * (means[:, 3] - means[:, 1]) - shared)
        best, chosen = (iou * (earlier & (follower[None] >= rank[:, None])).float()).max(dim=1)
        joins = best > least_iou
        new_sums = own + sums[chosen] * joins.float()[:, None]
        follows = joins[:, None] & (chosen[:, None] == rank[None])
        new_follower = torch.where(follows, rank[:, None], boxes.size(0)).min(dim=0)[0]
        changed = ((new_sums != sums).sum() + (new_follower != follower).sum() > 0).reshape(1)
        sums, follower = new_sums, new_follower
    return sums, follower == boxes.size(0)


def fuse(members: Sequence[list[Tensor]], iou: float, cap: int, crowding: Crowding | None) -> list[Tensor]:
    """From each member's boxes, scores, classes and any masks, to those of the fusion, capped as by `Predictor`."""
    boxes, scores, classes, *masks = map(torch.cat, zip(*members, strict=True))
    # One box more, of no class, so that no step meets an empty tensor.
    boxes, scores = torch.cat([boxes, torch.tensor([[0.0, 0, 1, 1]])]), torch.cat([scores, torch.ones(1)])
    classes = torch.cat([classes, torch.tensor([-1])])
    order = scores.argsort(descending=True)
    sums, last = torch.jit.script(_clusters)(boxes[order], scores[order], classes[order], iou)
    fused_scores = sums[:, 4] / sums[:, 5].clamp(min=len(members)) * (last & (classes[order] >= 0)).float()
    fused_scores, best = fused_scores.sort(descending=True)
    fused = [(sums[:, :4] / sums[:, 4:5])[best], fused_scores, classes[order][best]]
    for grids in masks:  # those of the nearest box of the same class
        apart = (fused[0][:, None] - boxes).abs().sum(dim=2) + 1e9 * (fused[2][:, None] != classes).float()
        fused.append(torch.cat([grids, grids.new_zeros(1, *grids.shape[1:])])[apart.argmin(dim=1)])
    within = count_up(shape_of(fused_scores)[0]) < cap
    if crowding:
        within = within | crowding.finds_more(fused_scores[:cap], fused_scores)
    return select(within & (fused_scores > 0), *fused)
