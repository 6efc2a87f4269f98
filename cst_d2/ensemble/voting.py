"""Joins the detections from several views of one image by a vote."""

from collections.abc import Sequence

import numpy as np

from cst_d2.structures.boxes import box_iou
from cst_d2.structures.detections import Detections

_SAME_OBJECT_IOU = 0.6  # above which votes are joined
EVERYWHERE = np.array([-np.inf, -np.inf, np.inf, np.inf])
"""The window of a view that shows the whole image."""


def vote(views: Sequence[Detections], windows: np.ndarray | None = None) -> Detections:
    """Joins the detections from several views of an image into one box for each object.

    The best box that is left takes from each other view the nearest one of its class. Their corners are averaged by
    score, and the new score is the mean of score · IoU over the views. Weighted boxes fusion will not do here: it lets
    a view's weak boxes join its best one and pull the mean score down, most of all around large objects.

    Args:
        views: The detections of each of V views, all in the image's pixels.
        windows: (V, 4), the part of the image that each view shows; by default all of it. A box that reaches beyond
            its window may be of half an object, and is dropped. A view abstains on objects that it does not show.
    """
    if windows is None:
        windows = np.tile(EVERYWHERE, (len(views), 1))
    views = [view[_lie_within(view.boxes, window)] for view, window in zip(views, windows, strict=True)]
    boxes = np.concatenate([view.boxes for view in views])
    scores = np.concatenate([view.scores for view in views])
    classes = np.concatenate([view.classes for view in views])
    view_indices = np.arange(len(views))
    view_of_box = np.repeat(view_indices, [len(view) for view in views])
    is_in_view = view_of_box == view_indices[:, None]  # (views, boxes)
    is_shown = _lie_within(boxes[:, None], windows)  # (boxes, views)

    is_free = np.ones(len(boxes), bool)
    rows = []
    for best in np.argsort(-scores, kind="stable"):
        if not is_free[best]:
            continue
        ious = box_iou(boxes[best, None], boxes)[0] * (is_free & (classes == classes[best]))
        ious_by_other_view = ious * is_in_view[view_indices != view_of_box[best]]
        nearest = ious_by_other_view.argmax(axis=1)
        voters = np.append(best, nearest[ious_by_other_view.max(axis=1) > _SAME_OBJECT_IOU])
        is_free[voters] = False
        takes_part = is_shown[best] | is_in_view[:, voters].any(axis=1)
        corners = scores[voters] @ boxes[voters] / scores[voters].sum()
        score = scores[voters] @ ious[voters] / takes_part.sum()
        rows.append((*corners, score, classes[best]))
    table = np.reshape(rows, (-1, 6))
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))


def _lie_within(boxes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Says whether (..., 4) boxes lie within (..., 4) windows, with which they are broadcast."""
    return (boxes[..., :2] >= windows[..., :2]).all(axis=-1) & (boxes[..., 2:] <= windows[..., 2:]).all(axis=-1)
