"""The meta-architecture: students, their teachers, and Algorithm 1 between them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, detector_postprocess
from detectron2.structures import Instances
from torch import Tensor, nn

from cst_d2.config.schedule import burn_in_steps, has_control
from cst_d2.data.loader import Batch, Images
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Detector, Targets
from cst_d2.modeling.sharing import SharedStem
from cst_d2.semisup.ema import update_ema
from cst_d2.semisup.pseudo_labels import PseudoLabeler


@dataclass
class Outcome:
    """The losses and pseudo-labels of one micro-batch, for the log."""

    losses: dict[str, Tensor] = field(default_factory=dict)  # before α, scaled by the micro-batch's share
    pseudo_labels: list[list[Instances]] = field(default_factory=list)  # by teacher, then by image


def _copy(student: Detector) -> Detector:
    """It holds the student's own frozen tensors."""
    return copy.deepcopy(student, {id(each): each for each in student.frozen_tensors()})


def _make_teacher(student: Detector) -> Detector:
    return _copy(student).requires_grad_(False).eval()


def _gradients(network: Detector) -> list[Tensor]:
    return [each.grad for each in network.parameters() if each.grad is not None]


def _are_twins(control: Detector, student: Detector) -> bool:
    """They are until the student has seen an unlabelled image. A resumed run may return to the burn-in after that."""
    pairs = zip(control.parameters(), student.parameters(), strict=True)
    return torch.equal(*[pair for pair in pairs if pair[0].requires_grad][-1])


def _share_after_loading(model: CycleSelfTraining, _: Any) -> None:
    model.stem.share()


@META_ARCH_REGISTRY.register()
class CycleSelfTraining(nn.Module):
    """Two teacher-student pairs that label for each other. With one pair it is Unbiased Teacher."""

    @configurable
    def __init__(
        self,
        *,
        students: list[Detector],
        labeler: PseudoLabeler,
        control: bool = False,
        cycle: bool = True,
        unlabeled_weight: float = 4.0,
        separate_means: bool = False,
        regress_pseudo_boxes: bool = False,
        burn_in: int = 0,
        ema_in_burn_in: bool = False,
        ema_decay: float = 0.9996,
        teacher_period: int = 1,
    ) -> None:
        super().__init__()
        teachers = [_make_teacher(student) for student in students]
        self.students: Any = nn.ModuleList(students)
        self.teachers: Any = nn.ModuleList(teachers)
        # The control: the same pairs once more, which never see an unlabelled image.
        copies = [_copy(student) for student in students if control]
        self.control_students: Any = nn.ModuleList(copies)
        self.controls: Any = nn.ModuleList(map(_make_teacher, copies))
        self.stem = SharedStem([*students, *teachers, *self.control_students, *self.controls])
        self.register_load_state_dict_post_hook(_share_after_loading)
        self.labeler = labeler
        self.quota = labeler.quota  # a module, so that checkpoints hold its counts
        self.cycle = cycle
        self.unlabeled_weight = unlabeled_weight
        self.separate_means = separate_means
        self.regress_pseudo_boxes = regress_pseudo_boxes
        self.burn_in = burn_in
        self.ema_in_burn_in = ema_in_burn_in
        self.ema_decay = ema_decay
        self.teacher_period = teacher_period

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        semi = cfg.SEMISUPNET
        return {
            "students": [build_detector(cfg, seed=2 * cfg.SEED + index) for index in range(semi.PAIRS)],
            "labeler": PseudoLabeler.from_config(cfg),
            "control": has_control(cfg),
            "cycle": semi.CYCLE,
            "unlabeled_weight": semi.UNSUP_LOSS_WEIGHT,
            "separate_means": semi.NORMALIZER == "separate",
            "regress_pseudo_boxes": semi.REGRESS_PSEUDO_BOXES,
            "burn_in": burn_in_steps(cfg),
            "ema_in_burn_in": semi.AVERAGE_IN_BURN_IN,
            "ema_decay": semi.EMA_KEEP_RATE,
            "teacher_period": semi.TEACHER_UPDATE_ITER,
        }

    def train(self, mode: bool = True) -> CycleSelfTraining:
        super().train(mode)
        self.teachers.eval()
        self.controls.eval()
        return self

    @property
    def trained(self) -> Any:
        """The networks that the optimiser steps."""
        return nn.ModuleList([*self.students, *self.control_students])

    def _apply(self, *args: Any, **kwargs: Any) -> CycleSelfTraining:
        super()._apply(*args, **kwargs)  # `to(device)` copies a shared buffer once for each network
        self.stem.share()
        return self

    def accumulate_gradients(
        self, batch: Batch, backward: Callable[[Tensor], None], finished: Callable[[Detector], None] | None = None
    ) -> Outcome:
        """Lines 3 to 15 of Algorithm 1. Each term goes to `backward` at once, so one graph is alive at a time.

        `finished` is called with each trained network after its last term.
        """
        outcome = Outcome()

        def learn(name: str, losses: dict[str, Tensor], share: float, weight: float = 1.0) -> None:
            backward(torch.stack(list(losses.values())).sum() * (share * weight))
            outcome.losses.update({f"{name}/{key}": loss.detach() * share for key, loss in losses.items()})

        # Lines 8-10: every student learns from the weak and the strong view of the labelled images.
        labeled, truth = self.stem.view(batch.labeled), Targets(batch.targets, progress=batch.progress)
        twins = not batch.strong and any(map(_are_twins, self.control_students, self.students, strict=False))
        for number, student in enumerate(self.students, start=1):
            learn(f"student{number}/labeled", student.losses(labeled(student), truth), batch.labeled_share)
            if not batch.strong:
                if twins:  # and so they have the same gradient
                    torch._foreach_copy_(_gradients(self.control_students[number - 1]), _gradients(student))
                if finished:
                    finished(student)
        for number, control in enumerate(() if twins else self.control_students, start=1):
            learn(f"control{number}/control", control.losses(labeled(control), truth), batch.labeled_share)
        if not batch.strong:  # burn-in
            return outcome
        del labeled, truth

        # Lines 4-7: every teacher labels the weak view, and each of its boxes gets a consistency.
        outcome.pseudo_labels = batch.pseudo_labels or self.label(batch.weak)
        if self.quota and not batch.pseudo_labels:  # those of cached views were counted when they were made
            self.quota.observe(outcome.pseudo_labels)

        # Lines 11-15: on the strong view, S1 learns from T2 and S2 from T1.
        strong = self.stem.view(batch.strong)
        pseudo_labels = outcome.pseudo_labels[::-1] if self.cycle else outcome.pseudo_labels
        for number, (student, labels) in enumerate(zip(self.students, pseudo_labels, strict=True), start=1):
            labels = batch.strong_labels(labels, loose=not self.regress_pseudo_boxes)
            regress = self.regress_pseudo_boxes or bool(batch.mixes)
            targets = Targets(labels, regress, self.separate_means, batch.progress)
            losses = student.losses(strong(student), targets)
            learn(f"student{number}/unlabeled", losses, batch.unlabeled_share, self.unlabeled_weight)
            if finished:
                finished(student)
        return outcome

    def label(self, images: Images) -> list[list[Instances]]:
        """The pseudo-labels of each teacher for each image."""
        return self.labeler(self.stem.view(images), list(self.teachers), list(self.students))

    def copy_students(self) -> None:
        """Start the teachers and the control from the students' present weights."""
        for control, student in zip(self.control_students, self.students, strict=False):
            control.set_frozen_tensors(student.frozen_tensors())
            update_ema(control, student, 0)
        self.update_teachers(0)

    def update_teachers(self, steps_done: int) -> None:
        """Line 17, the EMA. A teacher follows its student during the burn-in too, so it is never untrained."""
        since_burn_in = steps_done - self.burn_in
        if self.quota and since_burn_in > 0:
            self.quota.update()
        if since_burn_in > 0 and since_burn_in % self.teacher_period:
            return
        if self.ema_in_burn_in:  # it spans at most a tenth of the steps done, so the first weights fade fast
            decay = min(self.ema_decay, max(0.0, 1 - 10 / max(steps_done, 1)))
        else:
            decay = self.ema_decay if since_burn_in > 0 else 0.0
        for teacher, student in zip([*self.teachers, *self.controls], self.trained, strict=True):
            teacher.set_frozen_tensors(student.frozen_tensors())
            update_ema(teacher, student, decay)

    @torch.no_grad()
    def forward(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Instances]]:
        """Teacher 1's detections, with Detectron2's standard input and output format."""
        teacher = self.teachers[0]
        found = teacher.detect(teacher.features(teacher.stem([item["image"] for item in batched_inputs])))
        sizes = [
            (item.get("height", image.image_size[0]), item.get("width", image.image_size[1]))
            for item, image in zip(batched_inputs, found, strict=True)
        ]
        return [{"instances": detector_postprocess(image, *size)} for image, size in zip(found, sizes, strict=True)]
