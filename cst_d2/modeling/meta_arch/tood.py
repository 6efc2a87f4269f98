"""Task-aligned one-stage object detection (Feng et al., 2021)."""

from typing import override

import torch
from detectron2.config import CfgNode
from detectron2.layers import ModulatedDeformConv
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss

from cst_d2.modeling.batching import take_rows
from cst_d2.modeling.dense_heads.assigners import Assignment, assign_aligned, is_inside
from cst_d2.modeling.dense_heads.cells import Cells, boxes_from_distances
from cst_d2.modeling.dense_heads.losses import focal_loss, quality_focal_loss
from cst_d2.modeling.detector import DETECTOR_REGISTRY
from cst_d2.modeling.kernels.deformable import cell_positions, sample_at
from cst_d2.modeling.layers import conv_norm_relu, group_norm, head_conv
from cst_d2.modeling.meta_arch.dense import PRIOR_BIAS, DenseDetector, LevelOutputs
from cst_d2.modeling.targets import PaddedTargets, Targets
from cst_d2.structures.features import Features

_OFFSET_GROUPS = 4  # of a deformable layer's channels; each group has its own offsets
_MOST_LOG_DISTANCE = 8.0  # far beyond any image, but short of overflow
_CELLS_PER_OBJECT, _IOU_POWER = 13, 6  # of the task-aligned assignment
_GIOU_WEIGHT = 2


@DETECTOR_REGISTRY.register()
class TOOD(DenseDetector):
    """A one-stage detector that predicts classes and boxes from one shared tower, and trains them to agree.

    For the first share MODEL.DENSE.ATSS_SHARE of the steps, its predictions are too poor to choose cells by. It is then
    trained with ATSS and the plain focal loss, and afterwards with its own task-aligned assignment.
    """

    class_layers = ("class_logits.",)

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        width, depth = self.channels, cfg.MODEL.DENSE.NUM_CONVS + 2
        narrow = max(width // 4, 1)
        self.atss_share: float = cfg.MODEL.DENSE.ATSS_SHARE
        self.tower = nn.ModuleList(
            _DeformableLayer(width) if index < cfg.MODEL.DENSE.DEFORMABLE_CONVS else conv_norm_relu(width)
            for index in range(depth)
        )
        self.class_task = _TaskFeature(width, depth)
        self.box_task = _TaskFeature(width, depth)
        self.class_logits = head_conv(width, cfg.MODEL.ROI_HEADS.NUM_CLASSES, bias=PRIOR_BIAS)
        self.log_distances = head_conv(width, 4)
        # The paper's two alignment maps. `anything` is the logit that a cell shows any object, and `offsets` says where
        # to read each side.
        self.anything = nn.Sequential(
            head_conv(depth * width, narrow, 1), nn.ReLU(), head_conv(narrow, 1, bias=PRIOR_BIAS)
        )
        self.offsets = nn.Sequential(
            head_conv(depth * width, narrow, 1, std=0.001), nn.ReLU(), head_conv(narrow, 8, std=0.001)
        )

    @override
    def head(self, level: Tensor, scale: Tensor) -> LevelOutputs:
        layer_outputs, x = [], level
        for layer in self.tower:
            x = layer(x)
            layer_outputs.append(x)
        joined = torch.cat(layer_outputs, dim=1)
        pooled = joined.mean(dim=(2, 3), keepdim=True)

        vectors = self.class_task(layer_outputs, pooled)
        class_log_scores = F.logsigmoid(self.class_logits(vectors).float())
        log_objectness = F.logsigmoid(self.anything(joined).float())
        # Their geometric mean. As a square root, its slope at 0 would be unbounded.
        log_scores = (class_log_scores + log_objectness) / 2

        log_distances = self.log_distances(self.box_task(layer_outputs, pooled)).float()
        distances = scale * log_distances.clamp(max=_MOST_LOG_DISTANCE).exp()
        boxes = align_sides(boxes_from_distances(level, distances), self.offsets(joined).float())
        no_channels = distances[:, :0]  # its losses need only the scores and the boxes
        return LevelOutputs(log_scores, boxes, vectors, raw=no_channels)

    @override
    def assign(self, cells: Cells, labels: PaddedTargets, usable: Tensor, iou: Tensor, progress: float) -> Assignment:
        if progress < self.atss_share:
            return super().assign(cells, labels, usable, iou, progress)
        scores = take_rows(cells.log_scores.mT, labels.classes).exp_().mul_(usable[:, None])
        may_claim = is_inside(cells.points, labels.boxes) & ~labels.ignore[..., None]
        return assign_aligned(iou, scores, _CELLS_PER_OBJECT, _IOU_POWER, may_claim)

    @override
    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        cells = self.predict(features.maps)
        assigned = self.cell_targets(cells, targets)
        if targets.progress < self.atss_share:
            target_scores = assigned.positive.float()
            class_loss = assigned.class_loss(focal_loss, cells.log_scores, target_scores)
        else:
            target_scores = assigned.quality
            class_loss = assigned.class_loss(quality_focal_loss, cells.log_scores, target_scores)
        losses = {"loss_cls": class_loss / target_scores.sum().clamp(min=1)}
        if targets.regress:
            positives = assigned.positive.nonzero(as_tuple=True)
            errors = generalized_box_iou_loss(cells.boxes[positives], assigned.boxes[positives])
            weighted_sum = ((assigned.quality * assigned.box_weights)[positives] * errors).sum()
            losses["loss_box_reg"] = _GIOU_WEIGHT * weighted_sum / assigned.quality.sum().clamp(min=1)
        return losses


def align_sides(boxes: Tensor, offsets: Tensor) -> Tensor:
    """Reads each side of each cell's box from another place nearby, unless that would turn the box inside out.

    Args:
        boxes: (N, 4, H, W). The result has this shape.
        offsets: (N, 8, H, W), the dy and dx to that place for each side, in cells.
    """
    rows, columns = cell_positions(boxes)
    x1, y1, x2, y2 = (
        sample_at(boxes[:, side : side + 1], rows + offsets[:, 2 * side], columns + offsets[:, 2 * side + 1])
        for side in range(4)
    )
    is_inside_out = (x1 > x2) | (y1 > y2)
    return torch.where(is_inside_out, boxes, torch.cat([x1, y1, x2, y2], dim=1))


class _DeformableLayer(nn.Module):
    """A layer of the tower whose 3×3 convolution predicts where each of its taps reads, and how much that counts."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self._taps = 9 * _OFFSET_GROUPS
        self.offset = head_conv(channels, 3 * self._taps, std=0)
        self.conv = ModulatedDeformConv(
            channels, channels, 3, padding=1, deformable_groups=_OFFSET_GROUPS, bias=False, norm=group_norm(channels)
        )
        nn.init.normal_(self.conv.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        offsets, gate_logits = self.offset(x).split([2 * self._taps, self._taps], dim=1)
        return self.conv(x, offsets, gate_logits.sigmoid()).relu()


class _TaskFeature(nn.Module):
    """Makes the features for one task: it weighs the outputs of the tower's layers by attention, and reduces them."""

    def __init__(self, channels: int, layers: int) -> None:
        super().__init__()
        hidden = max(channels // 8, 1)
        self.attention = nn.Sequential(
            head_conv(layers * channels, hidden, 1, std=0.001),
            nn.ReLU(),
            head_conv(hidden, layers, 1, std=0.001),
            nn.Sigmoid(),
        )
        self.reduction = head_conv(layers * channels, channels, 1, norm=group_norm(channels), activation=F.relu)

    def forward(self, layer_outputs: list[Tensor], pooled: Tensor) -> Tensor:
        """Returns (N, C, H, W) from L maps of that shape, and from their (N, L · C, 1, 1) means."""
        weights = self.attention(pooled)
        weighted = [output * weights[:, index : index + 1] for index, output in enumerate(layer_outputs)]
        return self.reduction(torch.cat(weighted, dim=1))
