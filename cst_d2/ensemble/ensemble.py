"""How an ensemble's detections become one answer: the fusion, and the thresholds and pruning around it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cst_d2.ensemble.fusion import checked_weights, fuse
from cst_d2.structures.boxes import box_iou
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Ensemble:
    iou: float = 0.6
    weights: Sequence[float] | None = None
    min_score: float = 0.0  # of a member's box
    abstain_below: float = 0.0  # above 0, a member with no box that scores more has no say in that image
    threshold: float = 0.0  # on the fused score
    prune_iou: float = 1.0  # of two boxes that overlap by more, whatever their classes, the better one stays
    fill_empty: bool = False  # an image left without a box gets a member's best one
    fallback: int | None = None  # that member; by default any

    def check(self, members: int) -> None:
        checked_weights(self.weights, members)
        for name in ("iou", "min_score", "abstain_below", "threshold", "prune_iou"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"The fusion's {name} must be between 0 and 1, not {getattr(self, name)}.")

    def __call__(self, members: Sequence[Detections]) -> Detections:
        """Fuse the members' detections in one image."""
        shares = checked_weights(self.weights, len(members))
        voting = [member[member.scores > self.abstain_below] for member in members]
        votes = shares * [len(member) > 0 or not self.abstain_below for member in voting]
        if votes.any():
            fused = fuse([member.above(self.min_score) for member in voting], iou=self.iou, weights=votes.tolist())
            fused = prune(fused.above(self.threshold), self.prune_iou)
        else:
            fused = voting[0][:0]
        if self.fill_empty and not len(fused):
            asked = np.flatnonzero(shares) if self.fallback is None else [self.fallback]
            best = max((voting[at] for at in asked), key=lambda member: member.scores.max(initial=0))
            return best[np.argsort(-best.scores, kind="stable")[:1]]
        return fused


EGGS = Ensemble(iou=0.55, min_score=0.55, abstain_below=0.1, threshold=0.55, fill_empty=True)
"""What the egg paper's authors submitted, with TOOD as the fall-back. They did not prune."""


def prune(found: Detections, iou: float) -> Detections:
    """Non-maximum suppression across classes."""
    if iou >= 1:
        return found
    found = found[np.argsort(-found.scores, kind="stable")]
    kept = np.ones(len(found), dtype=bool)
    for at in range(len(found)):
        if kept[at]:
            kept[at + 1 :] &= box_iou(found.boxes[at : at + 1], found.boxes[at + 1 :])[0] <= iou
    return found[kept]
