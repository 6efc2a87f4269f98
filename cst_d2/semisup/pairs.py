"""Students, and the teachers that average them."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances
from torch import nn

from cst_d2.modeling.detector import Detector
from cst_d2.modeling.sharing import SharedStem
from cst_d2.semisup.ema import EmaSchedule, update_ema


def copy_detector(detector: Detector) -> Detector:
    """Returns a copy that has trained weights of its own, and shares the frozen ones with `detector`."""
    not_copied = {id(tensor): tensor for tensor in detector.frozen_tensors()}
    return copy.deepcopy(detector, not_copied)


def share_stem_again(module: Any, _incompatible_keys: object) -> None:
    """A hook for after `load_state_dict`, which gives each network in `module` a frozen part of its own."""
    module.stem.share()


class TeacherStudentPairs(nn.Module):
    """Students, each with a teacher that is the exponential moving average (EMA) of its weights.

    Args:
        students: The networks to train. Each teacher starts as a copy of its student.
        ema: How the teachers follow their students.

    Attributes:
        students: A `ModuleList` of detectors.
        teachers: A `ModuleList` of detectors, which never get a gradient and stay in evaluation mode.
        stem: Runs the frozen part of the backbone once for all of them.
    """

    def __init__(self, students: Sequence[Detector], ema: EmaSchedule) -> None:
        super().__init__()
        teachers = [copy_detector(student).requires_grad_(False).eval() for student in students]
        self.students: Any = nn.ModuleList(students)
        self.teachers: Any = nn.ModuleList(teachers)
        self.ema = ema
        self.stem = SharedStem([*students, *teachers])
        self.register_load_state_dict_post_hook(share_stem_again)

    def update_teachers(self, steps_done: int) -> None:
        """Moves each teacher towards its own student (line 17 of Algorithm 1). At 0 steps it becomes a copy."""
        if not self.ema.is_due(steps_done):
            return
        decay = self.ema.decay_at(steps_done)
        for teacher, student in zip(self.teachers, self.students, strict=True):
            teacher.set_frozen_tensors(student.frozen_tensors())
            update_ema(teacher, student, decay)

    @torch.no_grad()
    def forward(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Instances]]:
        """Detects objects with teacher 1, in Detectron2's standard format.

        Args:
            batched_inputs: For each image, `image` (3, H, W), and optionally the `height` and `width` of the output.

        Returns:
            For each image, `instances` with `pred_boxes`, `scores` and `pred_classes`.
        """
        teacher = self.teachers[0]
        stem = teacher.stem([inputs["image"] for inputs in batched_inputs])
        outputs = []
        for inputs, detections in zip(batched_inputs, teacher.detect(teacher.features(stem)), strict=True):
            height = inputs.get("height", detections.image_size[0])
            width = inputs.get("width", detections.image_size[1])
            outputs.append({"instances": detector_postprocess(detections, height, width)})
        return outputs

    def train(self, mode: bool = True) -> Self:
        """Sets the students' mode. The teachers stay in evaluation mode."""
        super().train(mode)
        self.teachers.eval()
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)  # `to(device)` copies a shared buffer once for each network
        self.stem.share()
        return self
