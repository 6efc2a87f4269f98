"""Algorithm 1 of cycle self-training (Liu et al., 2022). The line numbers in this file are that algorithm's."""

from collections.abc import Iterator
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY

from cst_d2.data.loader import Batch, Images
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Detector
from cst_d2.semisup.ema import EmaSchedule
from cst_d2.semisup.pairs import TeacherStudentPairs
from cst_d2.semisup.pseudo_labels import PseudoLabeler, PseudoLabels
from cst_d2.semisup.terms import LabeledViews, LossTerm


@META_ARCH_REGISTRY.register()
class CycleSelfTraining(TeacherStudentPairs):
    """Two teacher-student pairs that label for each other. With one pair it is Unbiased Teacher.

    The losses come term by term. The trainer runs each term's backward pass before it asks for the next, so that only
    one graph is alive at a time. It then updates the students (line 16) and calls `update_teachers` (line 17).

    Args:
        students: S1 and S2. Each gets a teacher that starts as its copy.
        ema: How the teachers follow their students.
        labeler: Turns a teacher's detections into pseudo-labels, each with its consistency.
        cycle: Whether T1 teaches S2 and T2 teaches S1. Otherwise each teacher teaches its own student.
        alpha: The weight of the unsupervised loss in Equation 1.
    """

    @configurable
    def __init__(
        self, *, students: list[Detector], ema: EmaSchedule, labeler: PseudoLabeler, cycle: bool, alpha: float
    ) -> None:
        super().__init__(students, ema)
        self.labeler = labeler
        self.cycle = cycle
        self.alpha = alpha

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Returns the constructor's arguments. Each student's random weights have a seed of their own."""
        return {
            "students": [build_detector(cfg, seed=2 * cfg.SEED + pair) for pair in range(cfg.SEMISUPNET.PAIRS)],
            "ema": EmaSchedule.from_config(cfg),
            "labeler": PseudoLabeler.from_config(cfg),
            "cycle": cfg.SEMISUPNET.CYCLE,
            "alpha": cfg.SEMISUPNET.UNSUP_LOSS_WEIGHT,
        }

    def label(self, weak_views: Images) -> PseudoLabels:
        """Lines 4-7: each teacher labels the weak views of the unlabelled images, and each box gets a consistency."""
        return self.labeler(self.stem.view(weak_views), list(self.teachers), list(self.students))

    def supervised_losses(self, labeled: LabeledViews) -> Iterator[LossTerm]:
        """Lines 8-10: yields each student's loss on the weak and strong views of the labelled images (Equation 2)."""
        for number, student in enumerate(self.students, start=1):
            losses = student.losses(labeled.features(student), labeled.targets)
            yield LossTerm(f"student{number}/labeled", student, losses, labeled.share)

    def unsupervised_losses(self, batch: Batch, pseudo_labels: PseudoLabels) -> Iterator[LossTerm]:
        """Lines 11-15: yields each student's loss on the strong views of the unlabelled images (Equation 3)."""
        strong_features = self.stem.view(batch.strong)
        labels_by_student = pseudo_labels[::-1] if self.cycle else pseudo_labels  # S1 learns from T2, and S2 from T1
        for number, (student, labels) in enumerate(zip(self.students, labels_by_student, strict=True), start=1):
            targets = self.labeler.student_targets(labels, batch)
            losses = student.losses(strong_features(student), targets)
            yield LossTerm(f"student{number}/unlabeled", student, losses, batch.unlabeled_share, self.alpha)
