"""A teacher's confident detections as targets, each weighted by how far a second network agrees (DCR)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor

from cst_d2.modeling.detector import Detector
from cst_d2.modeling.sharing import View
from cst_d2.semisup.dcr import js_consistency, l1_consistency
from cst_d2.semisup.quota import ClassQuota


@dataclass(frozen=True, kw_only=True)
class PseudoLabeler:
    threshold: float  # τ
    consistency: Callable[[Tensor, Tensor], Tensor] | None  # None gives every box the weight 1
    partner: str = "other_teacher"
    unsure_threshold: float = 1.0
    quota: ClassQuota | None = None

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "PseudoLabeler":
        semi, dcr = cfg.SEMISUPNET, cfg.SEMISUPNET.DCR
        quota = ClassQuota(share=semi.CLASS_QUOTA, teachers=semi.PAIRS, classes=cfg.MODEL.ROI_HEADS.NUM_CLASSES)
        measure = l1_consistency if dcr.MEASURE == "l1" else partial(js_consistency, power=dcr.JS_POWER)
        return cls(
            threshold=semi.BBOX_THRESHOLD,
            consistency=measure if dcr.ENABLED else None,
            partner=dcr.PARTNER,
            unsure_threshold=semi.UNSURE_THRESHOLD,
            quota=quota if semi.CLASS_QUOTA else None,
        )

    @torch.no_grad()
    def __call__(self, weak: View, teachers: Sequence[Detector], students: Sequence[Detector]) -> list[list[Instances]]:
        """For each teacher and image: `gt_boxes`, `gt_classes`, `scores`, the consistency as `gt_weights`, and
        `gt_ignore` on the boxes that score too low to be labels.
        """
        features = cache(weak)  # a network that detects and is also a DCR partner runs its backbone once
        partners = {"other_teacher": teachers[::-1], "own_student": students, "other_student": students[::-1]}
        labels, floor = [], min(self.threshold, self.unsure_threshold)
        for index, (teacher, partner) in enumerate(zip(teachers, partners[self.partner], strict=True)):
            found = teacher.detect(features(teacher), floor)
            boxes = [image.pred_boxes for image in found]
            weights = torch.ones(sum(map(len, boxes)), device=teacher.device)
            if self.consistency and len(weights):
                weights = self.consistency(*(net.classify(features(net), boxes) for net in (teacher, partner)))
            by_image = weights.split([len(image) for image in found])
            labels.append(list(map(partial(self._as_targets, index), found, by_image)))
        return labels

    def _as_targets(self, teacher: int, found: Instances, weights: Tensor) -> Instances:
        sure = (found.scores > self.threshold) & found.pred_boxes.nonempty()
        if self.quota:
            sure &= found.scores >= self.quota.thresholds()[teacher][found.pred_classes]
        return Instances(
            found.image_size,
            gt_boxes=found.pred_boxes,
            gt_classes=found.pred_classes,
            gt_weights=weights,
            gt_ignore=~sure,
            scores=found.scores,
        )
