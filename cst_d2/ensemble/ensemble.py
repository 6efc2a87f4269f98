"""How an ensemble's detections become one answer: the fusion, and the thresholds and pruning around it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cst_d2.ensemble.fusion import checked_weights, fuse, prune
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Ensemble:
    """The settings for fusing several models, which are its members. Call it on their detections in one image.

    Attributes:
        iou: Boxes of one class that overlap by more than this are averaged.
        weights: How much each member counts. By default they count alike.
        min_score: A member's boxes with a lower score are left out.
        abstain_below: If it is above 0, a member with no box that scores more has no say in that image.
        threshold: The lowest fused score that is kept.
        prune_iou: Of two fused boxes that overlap by more, whatever their classes, the better one stays.
        fill_empty: Whether an image that is left without a box gets a member's best one.
        fallback: The index of that member. By default it is the one with the best box.
    """

    iou: float = 0.6
    weights: Sequence[float] | None = None
    min_score: float = 0.0
    abstain_below: float = 0.0
    threshold: float = 0.0
    prune_iou: float = 1.0
    fill_empty: bool = False
    fallback: int | None = None

    def check(self, member_count: int) -> None:
        """Raises a `UserError` if a setting is out of range, or does not fit this number of members."""
        checked_weights(self.weights, member_count)
        for name in ("iou", "min_score", "abstain_below", "threshold", "prune_iou"):
            value = getattr(self, name)
            if not 0 <= value <= 1:
                raise UserError(f"The fusion's {name} must be between 0 and 1, not {value}.")

    def __call__(self, members: Sequence[Detections]) -> Detections:
        """Fuses the detections that each member has in one image, and returns them best first."""
        weights = checked_weights(self.weights, len(members))
        members = [member[member.scores > self.abstain_below] for member in members]
        has_a_say = [len(member) > 0 or not self.abstain_below for member in members]
        weights_here = weights * has_a_say

        if weights_here.any():
            confident = [member.above(self.min_score) for member in members]
            fused = fuse(confident, iou=self.iou, weights=weights_here.tolist())
            fused = prune(fused.above(self.threshold), self.prune_iou)
        else:
            fused = members[0][:0]

        if self.fill_empty and not len(fused):
            asked = np.flatnonzero(weights) if self.fallback is None else [self.fallback]
            return _best_box([members[index] for index in asked])
        return fused


EGGS = Ensemble(iou=0.55, min_score=0.55, abstain_below=0.1, threshold=0.55, fill_empty=True)
"""What the egg paper's authors submitted, with TOOD as the fall-back. They did not prune."""


def _best_box(members: Sequence[Detections]) -> Detections:
    """Returns the one detection with the highest score, or none if no member has any."""
    best_member = max(members, key=lambda member: member.scores.max(initial=0))
    return best_member[np.argsort(-best_member.scores, kind="stable")[:1]]
