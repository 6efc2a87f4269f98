"""Cascade R-CNN (Cai and Vasconcelos, 2018), with a mask head at each stage or none; and Hybrid Task Cascade."""

from collections.abc import Iterator
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.detector import DETECTOR_REGISTRY, Detector, Features, Targets
from cst_d2.modeling.kernels.roi_align import pool
from cst_d2.modeling.proposal_generator.rpn import SampledRPN
from cst_d2.modeling.roi_heads.mask_head import MaskHead, mask_targets
from cst_d2.modeling.roi_heads.roi_heads import SampledBoxes, WeightedROIHeads
from cst_d2.structures.boxes import clip_boxes


def _stage_configs(cfg: CfgNode) -> Iterator[CfgNode]:
    cascade = cfg.MODEL.ROI_BOX_CASCADE_HEAD
    for iou, weights in zip(cascade.IOUS, cascade.BBOX_REG_WEIGHTS, strict=True):
        stage = cfg.clone()
        stage.defrost()
        stage.MODEL.MASK_ON = False
        stage.MODEL.ROI_HEADS.IOU_THRESHOLDS = [iou]
        stage.MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS, stage.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG = weights, True
        yield stage


@DETECTOR_REGISTRY.register()
class CascadeRCNN(Detector):
    """Each stage is a Faster R-CNN box head. It trains on the boxes of the stage before, with half its loss weight."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        model = cfg.MODEL
        shapes, mask = self.backbone.output_shape(), model.ROI_MASK_HEAD
        self.proposal_generator = SampledRPN(cfg, shapes)
        self.stages: Any = nn.ModuleList(WeightedROIHeads(stage, shapes) for stage in _stage_configs(cfg))
        self.hybrid: bool = model.ROI_BOX_CASCADE_HEAD.HYBRID
        levels = [shapes[name] for name in model.ROI_HEADS.IN_FEATURES]
        self.mask_pooler = ROIPooler(
            mask.POOLER_RESOLUTION, [1 / level.stride for level in levels], mask.POOLER_SAMPLING_RATIO, mask.POOLER_TYPE
        )
        self.mask_heads: Any = nn.ModuleList(
            MaskHead(
                inputs=levels[0].channels,
                width=mask.CONV_DIM,
                depth=mask.NUM_CONV,
                classes=model.ROI_HEADS.NUM_CLASSES,
                linked=self.hybrid and index > 0,
            )
            for index in range(len(self.stages) * model.MASK_ON)
        )
        self.has_masks = model.MASK_ON
        layers = ("stages.{}.box_predictor.cls_score.", "mask_heads.{}.predictor.")
        self.class_layers = tuple(name.format(index) for name in layers for index in range(len(self.stages)))

    @torch.no_grad()
    def detect(self, features: Features, min_score: float | None = None) -> list[Instances]:
        boxes, logits = self.proposal_generator.propose(features)[0], []
        for stage in self.stages:
            scores, deltas = stage.box_predictor(stage.embed(features, boxes))
            logits.append(scores.float())
            if stage is not self.stages[-1]:
                boxes = _moved(stage, deltas, boxes, features)
        return self.stages[-1].select(features, boxes, torch.stack(logits).mean(dim=0), deltas, min_score)

    def classify(self, features: Features, boxes: list[Boxes]) -> Tensor:
        corners = [image.tensor for image in boxes]
        logits = [stage.box_predictor.cls_score(stage.embed(features, corners)).float() for stage in self.stages]
        return torch.stack(logits).mean(dim=0).softmax(dim=1)

    def embed(self, features: Features, boxes: list[Boxes]) -> Tensor:
        return self.stages[-1].embed(features, [image.tensor for image in boxes])

    def segment(self, features: Features, found: list[Instances]) -> Tensor:
        pooled = self._pool_masks(features, [image.pred_boxes.tensor for image in found])
        return self.mask_probabilities(pooled, torch.cat([image.pred_classes for image in found]))

    def mask_probabilities(self, pooled: Tensor, classes: Tensor) -> Tensor:
        """(R, S, S): the mean of the stages' masks, from R boxes' pooled features (R, C, S/2, S/2) and classes."""
        flow, masks = pooled, []
        for head in self.mask_heads:
            flow = head(pooled, flow)
            masks.append(head.logits(flow, classes).sigmoid())
        return torch.stack(masks).mean(dim=0)

    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        outputs = self.proposal_generator.run_head(features)
        outputs += [each for stage in self.stages for each in stage.run_head(features, boxes)]
        if self.has_masks:
            level = features.maps[self.stages[0].box_in_features[0]]
            pooled = level.new_zeros(masks, level.shape[1], *self.mask_pooler.output_size)
            outputs.append(self.mask_probabilities(pooled, level.new_zeros(masks).long()))
        return outputs

    def _pool_masks(self, features: Features, boxes: list[Tensor]) -> Tensor:
        return pool(self.mask_pooler, [features.maps[name] for name in self.stages[0].box_in_features], boxes)

    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        boxes, losses = self.proposal_generator.propose(features, targets)
        for index, stage in enumerate(self.stages):
            sampled = stage.sample(boxes, targets)
            vectors = stage.embed(features, list(sampled.boxes))
            own = stage.losses_on(sampled, vectors, targets)
            with torch.no_grad():
                moved = _moved(stage, stage.box_predictor.bbox_pred(vectors), list(sampled.boxes), features)
                proposed = (sampled.foreground | sampled.background) & ~sampled.is_target
                boxes = [image[kept & Boxes(image).nonempty()] for image, kept in zip(moved, proposed, strict=True)]
            if self.has_masks and targets.regress:
                own["loss_mask"] = own["loss_cls"].new_zeros(())
                if all(labels.has("gt_masks") for labels in targets.instances):  # pseudo-labels have none
                    sampled = stage.sample(boxes, targets) if self.hybrid else sampled
                    own["loss_mask"] = self._mask_loss(index, features, sampled, targets.instances)
            losses |= {f"{name}_stage{index + 1}": loss / 2**index for name, loss in own.items()}
        return losses

    def _mask_loss(self, stage: int, features: Features, sampled: SampledBoxes, instances: list[Instances]) -> Tensor:
        """Binary cross-entropy of one stage's masks, over the foreground boxes whose objects have masks."""
        boxes, classes, wanted = [], [], []
        for image, labels in enumerate(instances):
            rows = sampled.foreground[image].nonzero()[:, 0]
            rows = rows[labels.gt_masks.flatten(1).any(dim=1)[sampled.matched[image, rows]]]
            boxes.append(sampled.boxes[image, rows])
            classes.append(sampled.classes[image, rows])
            if len(rows):
                side = 2 * self.mask_pooler.output_size[0]
                wanted.append(mask_targets(labels, sampled.matched[image, rows], boxes[-1], side))
        if not wanted:
            return sampled.boxes.new_zeros(())
        flow = pooled = self._pool_masks(features, boxes)
        for head in self.mask_heads[0 if self.hybrid else stage : stage + 1]:
            flow = head(pooled, flow)
        return F.binary_cross_entropy_with_logits(head.logits(flow, torch.cat(classes)), torch.cat(wanted))


def _moved(stage: WeightedROIHeads, deltas: Tensor, boxes: list[Tensor], features: Features) -> list[Tensor]:
    """Each image's boxes after a stage's (R, 4) `deltas`, clipped to the image."""
    if not len(deltas):
        return boxes
    moved = stage.box_predictor.box2box_transform.apply_deltas(deltas, torch.cat(boxes)).nan_to_num(0, 0, 0)
    return list(map(clip_boxes, moved.split([len(image) for image in boxes]), features.image_sizes, strict=False))
