"""Weighted boxes fusion of several models' detections in one image."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError


def checked_weights(weights: Sequence[float] | None, members: int) -> np.ndarray:
    shares = np.ones(members) if weights is None else np.asarray(weights, dtype=float)
    if len(shares) != members:
        raise UserError(f"Fusing {members} models takes {members} weights, not {len(shares)}.")
    if not (np.isfinite(shares).all() and (shares >= 0).all() and shares.any()):
        raise UserError(f"Fusion weights must be zero or more, and one above zero, but are {shares.tolist()}.")
    return shares


def fuse(members: Sequence[Detections], *, iou: float, weights: Sequence[float] | None = None) -> Detections:
    """Average the boxes of one class that overlap by more than `iou`; best first.

    A fused score is the mean over all members, one that lacks the box counting 0. So a box that one of two models
    found keeps half its score, and a threshold chosen for one model is not right for the fusion.
    """
    from ensemble_boxes import weighted_boxes_fusion  # which takes a second, for numba and pandas

    shares = checked_weights(weights, len(members))
    usable = [_usable(member) for member, share in zip(members, shares, strict=True) if share > 0]
    shares = shares[shares > 0]

    # ensemble-boxes clips to the unit square. Scaling the boxes' own extent into it leaves every IoU as it is.
    corners = np.concatenate([member.boxes for member in usable]).reshape(-1, 2).astype(np.float64)
    if not len(corners):
        return usable[0]
    origin, extent = np.tile(corners.min(axis=0), 2), np.tile(np.ptp(corners, axis=0), 2)
    boxes, scores, classes = weighted_boxes_fusion(
        [((member.boxes - origin) / extent).tolist() for member in usable],
        [member.scores.tolist() for member in usable],
        [member.classes.tolist() for member in usable],
        weights=shares / shares.mean(),  # its scores stay on their scale only if the weights average 1
        iou_thr=iou,
    )
    fused = Detections(boxes * extent + origin, scores.clip(max=1), classes.astype(np.int64))
    return replace(fused, masks=_nearest_masks(fused, usable))


def _nearest_masks(fused: Detections, members: Sequence[Detections]) -> np.ndarray | None:
    """If all members have masks of one size: for each fused box, that of the nearest box of its class."""
    masks = [member.masks for member in members if member.masks is not None]
    if len(masks) < len(members) or len({each.shape[1:] for each in masks}) > 1:
        return None
    boxes, classes = (np.concatenate([getattr(member, name) for member in members]) for name in ("boxes", "classes"))
    apart = np.abs(fused.boxes[:, None] - boxes).sum(axis=2)
    return np.concatenate(masks)[np.where(fused.classes[:, None] == classes, apart, np.inf).argmin(axis=1)]


def _usable(member: Detections) -> Detections:
    has_area = (member.boxes[:, 2:] > member.boxes[:, :2]).all(axis=1)
    return member[has_area & np.isfinite(member.boxes).all(axis=1) & np.isfinite(member.scores) & (member.scores > 0)]
