"""The two ways to merge boxes after detection: weighted boxes fusion, and suppression across classes.

`fuse` averages what several models found in the same image, and `prune` keeps the best of overlapping boxes. Boxes are
merged in four other places, and none of them can call these two:

- A detector's own NMS works on a batch of tensors on the device.
- An ONNX export holds the same fusion as `fuse`, but written in operators that ONNX has.
- Votes over the views of one model take one box from each view, where `fuse` lets weak boxes pull a score down.
- At the seams of tiles, the parts of one object hardly overlap, so they are joined and not averaged.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cst_d2.structures.boxes import box_iou
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError


def checked_weights(weights: Sequence[float] | None, member_count: int) -> np.ndarray:
    """Returns the (M,) weights of an ensemble's M members, which are all 1 if `weights` is None.

    Raises:
        UserError: If their number is wrong, if one is negative, or if all are zero.
    """
    values = np.ones(member_count) if weights is None else np.asarray(weights, dtype=float)
    if len(values) != member_count:
        raise UserError(f"Fusing {member_count} models takes {member_count} weights, not {len(values)}.")
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise UserError(f"Fusion weights must be zero or more, and one above zero, but are {values.tolist()}.")
    return values


def fuse(members: Sequence[Detections], *, iou: float, weights: Sequence[float] | None = None) -> Detections:
    """Merges several models' detections in one image by weighted boxes fusion (Solovyev et al., 2021).

    A fused score is the mean over all members, and a member that lacks the box counts 0. So a box that one of two
    models found keeps half its score, and a threshold that was chosen for one model is not right for the fusion.

    Args:
        members: The detections of each model, in the same pixels and with the same classes.
        iou: Boxes of one class that overlap by more than this are averaged.
        weights: How much each member counts. By default they count alike.

    Returns:
        The fused detections, best first. They have masks if every member has.
    """
    from ensemble_boxes import weighted_boxes_fusion  # which takes a second, for numba and pandas

    all_weights = checked_weights(weights, len(members))
    voters = [valid_detections(member) for member, weight in zip(members, all_weights, strict=True) if weight > 0]
    voter_weights = all_weights[all_weights > 0]

    points = np.concatenate([voter.boxes for voter in voters]).reshape(-1, 2).astype(np.float64)
    if not len(points):
        return voters[0]
    # ensemble-boxes clips to the unit square. Scaling the boxes' own extent into it leaves every IoU as it is.
    origin = np.tile(points.min(axis=0), 2)
    extent = np.tile(np.ptp(points, axis=0), 2)
    boxes, scores, classes = weighted_boxes_fusion(
        [((voter.boxes - origin) / extent).tolist() for voter in voters],
        [voter.scores.tolist() for voter in voters],
        [voter.classes.tolist() for voter in voters],
        weights=voter_weights / voter_weights.mean(),  # its scores stay on their scale only if the weights average 1
        iou_thr=iou,
    )
    fused = Detections(boxes * extent + origin, scores.clip(max=1), classes.astype(np.int64))
    return replace(fused, masks=_nearest_masks(fused, voters))


def prune(detections: Detections, iou: float) -> Detections:
    """Applies non-maximum suppression across classes.

    Args:
        detections: The detections in one image.
        iou: Of two boxes that overlap by more than this, the one with the lower score goes. At 1, all stay.

    Returns:
        The detections that are left; best first, unless `iou` is 1.
    """
    if iou >= 1:
        return detections
    ranked = detections[np.argsort(-detections.scores, kind="stable")]
    keep = np.ones(len(ranked), dtype=bool)
    for index in range(len(ranked)):
        if keep[index]:
            overlaps = box_iou(ranked.boxes[index, None], ranked.boxes[index + 1 :])[0]
            keep[index + 1 :] &= overlaps <= iou
    return ranked[keep]


def valid_detections(detections: Detections) -> Detections:
    """Keeps the detections that have an area, finite corners and a score above 0."""
    boxes, scores = detections.boxes, detections.scores
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    is_finite = np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
    return detections[has_area & is_finite & (scores > 0)]


def _nearest_masks(fused: Detections, members: Sequence[Detections]) -> np.ndarray | None:
    """Gives each fused box the mask of the nearest member's box of its class, if all members have masks of one size."""
    masks = [member.masks for member in members if member.masks is not None]
    if len(masks) < len(members) or len({grids.shape[1:] for grids in masks}) > 1:
        return None
    boxes = np.concatenate([member.boxes for member in members])
    classes = np.concatenate([member.classes for member in members])
    distances = np.abs(fused.boxes[:, None] - boxes).sum(axis=2)
    distances[fused.classes[:, None] != classes] = np.inf
    return np.concatenate(masks)[distances.argmin(axis=1)]
