"""Cascade R-CNN (Cai and Vasconcelos, 2018), Cascade Mask R-CNN, and Hybrid Task Cascade (Chen et al., 2019)."""

from collections.abc import Iterator
from typing import Any, override

import torch
from detectron2.config import CfgNode
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.detector import DETECTOR_REGISTRY, Detector
from cst_d2.modeling.kernels.roi_align import pool
from cst_d2.modeling.proposal_generator.rpn import SampledRPN
from cst_d2.modeling.roi_heads.mask_head import MaskHead, mask_targets
from cst_d2.modeling.roi_heads.roi_heads import SampledBoxes, WeightedROIHeads
from cst_d2.modeling.targets import Targets
from cst_d2.structures.boxes import clip_boxes
from cst_d2.structures.features import Features


@DETECTOR_REGISTRY.register()
class CascadeRCNN(Detector):
    """A chain of Faster R-CNN's box heads, each of which works on the boxes that the one before it has corrected.

    Each stage's losses count half as much as those of the stage before it. With MODEL.MASK_ON, every stage also has a
    mask head. With MODEL.ROI_BOX_CASCADE_HEAD.HYBRID it is Hybrid Task Cascade: a mask head then learns from the boxes
    that its stage has corrected, and reads the features of the mask head before it.
    """

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        shapes = self.backbone.output_shape()
        self.proposal_generator = SampledRPN(cfg, shapes)
        self.stages: Any = nn.ModuleList(WeightedROIHeads(stage_cfg, shapes) for stage_cfg in _stage_configs(cfg))
        self.hybrid: bool = cfg.MODEL.ROI_BOX_CASCADE_HEAD.HYBRID
        self.has_masks = cfg.MODEL.MASK_ON

        mask_cfg = cfg.MODEL.ROI_MASK_HEAD
        levels = [shapes[name] for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]
        self.mask_pooler = ROIPooler(
            output_size=mask_cfg.POOLER_RESOLUTION,
            scales=[1 / level.stride for level in levels],
            sampling_ratio=mask_cfg.POOLER_SAMPLING_RATIO,
            pooler_type=mask_cfg.POOLER_TYPE,
        )
        self.mask_heads: Any = nn.ModuleList(
            MaskHead(
                inputs=levels[0].channels,
                width=mask_cfg.CONV_DIM,
                depth=mask_cfg.NUM_CONV,
                classes=cfg.MODEL.ROI_HEADS.NUM_CLASSES,
                linked=self.hybrid and index > 0,
            )
            for index in range(len(self.stages) if self.has_masks else 0)
        )
        patterns = ("stages.{}.box_predictor.cls_score.", "mask_heads.{}.predictor.")
        self.class_layers = tuple(pattern.format(index) for pattern in patterns for index in range(len(self.stages)))

    @override
    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        boxes, losses = self._propose(features, targets)
        for index, stage in enumerate(self.stages):
            sampled = stage.sample(boxes, targets)
            vectors = stage.embed(features, list(sampled.boxes))
            stage_losses = stage.losses_on(sampled, vectors, targets)
            boxes = _next_proposals(stage, sampled, vectors, features.image_sizes)
            if self.has_masks and targets.regress:
                if all(labels.has("gt_masks") for labels in targets):
                    mask_boxes = stage.sample(boxes, targets) if self.hybrid else sampled
                    stage_losses["loss_mask"] = self._mask_loss(index, features, mask_boxes, targets)
                else:  # pseudo-labels have no masks
                    stage_losses["loss_mask"] = sampled.boxes.new_zeros(())
            losses |= {f"{name}_stage{index + 1}": loss / 2**index for name, loss in stage_losses.items()}
        return losses

    @override
    @torch.no_grad()
    def detect(self, features: Features, min_score: float | None = None) -> list[Instances]:
        """Detects objects with the last stage's boxes, and with the mean of all stages' class logits."""
        boxes, _ = self._propose(features)
        last_stage = self.stages[-1]
        stage_logits = []
        for stage in self.stages:
            logits, deltas = stage.box_predictor(stage.embed(features, boxes))
            stage_logits.append(logits.float())
            if stage is not last_stage:
                boxes = _corrected(stage, deltas, boxes, features.image_sizes)
        return last_stage.select(features, boxes, torch.stack(stage_logits).mean(dim=0), deltas, min_score)

    @override
    def classify(self, features: Features, boxes: list[Boxes]) -> Tensor:
        corners = [image_boxes.tensor for image_boxes in boxes]
        stage_logits = [stage.box_predictor.cls_score(stage.embed(features, corners)).float() for stage in self.stages]
        return torch.stack(stage_logits).mean(dim=0).softmax(dim=1)

    @override
    def embed(self, features: Features, boxes: list[Boxes]) -> Tensor:
        return self.stages[-1].embed(features, [image_boxes.tensor for image_boxes in boxes])

    @override
    def segment(self, features: Features, detections: list[Instances]) -> Tensor:
        pooled = self._pool_for_masks(features, [image.pred_boxes.tensor for image in detections])
        return self.mask_probabilities(pooled, torch.cat([image.pred_classes for image in detections]))

    def mask_probabilities(self, pooled: Tensor, classes: Tensor) -> Tensor:
        """Returns (R, 2S, 2S), the mean of all stages' masks, from R boxes' (R, C, S, S) features and their classes."""
        mask_features, masks = pooled, []
        for head in self.mask_heads:
            mask_features = head(pooled, mask_features)
            masks.append(head.logits(mask_features, classes).sigmoid())
        return torch.stack(masks).mean(dim=0)

    @override
    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        outputs = self.proposal_generator.run_head(features)
        for stage in self.stages:
            outputs += stage.run_head(features, boxes)
        if self.has_masks:
            level = features.maps[self.stages[0].box_in_features[0]]
            pooled = level.new_zeros(masks, level.shape[1], *self.mask_pooler.output_size)
            outputs.append(self.mask_probabilities(pooled, level.new_zeros(masks).long()))
        return outputs

    def _propose(self, features: Features, targets: Targets | None = None) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Returns each image's (P, 4) proposals, and the RPN's losses."""
        proposals, losses = self.proposal_generator(features, features.maps, targets)
        return [image_proposals.proposal_boxes.tensor for image_proposals in proposals], losses

    def _pool_for_masks(self, features: Features, boxes: list[Tensor]) -> Tensor:
        return pool(self.mask_pooler, [features.maps[name] for name in self.stages[0].box_in_features], boxes)

    def _mask_loss(self, stage_index: int, features: Features, sampled: SampledBoxes, targets: Targets) -> Tensor:
        """Returns the binary cross-entropy of one stage's masks, over the foreground boxes whose objects have masks."""
        mask_side = 2 * self.mask_pooler.output_size[0]
        boxes, classes, true_masks = [], [], []
        for image, labels in enumerate(targets):
            has_mask = labels.gt_masks.flatten(1).any(dim=1)
            rows = sampled.foreground[image].nonzero()[:, 0]
            rows = rows[has_mask[sampled.matched[image, rows]]]
            boxes.append(sampled.boxes[image, rows])
            classes.append(sampled.classes[image, rows])
            if len(rows):
                true_masks.append(mask_targets(labels, sampled.matched[image, rows], boxes[-1], mask_side))
        if not true_masks:
            return sampled.boxes.new_zeros(())

        mask_features = pooled = self._pool_for_masks(features, boxes)
        first_index = 0 if self.hybrid else stage_index
        for head in self.mask_heads[first_index : stage_index + 1]:
            mask_features = head(pooled, mask_features)
        logits = self.mask_heads[stage_index].logits(mask_features, torch.cat(classes))
        return F.binary_cross_entropy_with_logits(logits, torch.cat(true_masks))


def _stage_configs(cfg: CfgNode) -> Iterator[CfgNode]:
    """Yields, for each stage, the config of a plain box head with that stage's IoU threshold and delta weights."""
    cascade = cfg.MODEL.ROI_BOX_CASCADE_HEAD
    for iou, delta_weights in zip(cascade.IOUS, cascade.BBOX_REG_WEIGHTS, strict=True):
        stage_cfg = cfg.clone()
        stage_cfg.defrost()
        stage_cfg.MODEL.MASK_ON = False
        stage_cfg.MODEL.ROI_HEADS.IOU_THRESHOLDS = [iou]
        stage_cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS = delta_weights
        stage_cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG = True
        yield stage_cfg


@torch.no_grad()
def _next_proposals(
    stage: WeightedROIHeads, sampled: SampledBoxes, vectors: Tensor, image_sizes: list[tuple[int, int]]
) -> list[Tensor]:
    """Returns the proposals that a stage has sampled, as it corrects them. The next stage adds the targets anew."""
    corrected = _corrected(stage, stage.box_predictor.bbox_pred(vectors), list(sampled.boxes), image_sizes)
    is_proposal = (sampled.foreground | sampled.background) & ~sampled.is_target
    return [boxes[kept & Boxes(boxes).nonempty()] for boxes, kept in zip(corrected, is_proposal, strict=True)]


def _corrected(
    stage: WeightedROIHeads, deltas: Tensor, boxes: list[Tensor], image_sizes: list[tuple[int, int]]
) -> list[Tensor]:
    """Returns each image's boxes after a stage's (R, 4) `deltas`, clipped to the image."""
    if not len(deltas):
        return boxes
    moved = stage.box_predictor.box2box_transform.apply_deltas(deltas, torch.cat(boxes)).nan_to_num(0, 0, 0)
    moved_by_image = moved.split([len(image_boxes) for image_boxes in boxes])
    return [clip_boxes(image_boxes, size) for image_boxes, size in zip(moved_by_image, image_sizes, strict=True)]
