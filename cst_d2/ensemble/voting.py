"""Joins the detections from several views of one image by a vote."""

from collections.abc import Sequence

import numpy as np

from cst_d2.structures.boxes import box_iou
from cst_d2.structures.detections import Detections

_SAME_OBJECT_IOU = 0.6  # above which votes are joined


def vote(views: Sequence[Detections]) -> Detections:
    """Joins the detections from several views of an image, all in that image's pixels, into one box for each object.

    The best box that is left takes from each other view the nearest one of its class. Their corners are averaged by
    score, and the new score is the mean of score · IoU over all views. Weighted boxes fusion will not do here: it lets
    a view's weak boxes join its best one and pull the mean score down, most of all around large objects.
    """
    boxes = np.concatenate([view.boxes for view in views])
    scores = np.concatenate([view.scores for view in views])
    classes = np.concatenate([view.classes for view in views])
    view_indices = np.arange(len(views))
    view_of_box = np.repeat(view_indices, [len(view) for view in views])
    is_in_view = view_of_box == view_indices[:, None]  # (views, boxes)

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
        corners = np.average(boxes[voters], axis=0, weights=scores[voters])
        score = scores[voters] @ ious[voters] / len(views)
        rows.append((*corners, score, classes[best]))
    table = np.reshape(rows, (-1, 6))
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))
