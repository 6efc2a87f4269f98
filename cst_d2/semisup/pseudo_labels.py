"""A teacher's confident detections as targets, each weighted by how far a second network agrees (DCR)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.data.loader import Batch
from cst_d2.modeling.detector import Detector, Targets
from cst_d2.modeling.sharing import View
from cst_d2.semisup.dcr import js_consistency, l1_consistency

type PseudoLabels = list[list[Instances]]
"""By teacher and then by image: `gt_boxes`, `gt_classes`, `scores`, the consistency as `gt_weights`, and `gt_ignore`
on boxes that score too low to be objects and too high to be background."""

type Judges = tuple[Detector, Detector]
"""A teacher, and the network that DCR compares it with."""


@dataclass(kw_only=True)
class PseudoLabeler:
    """Makes pseudo-labels from the teachers' detections, and a student's targets from those.

    Attributes:
        threshold: τ, the score that makes a detection a pseudo-label.
        consistency: Equation 4 or 5. None gives every box the weight 1.
        partner: Whom DCR compares a teacher with: `other_teacher`, `own_student` or `other_student` (Table 6).
        separate_means: Whether foreground and background each have their own mean, as Equation 6 is printed.

    These go beyond the paper, and do nothing by default:
        unsure_threshold: A box between this score and τ is trained neither as an object nor as background.
        regress_boxes: Whether the students also learn the corners of pseudo-boxes.
        class_thresholds: Gives (teachers, K) scores that a pseudo-label must reach besides τ.
    """

    threshold: float
    consistency: Callable[[Tensor, Tensor], Tensor] | None
    partner: str = "other_teacher"
    separate_means: bool = False
    unsure_threshold: float = 1.0
    regress_boxes: bool = False
    class_thresholds: Callable[[], Tensor] | None = None

    @classmethod
    def from_config(cls, cfg: CfgNode) -> PseudoLabeler:
        """Reads the settings from SEMISUPNET."""
        dcr = cfg.SEMISUPNET.DCR
        measure = l1_consistency if dcr.MEASURE == "l1" else partial(js_consistency, power=dcr.JS_POWER)
        return cls(
            threshold=cfg.SEMISUPNET.BBOX_THRESHOLD,
            consistency=measure if dcr.ENABLED else None,
            partner=dcr.PARTNER,
            separate_means=cfg.SEMISUPNET.NORMALIZER == "separate",
            unsure_threshold=cfg.SEMISUPNET.UNSURE_THRESHOLD,
            regress_boxes=cfg.SEMISUPNET.REGRESS_PSEUDO_BOXES,
        )

    @torch.no_grad()
    def __call__(self, weak_views: View, teachers: Sequence[Detector], students: Sequence[Detector]) -> PseudoLabels:
        """Labels a batch of weak views with each of the `teachers`. The `students` may be their partners in DCR."""
        features = cache(weak_views)  # a network that both detects and judges runs its backbone once
        detections = [teacher.detect(features(teacher), self.lowest_score) for teacher in teachers]  # line 5
        consistencies = self._consistencies(features, detections, self.judges(teachers, students))  # line 7
        return [self._as_labels(index, detections[index], consistencies[index]) for index in range(len(teachers))]

    def student_targets(self, labels: list[Instances], batch: Batch) -> Targets:
        """Returns the targets on the strong views of `batch`, from one teacher's `labels` of its weak views."""
        # Labelled objects that were pasted on a view have true corners, so they are regressed in any case.
        regress = self.regress_boxes or batch.has_pasted_objects
        strong_labels = batch.strong_labels(labels, loose=not self.regress_boxes)
        return Targets(strong_labels, regress, self.separate_means, batch.progress)

    @property
    def lowest_score(self) -> float:
        """The score below which a detection is plain background."""
        return min(self.threshold, self.unsure_threshold)

    def judges(self, teachers: Sequence[Detector], students: Sequence[Detector]) -> list[Judges]:
        """Returns, for each teacher, the two networks whose agreement weights its boxes."""
        partners = {"other_teacher": teachers[::-1], "own_student": students, "other_student": students[::-1]}
        return list(zip(teachers, partners[self.partner], strict=True))

    def needed_scores(self, teacher_index: int, classes: Tensor) -> Tensor:
        """Returns the (R,) scores that boxes of (R,) `classes` need at present to be that teacher's pseudo-labels."""
        if self.class_thresholds is None:
            return torch.full_like(classes, self.threshold, dtype=torch.float32)
        return self.class_thresholds()[teacher_index][classes].clamp(min=self.threshold)

    def _consistencies(self, features: View, detections: list[list[Instances]], judges: list[Judges]) -> list[Tensor]:
        """Returns, for each teacher, the (R,) consistency of its boxes in all images."""

        @cache
        def distributions_by(network: Detector) -> dict[int, Tensor]:
            judged = {index: detections[index] for index, pair in enumerate(judges) if network in pair}
            return _classify_together(network, features, judged)

        consistencies = []
        for index, (teacher, partner) in enumerate(judges):
            box_count = sum(len(image) for image in detections[index])
            if self.consistency and box_count:
                first, second = distributions_by(teacher)[index], distributions_by(partner)[index]
                consistencies.append(self.consistency(first, second))
            else:
                consistencies.append(torch.ones(box_count, device=teacher.device))
        return consistencies

    def _as_labels(self, teacher_index: int, detections: list[Instances], consistencies: Tensor) -> list[Instances]:
        # All images are tested at once, and no box is dropped, so that a GPU is not waited for.
        scores = torch.cat([image.scores for image in detections])
        classes = torch.cat([image.pred_classes for image in detections])
        boxes = Boxes.cat([image.pred_boxes for image in detections])
        is_sure = (scores >= self.needed_scores(teacher_index, classes)) & boxes.nonempty()
        counts = [len(image) for image in detections]
        return [
            Instances(
                image.image_size,
                gt_boxes=image.pred_boxes,
                gt_classes=image.pred_classes,
                gt_weights=weights,
                gt_ignore=ignored,
                scores=image.scores,
            )
            for image, weights, ignored in zip(
                detections, consistencies.split(counts), (~is_sure).split(counts), strict=True
            )
        ]


def _classify_together(network: Detector, features: View, detections: dict[int, list[Instances]]) -> dict[int, Tensor]:
    """Classifies several teachers' boxes in one call of `network`'s head.

    Both `detections` and the result are by the teacher's index. Each result is (R, K + 1), for all images in turn.
    """
    boxes_by_image = [
        [of_teacher.pred_boxes for of_teacher in image] for image in zip(*detections.values(), strict=True)
    ]
    distributions = network.classify(features(network), [Boxes.cat(image) for image in boxes_by_image])
    parts = distributions.split([len(boxes) for image in boxes_by_image for boxes in image])
    return {index: torch.cat(parts[position :: len(detections)]) for position, index in enumerate(detections)}
