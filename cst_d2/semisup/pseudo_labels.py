"""A teacher's confident detections as targets, each weighted by how far a second network agrees (DCR)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.modeling.detector import Detector
from cst_d2.modeling.sharing import View
from cst_d2.semisup.dcr import js_consistency, l1_consistency
from cst_d2.semisup.quota import DECAY, ClassQuota

_COUNTED_VIEWS = 128  # the quota remembers at least so many; with a cache, a step labels few new ones


@dataclass(frozen=True, kw_only=True)
class PseudoLabeler:
    threshold: float  # τ
    consistency: Callable[[Tensor, Tensor], Tensor] | None  # None gives every box the weight 1
    partner: str = "other_teacher"
    unsure_threshold: float = 1.0
    quota: ClassQuota | None = None

    @classmethod
    def from_config(cls, cfg: CfgNode) -> PseudoLabeler:
        semi, dcr = cfg.SEMISUPNET, cfg.SEMISUPNET.DCR
        cached, classes = cfg.INPUT.CACHE, cfg.MODEL.ROI_HEADS.NUM_CLASSES
        decay = max(DECAY, 1 - cached.VIEWS_PER_STEP / _COUNTED_VIEWS) if cached.MEGABYTES else DECAY
        quota = ClassQuota(share=semi.CLASS_QUOTA, teachers=semi.PAIRS, classes=classes, decay=decay)
        measure = l1_consistency if dcr.MEASURE == "l1" else partial(js_consistency, power=dcr.JS_POWER)
        return cls(
            threshold=semi.BBOX_THRESHOLD,
            consistency=measure if dcr.ENABLED else None,
            partner=dcr.PARTNER,
            unsure_threshold=semi.UNSURE_THRESHOLD,
            quota=quota if semi.CLASS_QUOTA else None,
        )

    def pairs(self, teachers: Sequence[Detector], students: Sequence[Detector]) -> list[tuple[Detector, Detector]]:
        """Each teacher, and the network that DCR compares it with."""
        partners = {"other_teacher": teachers[::-1], "own_student": students, "other_student": students[::-1]}
        return list(zip(teachers, partners[self.partner], strict=True))

    def needed_scores(self, teacher: int, classes: Tensor) -> Tensor:
        """What a box of each of `classes` must score at present, to be a label of that teacher."""
        by_quota = self.quota.thresholds()[teacher][classes] if self.quota else torch.zeros_like(classes).float()
        return by_quota.clamp(min=self.threshold)

    @torch.no_grad()
    def __call__(self, weak: View, teachers: Sequence[Detector], students: Sequence[Detector]) -> list[list[Instances]]:
        """For each teacher and image: `gt_boxes`, `gt_classes`, `scores`, the consistency as `gt_weights`, and
        `gt_ignore` on the boxes that score too low to be labels.
        """
        features = cache(weak)  # a network that detects and is also a DCR partner runs its backbone once
        floor = min(self.threshold, self.unsure_threshold)
        found = [teacher.detect(features(teacher), floor) for teacher in teachers]
        pairs = self.pairs(teachers, students)

        @cache
        def opinions(network: Detector) -> dict[int, Tensor]:
            """By teacher, its (R, K + 1) distributions for the boxes of the teachers that it judges, from one call."""
            judged = [index for index, pair in enumerate(pairs) if network in pair]
            by_image = list(zip(*([image.pred_boxes for image in found[index]] for index in judged), strict=True))
            rows = network.classify(features(network), [Boxes.cat(list(own)) for own in by_image])
            parts = rows.split([len(boxes) for own in by_image for boxes in own])
            return {index: torch.cat(parts[turn :: len(judged)]) for turn, index in enumerate(judged)}

        labels = []
        for index, (images, pair) in enumerate(zip(found, pairs, strict=True)):
            weights = torch.ones(sum(map(len, images)), device=pair[0].device)
            if self.consistency and len(weights):
                weights = self.consistency(*(opinions(network)[index] for network in pair))
            labels.append(self._as_targets(index, images, weights))
        return labels

    def _as_targets(self, teacher: int, found: list[Instances], weights: Tensor) -> list[Instances]:
        scores, boxes = torch.cat([image.scores for image in found]), Boxes.cat([image.pred_boxes for image in found])
        needed = self.needed_scores(teacher, torch.cat([image.pred_classes for image in found]))
        sure = (scores >= needed) & boxes.nonempty()
        by_image = (values.split(list(map(len, found))) for values in (weights, ~sure))
        return [
            Instances(
                image.image_size,
                gt_boxes=image.pred_boxes,
                gt_classes=image.pred_classes,
                gt_weights=own_weights,
                gt_ignore=unsure,
                scores=image.scores,
            )
            for image, own_weights, unsure in zip(found, *by_image, strict=True)
        ]
