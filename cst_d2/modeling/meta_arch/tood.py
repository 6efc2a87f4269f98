"""Task-aligned one-stage detection (Feng et al., 2021): classes and boxes are predicted from one shared tower."""

import torch
from detectron2.config import CfgNode
from detectron2.layers import ModulatedDeformConv
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss

from cst_d2.modeling.dense_heads.assigners import Assignment, assign_aligned
from cst_d2.modeling.dense_heads.losses import focal_loss, quality_focal_loss
from cst_d2.modeling.detector import DETECTOR_REGISTRY, Features, Targets
from cst_d2.modeling.kernels.deformable import cell_positions, sample_at
from cst_d2.modeling.meta_arch.dense import (
    PRIOR_BIAS,
    Cells,
    DenseDetector,
    boxes_from_distances,
    conv,
    conv_norm_relu,
    group_norm,
)

_OFFSET_GROUPS = 4
_MOST_LOG_DISTANCE = 8.0  # far beyond any image, but short of overflow


class _DeformableLayer(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.offset = conv(channels, 27 * _OFFSET_GROUPS, std=0)
        self.conv = ModulatedDeformConv(
            channels, channels, 3, padding=1, deformable_groups=_OFFSET_GROUPS, bias=False, norm=group_norm(channels)
        )
        nn.init.normal_(self.conv.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        offset, gate = self.offset(x).split([18 * _OFFSET_GROUPS, 9 * _OFFSET_GROUPS], dim=1)
        return self.conv(x, offset, gate.sigmoid()).relu()


class _TaskFeature(nn.Module):
    """Weighs the tower's layers by attention, and reduces them to one."""

    def __init__(self, channels: int, layers: int) -> None:
        super().__init__()
        hidden = max(channels // 8, 1)
        self.attention = nn.Sequential(
            conv(layers * channels, hidden, 1, std=0.001), nn.ReLU(), conv(hidden, layers, 1, std=0.001), nn.Sigmoid()
        )
        self.reduction = conv(layers * channels, channels, 1, norm=group_norm(channels), activation=F.relu)

    def forward(self, layers: list[Tensor], mean: Tensor) -> Tensor:
        shares = self.attention(mean)
        return self.reduction(torch.cat([layer * shares[:, at : at + 1] for at, layer in enumerate(layers)], dim=1))


def align_sides(corners: Tensor, offsets: Tensor) -> Tensor:
    """Each of the four corner maps read at its own (dy, dx), unless that turns a box inside out."""
    rows, columns = cell_positions(corners)
    parts = [
        sample_at(corners[:, side : side + 1], rows + offsets[:, 2 * side], columns + offsets[:, 2 * side + 1])
        for side in range(4)
    ]
    return torch.where((parts[0] > parts[2]) | (parts[1] > parts[3]), corners, torch.cat(parts, dim=1))


@DETECTOR_REGISTRY.register()
class TOOD(DenseDetector):
    class_layers = ("class_logits.",)

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        dense, width = cfg.MODEL.DENSE, self.channels
        depth, narrow = dense.NUM_CONVS + 2, max(width // 4, 1)
        self.atss_share: float = dense.ATSS_SHARE
        self.tower = nn.ModuleList(
            _DeformableLayer(width) if index < dense.DEFORMABLE_CONVS else conv_norm_relu(width)
            for index in range(depth)
        )
        self.class_task, self.box_task = _TaskFeature(width, depth), _TaskFeature(width, depth)
        self.class_logits = conv(width, cfg.MODEL.ROI_HEADS.NUM_CLASSES, bias=PRIOR_BIAS)
        self.log_distances = conv(width, 4)
        self.anything = nn.Sequential(conv(depth * width, narrow, 1), nn.ReLU(), conv(narrow, 1, bias=PRIOR_BIAS))
        self.offsets = nn.Sequential(conv(depth * width, narrow, 1, std=0.001), nn.ReLU(), conv(narrow, 8, std=0.001))

    def head(self, level: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        layers: list[Tensor] = []
        for layer in self.tower:
            layers.append(layer(layers[-1] if layers else level))
        joined = torch.cat(layers, dim=1)
        mean = joined.mean(dim=(2, 3), keepdim=True)
        vectors = self.class_task(layers, mean)
        # The geometric mean of two sigmoids. As a square root, its slope at 0 would be unbounded.
        log_scores = (
            F.logsigmoid(self.class_logits(vectors).float()) + F.logsigmoid(self.anything(joined).float())
        ) / 2
        sides = scale * self.log_distances(self.box_task(layers, mean)).float().clamp(max=_MOST_LOG_DISTANCE).exp()
        boxes = align_sides(boxes_from_distances(level, sides), self.offsets(joined).float())
        return log_scores, boxes, vectors, sides[:, :0]

    def assign(self, cells: Cells, image: int, usable: Tensor, labels: Instances, progress: float) -> Assignment:
        if progress < self.atss_share:  # the predictions are too poor to choose cells by
            return super().assign(cells, image, usable, labels, progress)
        scores = cells.log_scores[image, usable].exp().T[labels.gt_classes]
        return assign_aligned(cells.points[usable], cells.boxes[image, usable], scores, labels.gt_boxes.tensor)

    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        cells = self.predict(features.maps)
        wanted = self.cell_targets(cells, targets)
        early = targets.progress < self.atss_share
        formula, values = (
            (focal_loss, torch.ones_like(wanted.quality)) if early else (quality_focal_loss, wanted.quality)
        )
        losses = {"loss_cls": wanted.class_loss(formula, cells.log_scores, values) / values.sum().clamp(min=1)}
        if targets.regress:
            errors = generalized_box_iou_loss(cells.boxes[wanted.image, wanted.cell], wanted.boxes)
            losses["loss_box_reg"] = (
                2 * (wanted.quality * wanted.box_weights * errors).sum() / wanted.quality.sum().clamp(min=1)
            )
        return losses
