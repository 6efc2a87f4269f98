"""Generalized Focal Loss (Li et al., 2020)."""

from typing import override

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss

from cst_d2.modeling.dense_heads.cells import SIDE_BINS, boxes_from_distances, distances_to_sides
from cst_d2.modeling.dense_heads.losses import distribution_focal_loss, quality_focal_loss
from cst_d2.modeling.detector import DETECTOR_REGISTRY
from cst_d2.modeling.layers import conv_norm_relu, head_conv
from cst_d2.modeling.matching import paired_iou
from cst_d2.modeling.meta_arch.dense import PRIOR_BIAS, DenseDetector, LevelOutputs
from cst_d2.modeling.targets import Targets
from cst_d2.structures.features import Features

_GIOU_WEIGHT, _DFL_WEIGHT = 2, 0.25


@DETECTOR_REGISTRY.register()
class GFL(DenseDetector):
    """A one-stage detector whose class score is also its box's IoU, and which predicts each side as a distribution."""

    class_layers = ("class_logits.",)

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        width, depth = self.channels, cfg.MODEL.DENSE.NUM_CONVS
        self.class_tower = nn.Sequential(*(conv_norm_relu(width) for _ in range(depth)))
        self.box_tower = nn.Sequential(*(conv_norm_relu(width) for _ in range(depth)))
        self.class_logits = head_conv(width, cfg.MODEL.ROI_HEADS.NUM_CLASSES, bias=PRIOR_BIAS)
        self.side_logits = head_conv(width, 4 * SIDE_BINS)

    @override
    def head(self, level: Tensor, scale: Tensor) -> LevelOutputs:
        vectors = self.class_tower(level)
        side_logits = self.side_logits(self.box_tower(level)).float() * scale
        bins = torch.arange(SIDE_BINS, device=level.device)[:, None, None]
        means = [(side.softmax(dim=1) * bins).sum(1, keepdim=True) for side in side_logits.split(SIDE_BINS, dim=1)]
        distances = torch.cat(means, dim=1)
        log_scores = F.logsigmoid(self.class_logits(vectors).float())
        return LevelOutputs(log_scores, boxes_from_distances(level, distances), vectors, raw=side_logits)

    @override
    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        cells = self.predict(features.maps)
        assigned = self.cell_targets(cells, targets)
        positives = assigned.positive.nonzero(as_tuple=True)
        boxes, true_boxes = cells.boxes[positives], assigned.boxes[positives]

        iou = torch.zeros_like(assigned.quality).index_put_(positives, paired_iou(boxes.detach(), true_boxes))
        class_loss = assigned.class_loss(quality_focal_loss, cells.log_scores, iou)
        losses = {"loss_cls": class_loss / assigned.positive.sum(dim=1).clamp(min=1).sum()}
        if targets.regress:
            confidence = cells.log_scores[positives].detach().amax(dim=1).exp()
            weights = confidence * assigned.box_weights[positives] / confidence.sum().clamp(min=1)
            _, positive_cells = positives
            true_distances = distances_to_sides(cells.points[positive_cells], true_boxes)
            true_distances = true_distances / cells.strides[positive_cells, None]
            side_logits = cells.raw[positives].unflatten(1, (4, SIDE_BINS))
            side_errors = distribution_focal_loss(side_logits, true_distances).mean(dim=1)
            losses["loss_box_reg"] = _GIOU_WEIGHT * (weights * generalized_box_iou_loss(boxes, true_boxes)).sum()
            losses["loss_dfl"] = _DFL_WEIGHT * (weights * side_errors).sum()
        return losses
