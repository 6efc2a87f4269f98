"""Generalized Focal Loss (Li et al., 2020): a score that is also the box's quality, and sides as distributions."""

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss

from cst_d2.modeling.dense_heads.assigners import distances
from cst_d2.modeling.dense_heads.losses import distribution_focal_loss, quality_focal_loss
from cst_d2.modeling.detector import DETECTOR_REGISTRY, Features, Targets
from cst_d2.modeling.matching import paired_iou
from cst_d2.modeling.meta_arch.dense import PRIOR_BIAS, DenseDetector, boxes_from_distances, conv, conv_norm_relu

_BINS = 17  # a side lies 0 to 16 strides from its cell


@DETECTOR_REGISTRY.register()
class GFL(DenseDetector):
    class_layers = ("class_logits.",)

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        width, depth = self.channels, cfg.MODEL.DENSE.NUM_CONVS
        self.class_tower = nn.Sequential(*(conv_norm_relu(width) for _ in range(depth)))
        self.box_tower = nn.Sequential(*(conv_norm_relu(width) for _ in range(depth)))
        self.class_logits = conv(width, cfg.MODEL.ROI_HEADS.NUM_CLASSES, bias=PRIOR_BIAS)
        self.side_logits = conv(width, 4 * _BINS)

    def head(self, level: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        vectors = self.class_tower(level)
        logits = self.side_logits(self.box_tower(level)).float() * scale
        bins = torch.arange(_BINS, device=level.device)[:, None, None]
        sides = torch.cat([(side.softmax(dim=1) * bins).sum(1, keepdim=True) for side in logits.split(_BINS, dim=1)], 1)
        return F.logsigmoid(self.class_logits(vectors).float()), boxes_from_distances(level, sides), vectors, logits

    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        cells = self.predict(features.maps)
        wanted = self.cell_targets(cells, targets)
        at = wanted.image, wanted.cell
        boxes = cells.boxes[at]
        positives = (wanted.image[:, None] == torch.arange(len(cells.boxes), device=self.device)).sum(dim=0)
        total = wanted.class_loss(quality_focal_loss, cells.log_scores, paired_iou(boxes.detach(), wanted.boxes))
        losses = {"loss_cls": total / positives.clamp(min=1).sum()}
        if targets.regress:
            confidence = cells.log_scores[at].detach().amax(dim=1).exp()
            weights = confidence * wanted.box_weights / confidence.sum().clamp(min=1)
            sides = distances(cells.points[wanted.cell], wanted.boxes) / cells.strides[wanted.cell, None]
            spread = distribution_focal_loss(cells.raw[at].unflatten(1, (4, _BINS)), sides).mean(dim=1)
            losses["loss_box_reg"] = 2 * (weights * generalized_box_iou_loss(boxes, wanted.boxes)).sum()
            losses["loss_dfl"] = 0.25 * (weights * spread).sum()
        return losses
