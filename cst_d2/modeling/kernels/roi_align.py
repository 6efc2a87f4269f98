"""ROIAlign on a CPU as two matrix products for each box. torchvision's kernel is scalar and uses one core.

Bilinear sampling and the mean over a bin both act on rows and columns separately, so a box's output is
`rows @ window @ columnsᵀ`, the window being the part of the feature map under the box.
"""

from functools import reduce
from typing import Any

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor

from cst_d2.modeling.batching import sent_to

_OUTSIDE = -1e4  # pixels
_Window = tuple[int, int, slice, slice, Tensor, Tensor]  # level, image, rows, columns, and the two matrices


def pool(pooler: ROIPooler, maps: list[Tensor], boxes: list[Tensor]) -> Tensor:
    """What `pooler` gives for the (R_i, 4) boxes of each image: (R, C, P, P)."""
    first, corners = pooler.level_poolers[0], torch.cat(boxes)
    levels = assign_boxes_to_levels(
        [Boxes(corners)], pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
    )
    images = [image for image, image_boxes in enumerate(boxes) for _ in range(len(image_boxes))]
    if not (maps[0].is_cpu and isinstance(first, ROIAlign) and first.aligned and len(levels)):
        return _pool_on_every_level(pooler, maps, corners, images, levels)
    scales = torch.tensor([level.spatial_scale for level in pooler.level_poolers])[levels]
    heights, widths = torch.tensor([level.shape[2:] for level in maps])[levels].T
    x1, y1, x2, y2 = corners.T * scales - 0.5
    rows = _axis(y1, y2, heights, pooler.output_size[0], first.sampling_ratio)
    columns = _axis(x1, x2, widths, pooler.output_size[1], first.sampling_ratio)
    windows = list(zip(levels.tolist(), images, rows[0], columns[0], rows[1], columns[1], strict=True))
    pooled = _Pool.apply(windows, *(level.float().permute(0, 2, 3, 1).contiguous() for level in maps))
    return pooled.permute(0, 3, 1, 2).to(maps[0].dtype)


def _pool_on_every_level(
    pooler: ROIPooler, maps: list[Tensor], boxes: Tensor, images: list[int], levels: Tensor
) -> Tensor:
    """The stock kernels, as on a GPU. Sorting the boxes by level would wait for the device, so every level gets all.

    On the levels that are not its own, a box is a point outside the image, which reads nothing and gives zeros.
    """
    own = levels == torch.arange(len(maps), device=levels.device)[:, None]
    numbers = sent_to(boxes.device, images, boxes.dtype).expand_as(own)
    rois = torch.cat([numbers[..., None], boxes.where(own[..., None], _OUTSIDE)], dim=2)
    # In fp32, because Detectron2 casts the boxes to the maps' type, and bf16 would move a corner by up to 4 pixels.
    parts = (
        level_pooler(level.to(torch.float32, memory_format=torch.contiguous_format), level_rois)
        for level_pooler, level, level_rois in zip(pooler.level_poolers, maps, rois, strict=True)
    )
    return reduce(Tensor.add_, parts).to(maps[0].dtype)


def _axis(start: Tensor, end: Tensor, size: Tensor, bins: int, sampling_ratio: int) -> tuple[list[slice], list[Tensor]]:
    """For each box, the L cells that it reads along one axis, and each bin's weights on them: (bins, L)."""
    step = ((end - start) / bins)[:, None, None]
    samples = torch.full_like(step, sampling_ratio) if sampling_ratio > 0 else step.ceil()
    index, size = torch.arange(max(1, int(samples.max()))), size[:, None, None]
    used, samples = index < samples, samples.clamp(min=1)
    offsets = (torch.minimum(index, samples - 1) + 0.5) * step / samples
    points = start[:, None, None] + torch.arange(bins)[:, None] * step + offsets  # (R, bins, samples)
    shares = (used & (points >= -1) & (points <= size)) / samples
    points = torch.minimum(points.clamp(min=0), size - 1)
    low = points.long()
    high, fraction = torch.minimum(low + 1, size - 1), points - low

    first, stop = low.amin(dim=(1, 2), keepdim=True), high.amax(dim=(1, 2), keepdim=True) + 1
    weights = points.new_zeros(len(points), bins, int((stop - first).max()))
    weights.scatter_add_(2, low - first, shares * (1 - fraction)).scatter_add_(2, high - first, shares * fraction)
    spans = list(map(slice, first.flatten().tolist(), stop.flatten().tolist(), strict=False))
    return spans, [matrix[:, : span.stop - span.start] for matrix, span in zip(weights, spans, strict=True)]


class _Pool(torch.autograd.Function):
    """Maps are (N, H, W, C), and the output is (R, P, P, C)."""

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(ctx: Any, windows: list[_Window], *maps: Tensor) -> Tensor:
        ctx.windows, ctx.shapes = windows, [level.shape for level in maps]
        height, width, channels = len(windows[0][4]), len(windows[0][5]), maps[0].shape[3]
        pooled = maps[0].new_empty(len(windows), height, width, channels)
        planes = [level.unbind() for level in maps]
        for output, (level, image, ys, xs, rows, columns) in zip(pooled, windows, strict=True):
            strips = torch.mm(rows, planes[level][image][ys, xs].flatten(1)).view(height, -1, channels)
            torch.bmm(columns.expand(height, -1, -1), strips, out=output)
        return pooled

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [grad.new_zeros(shape) for shape in ctx.shapes]
        planes = [level.unbind() for level in grads]
        for output, (level, image, ys, xs, rows, columns) in zip(grad.contiguous(), ctx.windows, strict=True):
            strips = torch.bmm(columns.T.expand(len(rows), -1, -1), output)
            planes[level][image][ys, xs].flatten(1).addmm_(rows.T, strips.flatten(1))
        return None, *grads
