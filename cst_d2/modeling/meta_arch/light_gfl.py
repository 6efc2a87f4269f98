"""The default detector's head: GFL's outputs from short towers, with task-aligned assignment from the first step."""

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

from cst_d2.modeling.backbone.frozen_vit import conv_block
from cst_d2.modeling.dense_heads.assigners import Assignment, assign_aligned, distances
from cst_d2.modeling.dense_heads.losses import distribution_focal_loss, quality_focal_loss
from cst_d2.modeling.dense_heads.refiner import BoxRefiner
from cst_d2.modeling.detector import DETECTOR_REGISTRY, Features, Targets
from cst_d2.modeling.meta_arch.dense import PRIOR_BIAS, Cells, DenseDetector, boxes_from_distances, conv

_BINS = 17  # a side lies 0 to 16 strides from its cell's centre
_CANDIDATES = 10  # cells for each object
_REFINED_SCORE = 0.1  # weaker detections are many, and not worth the time


@DETECTOR_REGISTRY.register()
class LightGFL(DenseDetector):
    class_layers = ("class_logits.", "backbone.class_probe.")

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.width = width = cfg.MODEL.FPN.OUT_CHANNELS  # any further channels of a level are added to the class logits
        depth = cfg.MODEL.DENSE.NUM_CONVS
        self.class_tower = nn.Sequential(*(conv_block(width, width) for _ in range(depth - 1)))
        self.box_tower = nn.Sequential(*(conv_block(width, width) for _ in range(depth)))
        self.class_logits = conv(width, cfg.MODEL.ROI_HEADS.NUM_CLASSES, 1, bias=PRIOR_BIAS)
        self.side_logits = conv(width, 4 * _BINS, 1)
        with torch.no_grad():  # boxes start three strides wide, not sixteen, so that small objects find cells
            self.side_logits.bias.copy_(-0.5 * torch.arange(_BINS).repeat(4))
        self.refiner = BoxRefiner(self.backbone.fine_channels, width // 2) if cfg.MODEL.DENSE.REFINE else None

    def head(self, level: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        prior = level[:, self.width :].float() if self.channels > self.width else 0
        level = level[:, : self.width].contiguous(memory_format=torch.channels_last)
        vectors, logits = self.class_tower(level), self.side_logits(self.box_tower(level))
        with torch.no_grad(), torch.autocast(level.device.type, enabled=False):  # `losses` decodes its few cells again
            count, _, height, width = logits.shape
            sides = _expected(logits.permute(0, 2, 3, 1).reshape(count, height, width, 4, _BINS)).permute(0, 3, 1, 2)
        log_scores = F.logsigmoid(self.class_logits(vectors).float() + prior)
        return log_scores, boxes_from_distances(level, sides) + 0.5, vectors, logits

    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        refined = [self.refiner(features.maps, self.scales.new_ones(1, masks, 4))] if self.refiner else []
        return super().run_heads(features, boxes, masks) + refined

    def final_boxes(
        self, maps: dict[str, Tensor], kept: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor
    ) -> Tensor:
        merged = self.merge_boxes(kept, boxes, scores, classes)
        if self.refiner is None or not self.refining:
            return merged
        # They are sorted by score. One box more, because some of onnxruntime's layers refuse an empty batch.
        count = (scores[kept] > _REFINED_SCORE).nonzero().shape[0]
        refined = self.refiner.refine(maps, torch.cat([merged[:count], boxes.new_ones(1, 4)]))
        return torch.cat([refined[:-1], merged[count:]])

    def merge_boxes(self, kept: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor) -> Tensor:
        """Box voting: a kept box becomes the mean of itself and its weaker neighbours, weighted by score · IoU."""
        iou = box_iou(boxes[kept], boxes)
        voters = (iou > self.nms_iou) & (classes[kept][:, None] == classes) & (scores[kept][:, None] >= scores)
        votes = iou * scores * voters.float()
        with torch.autocast(kept.device.type, enabled=False):
            return votes @ boxes / (votes @ torch.ones_like(boxes))

    def assign(self, cells: Cells, image: int, usable: Tensor, labels: Instances, progress: float) -> Assignment:
        boxes, points = labels.gt_boxes.tensor, cells.points[usable] + cells.strides[usable, None] / 2
        reach = ((boxes[:, 2:] - boxes[:, :2]) / 2).clamp(min=self.strides[0] / 2 + 0.1)  # a tiny box has a cell too
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        x, y = ((points[:, axis] - centres[:, axis, None]).abs_() < reach[:, axis, None] for axis in (0, 1))
        roots = (cells.log_scores[image, usable].T / 2).exp()[labels.gt_classes]
        return assign_aligned(None, cells.boxes[image, usable], roots * (x & y), boxes, _CANDIDATES, power=4)

    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        cells = self.predict(features.maps)
        wanted = self.cell_targets(cells, targets)
        total = wanted.quality.sum().clamp(min=len(cells.boxes))
        losses = {"loss_cls": wanted.class_loss(quality_focal_loss, cells.log_scores, wanted.quality) / total}
        if targets.regress:
            weights, strides = wanted.quality * wanted.box_weights / total, cells.strides[wanted.cell, None]
            logits = cells.raw[wanted.image, wanted.cell].unflatten(1, (4, _BINS)).float()
            sides = distances(cells.points[wanted.cell] + strides / 2, wanted.boxes) / strides
            with torch.autocast(self.device.type, enabled=False):
                around_cell = (torch.cat([-each[:, :2], each[:, 2:]], dim=1) for each in (_expected(logits), sides))
                losses["loss_box_reg"] = 2 * (weights * generalized_box_iou_loss(*around_cell)).sum()
            losses["loss_dfl"] = 0.4 * (weights * distribution_focal_loss(logits, sides).mean(dim=1)).sum()
            if self.refiner is not None:
                losses["loss_refine"] = self.refiner.loss(features.maps, targets.instances)
        return losses


def _expected(logits: Tensor) -> Tensor:
    """The mean of the distribution over the bins on the last axis."""
    return logits.float().softmax(dim=-1) @ torch.arange(_BINS, device=logits.device, dtype=torch.float32)
