"""The control: the same networks trained without the unlabelled images, which shows what those images add."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cst_d2.modeling.detector import Detector
from cst_d2.semisup.ema import EmaSchedule, update_ema
from cst_d2.semisup.pairs import TeacherStudentPairs, copy_detector
from cst_d2.semisup.terms import LabeledViews, LossTerm


class Control(TeacherStudentPairs):
    """Pairs that start as those of the cycle, and get the same labelled views but no unlabelled image.

    Their teachers are scored as the network `supervised`. Through the burn-in each student is a twin of its original,
    with the same weights, so it takes that one's gradient and costs no pass of its own.

    Args:
        originals: The cycle's students. Without any, the control is empty and its methods do nothing.
        ema: The cycle's schedule for its teachers.
    """

    def __init__(self, originals: Sequence[Detector], ema: EmaSchedule) -> None:
        super().__init__([copy_detector(original) for original in originals], ema)
        self._twins = list(zip(self.students, originals, strict=True))
        self._twin_weights = [
            (_trained_weights(student), _trained_weights(original)) for student, original in self._twins
        ]
        self._needs_gradients = False

    def copy_originals(self) -> None:
        """Starts the students and teachers anew, from the present weights of the cycle's students."""
        for student, original in self._twins:
            student.set_frozen_tensors(original.frozen_tensors())
            update_ema(student, original, decay=0)
        self.update_teachers(steps_done=0)

    def supervised_losses(self, labeled: LabeledViews, *, in_burn_in: bool) -> Iterator[LossTerm]:
        """Yields each student's loss on the labelled views, or nothing if `complete_gradients` can stand in for it."""
        # The weights are compared because a run may be resumed with a longer burn-in, after they have parted.
        self._needs_gradients = in_burn_in and any(_are_equal(*twins) for twins in self._twin_weights)
        if self._needs_gradients:
            return
        for number, student in enumerate(self.students, start=1):
            losses = student.losses(labeled.features(student), labeled.targets)
            yield LossTerm(f"control{number}/control", student, losses, labeled.share)

    def complete_gradients(self) -> None:
        """Copies the originals' finished gradients, if `supervised_losses` has yielded nothing in this step."""
        if self._needs_gradients:
            for weights, original_weights in self._twin_weights:
                torch._foreach_copy_(_gradients(weights), _gradients(original_weights))


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    """Compares the last trained weight alone, so that a GPU is waited for only once."""
    return torch.equal(first[-1], second[-1])


def _trained_weights(network: Detector) -> list[Tensor]:
    return [weight for weight in network.parameters() if weight.requires_grad]


def _gradients(weights: list[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]
