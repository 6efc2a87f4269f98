"""ROIAlign over a feature pyramid: on a CPU as matrix products, and on a GPU without waiting for it.

torchvision's CPU kernel is scalar and uses one core. But bilinear sampling and the mean over a bin both act on rows and
columns separately. So a box's output is `row_weights @ window @ column_weightsᵀ`, where the window is the part of the
feature map under the box.
"""

from typing import Any, NamedTuple

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor

from cst_d2.modeling.batching import sent_to

_FAR_OUTSIDE = -1e4  # a coordinate, in pixels


class _Window(NamedTuple):
    """The cells that one box reads, and their weights in each of its B × B bins."""

    level: int
    image: int
    rows: slice
    columns: slice
    row_weights: Tensor  # (B, rows)
    column_weights: Tensor  # (B, columns)


def pool(pooler: ROIPooler, maps: list[Tensor], boxes: list[Tensor]) -> Tensor:
    """Pools each box from its level of a feature pyramid, with the result of Detectron2's `ROIPooler`.

    Args:
        pooler: Gives the scale of each level, the number B of bins along a side, and how they are sampled.
        maps: The levels of the pyramid, each (N, C, H, W).
        boxes: The (R_i, 4) boxes of each image, R in all.

    Returns:
        (R, C, B, B), in the type of the maps.
    """
    all_boxes = torch.cat(boxes)
    levels = assign_boxes_to_levels(
        [Boxes(all_boxes)], pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
    )
    images = [image for image, image_boxes in enumerate(boxes) for _ in range(len(image_boxes))]
    kernel = pooler.level_poolers[0]
    if maps[0].is_cpu and isinstance(kernel, ROIAlign) and kernel.aligned and images:
        pooled = _pool_by_products(pooler, maps, all_boxes, images, levels)
    else:
        pooled = _pool_on_every_level(pooler, maps, all_boxes, images, levels)
    return pooled.to(maps[0].dtype)


def _pool_on_every_level(
    pooler: ROIPooler, maps: list[Tensor], boxes: Tensor, images: list[int], levels: Tensor
) -> Tensor:
    """Pools (R, 4) boxes, each of which has its image and level, with the stock kernels.

    Sorting the boxes by level would wait for the device, so every level gets all of them. On the levels that are not
    its own, a box is a point outside the image, which reads nothing and gives zeros.
    """
    is_own_level = levels == torch.arange(len(maps), device=levels.device)[:, None]  # (levels, R)
    image_numbers = sent_to(boxes.device, images, boxes.dtype).expand_as(is_own_level)
    rois = torch.cat([image_numbers[..., None], boxes.where(is_own_level[..., None], _FAR_OUTSIDE)], dim=2)

    def pool_level(index: int) -> Tensor:
        # In fp32, because Detectron2 casts the boxes to the map's type, and bf16 would move a corner by up to 4 pixels.
        level = maps[index].to(torch.float32, memory_format=torch.contiguous_format)
        return pooler.level_poolers[index](level, rois[index])

    pooled = pool_level(0)
    for index in range(1, len(maps)):
        pooled += pool_level(index)
    return pooled


def _pool_by_products(
    pooler: ROIPooler, maps: list[Tensor], boxes: Tensor, images: list[int], levels: Tensor
) -> Tensor:
    """Pools (R, 4) boxes, each of which has its image and level, with two matrix products for each."""
    scales = torch.tensor([kernel.spatial_scale for kernel in pooler.level_poolers])[levels]
    heights, widths = torch.tensor([level.shape[2:] for level in maps])[levels].T
    x1, y1, x2, y2 = boxes.T * scales - 0.5
    sampling_ratio = pooler.level_poolers[0].sampling_ratio
    rows, row_weights = _axis_weights(y1, y2, heights, pooler.output_size[0], sampling_ratio)
    columns, column_weights = _axis_weights(x1, x2, widths, pooler.output_size[1], sampling_ratio)
    fields = zip(levels.tolist(), images, rows, columns, row_weights, column_weights, strict=True)
    windows = list(map(_Window._make, fields))
    channels_last = [level.float().permute(0, 2, 3, 1).contiguous() for level in maps]
    return _PoolByProducts.apply(windows, *channels_last).permute(0, 3, 1, 2)


def _axis_weights(
    start: Tensor, end: Tensor, map_size: Tensor, bins: int, sampling_ratio: int
) -> tuple[list[slice], list[Tensor]]:
    """Works out ROIAlign along one axis, for R boxes.

    Args:
        start: (R,), where each box starts, in cells of its level.
        end: (R,), where it ends.
        map_size: (R,), how many cells its level has.
        bins: B.
        sampling_ratio: The number of points in each bin, or 0 for about one in each cell.

    Returns:
        For each box, the L cells that it reads, and the (B, L) weight of each cell in each bin.
    """
    bin_size = ((end - start) / bins)[:, None, None]
    map_size = map_size[:, None, None]
    point_counts = torch.full_like(bin_size, sampling_ratio) if sampling_ratio > 0 else bin_size.ceil()
    point_numbers = torch.arange(max(1, int(point_counts.max())))
    is_used = point_numbers < point_counts
    point_counts = point_counts.clamp(min=1)
    offsets = (torch.minimum(point_numbers, point_counts - 1) + 0.5) * bin_size / point_counts
    points = start[:, None, None] + torch.arange(bins)[:, None] * bin_size + offsets  # (R, B, most points)
    point_weights = (is_used & (points >= -1) & (points <= map_size)) / point_counts

    # Each point shares its weight between the cells on either side of it.
    points = torch.minimum(points.clamp(min=0), map_size - 1)
    lower_cells = points.long()
    upper_cells = torch.minimum(lower_cells + 1, map_size - 1)
    upper_shares = points - lower_cells
    first_cells = lower_cells.amin(dim=(1, 2), keepdim=True)
    stop_cells = upper_cells.amax(dim=(1, 2), keepdim=True) + 1
    weights = points.new_zeros(len(points), bins, int((stop_cells - first_cells).max()))
    weights.scatter_add_(2, lower_cells - first_cells, point_weights * (1 - upper_shares))
    weights.scatter_add_(2, upper_cells - first_cells, point_weights * upper_shares)

    bounds = zip(first_cells.flatten().tolist(), stop_cells.flatten().tolist(), strict=True)
    spans = [slice(first, stop) for first, stop in bounds]
    return spans, [matrix[:, : span.stop - span.start] for matrix, span in zip(weights, spans, strict=True)]


class _PoolByProducts(torch.autograd.Function):
    """Pools R windows from (N, H, W, C) maps into (R, B, B, C)."""

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(ctx: Any, windows: list[_Window], *maps: Tensor) -> Tensor:
        ctx.windows = windows
        ctx.map_shapes = [level.shape for level in maps]
        height, width = len(windows[0].row_weights), len(windows[0].column_weights)
        channels = maps[0].shape[3]
        pooled = maps[0].new_empty(len(windows), height, width, channels)
        image_maps = [level.unbind() for level in maps]
        for output, window in zip(pooled, windows, strict=True):
            cells = image_maps[window.level][window.image][window.rows, window.columns]
            pooled_rows = torch.mm(window.row_weights, cells.flatten(1)).view(height, -1, channels)
            torch.bmm(window.column_weights.expand(height, -1, -1), pooled_rows, out=output)
        return pooled

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        map_grads = [grad.new_zeros(shape) for shape in ctx.map_shapes]
        image_grads = [level.unbind() for level in map_grads]
        height = grad.shape[1]
        for output_grad, window in zip(grad.contiguous(), ctx.windows, strict=True):
            row_grads = torch.bmm(window.column_weights.T.expand(height, -1, -1), output_grad)
            cell_grads = image_grads[window.level][window.image][window.rows, window.columns]
            cell_grads.flatten(1).addmm_(window.row_weights.T, row_grads.flatten(1))
        return None, *map_grads
