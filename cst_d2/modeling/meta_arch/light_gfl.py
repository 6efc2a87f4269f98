"""The default detector: GFL's outputs from short towers, with task-aligned assignment from the first step."""

from typing import override

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

from cst_d2.modeling.dense_heads.assigners import Assignment, assign_aligned
from cst_d2.modeling.dense_heads.cells import SIDE_BINS, Cells, boxes_from_distances, distances_to_sides
from cst_d2.modeling.dense_heads.losses import distribution_focal_loss, quality_focal_loss
from cst_d2.modeling.dense_heads.refiner import BoxRefiner
from cst_d2.modeling.detector import DETECTOR_REGISTRY
from cst_d2.modeling.layers import conv_block, head_conv
from cst_d2.modeling.meta_arch.dense import PRIOR_BIAS, DenseDetector, LevelOutputs
from cst_d2.modeling.targets import Targets
from cst_d2.structures.features import Features

_CELLS_PER_OBJECT = 10
_GIOU_WEIGHT, _DFL_WEIGHT = 2, 0.4
_REFINED_SCORE = 0.1  # weaker detections are many, and not worth the refiner's time


@DETECTOR_REGISTRY.register()
class LightGFL(DenseDetector):
    """A one-stage head that is small enough to train on a CPU, made for `FrozenViTPyramid`.

    Its towers read the first MODEL.FPN.OUT_CHANNELS channels of a level. Any further ones are that backbone's class
    probe, and are added to the class logits. Unlike in GFL, distances are measured from the centre of a cell. After
    NMS, each box is averaged with its neighbours and, with MODEL.DENSE.REFINE, corrected by a `BoxRefiner`.
    """

    class_layers = ("class_logits.", "backbone.class_probe.")

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        width, depth = cfg.MODEL.FPN.OUT_CHANNELS, cfg.MODEL.DENSE.NUM_CONVS
        self.width: int = width
        self.class_tower = nn.Sequential(*(conv_block(width, width) for _ in range(depth - 1)))
        self.box_tower = nn.Sequential(*(conv_block(width, width) for _ in range(depth)))
        self.class_logits = head_conv(width, cfg.MODEL.ROI_HEADS.NUM_CLASSES, 1, bias=PRIOR_BIAS)
        self.side_logits = head_conv(width, 4 * SIDE_BINS, 1)
        with torch.no_grad():  # boxes start three strides wide, not sixteen, so that small objects find cells
            self.side_logits.bias.copy_(-0.5 * torch.arange(SIDE_BINS).repeat(4))
        self.refiner = BoxRefiner(self.backbone.fine_channels, width // 2) if cfg.MODEL.DENSE.REFINE else None

    @override
    def head(self, level: Tensor, scale: Tensor) -> LevelOutputs:
        probe_logits = level[:, self.width :].float() if self.channels > self.width else 0
        level = level[:, : self.width].contiguous(memory_format=torch.channels_last)
        vectors = self.class_tower(level)
        side_logits = self.side_logits(self.box_tower(level))
        # These boxes need no gradient, because `losses` decodes its few positive cells again.
        with torch.no_grad(), torch.autocast(level.device.type, enabled=False):
            image_count, _, height, width = side_logits.shape
            logits_by_side = side_logits.permute(0, 2, 3, 1).reshape(image_count, height, width, 4, SIDE_BINS)
            distances = _mean_bin(logits_by_side).permute(0, 3, 1, 2)
        log_scores = F.logsigmoid(self.class_logits(vectors).float() + probe_logits)
        return LevelOutputs(log_scores, boxes_from_distances(level, distances) + 0.5, vectors, raw=side_logits)

    @override
    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        outputs = super().run_heads(features, boxes, masks)
        if self.refiner is not None:  # like a mask head, it runs on the final detections
            outputs.append(self.refiner(features.maps, self.scales.new_ones(1, masks, 4)))
        return outputs

    @override
    def final_boxes(
        self, maps: dict[str, Tensor], kept: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor
    ) -> Tensor:
        voted = self.merge_boxes(kept, boxes, scores, classes)
        if self.refiner is None or not self.refining:
            return voted
        # The strong boxes come first. They are counted by a shape, which stays a variable in a trace.
        strong_count = (scores[kept] > _REFINED_SCORE).nonzero().shape[0]
        spare_box = boxes.new_ones(1, 4)  # some of ONNX Runtime's layers refuse an empty batch
        refined = self.refiner.refine(maps, torch.cat([voted[:strong_count], spare_box]))
        return torch.cat([refined[:-1], voted[strong_count:]])

    def merge_boxes(self, kept: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor) -> Tensor:
        """Returns each kept box as the mean of itself and its weaker neighbours, weighted by score · IoU (box voting).

        The arguments and the result are those of `final_boxes`.
        """
        iou = box_iou(boxes[kept], boxes)
        is_voter = (iou > self.nms_iou) & (classes[kept][:, None] == classes) & (scores[kept][:, None] >= scores)
        votes = iou * scores * is_voter.float()
        with torch.autocast(kept.device.type, enabled=False):
            return votes @ boxes / (votes @ torch.ones_like(boxes))

    @override
    def assign(self, cells: Cells, image: int, usable: Tensor, labels: Instances, progress: float) -> Assignment:
        """Assigns to each box those cells inside it that have the highest √score · IoU⁴."""
        boxes = labels.gt_boxes.tensor
        cell_centres = cells.points[usable] + cells.strides[usable, None] / 2
        box_centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        least_reach = self.strides[0] / 2 + 0.1  # so that even a tiny box has a cell
        reach = ((boxes[:, 2:] - boxes[:, :2]) / 2).clamp(min=least_reach)
        is_within_x = (cell_centres[:, 0] - box_centres[:, :1]).abs_() < reach[:, :1]
        is_within_y = (cell_centres[:, 1] - box_centres[:, 1:]).abs_() < reach[:, 1:]
        root_scores = (cells.log_scores[image, usable].T / 2).exp()[labels.gt_classes]
        scores_inside = root_scores * (is_within_x & is_within_y)
        return assign_aligned(None, cells.boxes[image, usable], scores_inside, boxes, _CELLS_PER_OBJECT, power=4)

    @override
    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        cells = self.predict(features.maps)
        assigned = self.cell_targets(cells, targets)
        total_quality = assigned.quality.sum().clamp(min=len(targets))
        class_loss = assigned.class_loss(quality_focal_loss, cells.log_scores, assigned.quality)
        losses = {"loss_cls": class_loss / total_quality}
        if not targets.regress:
            return losses

        weights = assigned.quality * assigned.box_weights / total_quality
        strides = cells.strides[assigned.cell, None]
        side_logits = cells.raw[assigned.image, assigned.cell].unflatten(1, (4, SIDE_BINS)).float()
        true_distances = distances_to_sides(cells.points[assigned.cell] + strides / 2, assigned.boxes) / strides
        with torch.autocast(self.device.type, enabled=False):
            predicted_boxes = _around_origin(_mean_bin(side_logits))
            box_errors = generalized_box_iou_loss(predicted_boxes, _around_origin(true_distances))
            losses["loss_box_reg"] = _GIOU_WEIGHT * (weights * box_errors).sum()
        side_errors = distribution_focal_loss(side_logits, true_distances).mean(dim=1)
        losses["loss_dfl"] = _DFL_WEIGHT * (weights * side_errors).sum()
        if self.refiner is not None:
            losses["loss_refine"] = self.refiner.loss(features.maps, targets)
        return losses


def _mean_bin(logits: Tensor) -> Tensor:
    """Returns (...), the mean of each distribution whose (..., bins) logits are given."""
    return logits.float().softmax(dim=-1) @ torch.arange(SIDE_BINS, device=logits.device, dtype=torch.float32)


def _around_origin(distances: Tensor) -> Tensor:
    """Returns the (P, 4) boxes whose left, top, right and bottom have these (P, 4) distances from the origin."""
    return torch.cat([-distances[:, :2], distances[:, 2:]], dim=1)
