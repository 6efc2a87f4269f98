"""Turns a box head's outputs into detections, as Detectron2's `fast_rcnn_inference` does, for a whole batch at once.

A candidate is one proposal with one class. Detectron2 decodes all of them. But NMS goes from the best candidate down,
so the best thousand nearly always give all the detections that are wanted. Only if they do not is the rest decoded.
"""

import torch
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.modeling.batching import clip_batch, pad_stack, sent_to, starts_of, take
from cst_d2.modeling.kernels.nms import suppress

# How many of an image's candidates are tried first. The larger number counts.
_CANDIDATES, _CANDIDATES_PER_DETECTION = 1000, 4


def class_deltas(deltas: Tensor, rows: Tensor, classes: Tensor) -> Tensor:
    """Picks the (R, 4) deltas of R `rows` and `classes` from a head that has four for each class, or four for all."""
    deltas_by_class = deltas.unflatten(1, (-1, 4))
    return deltas_by_class[rows, classes.clamp(max=deltas_by_class.shape[1] - 1)]


def select_detections(
    predictor: FastRCNNOutputLayers,
    proposals: list[Tensor],
    logits: Tensor,
    deltas: Tensor,
    image_sizes: list[tuple[int, int]],
    min_score: float | None,
) -> list[Instances]:
    """Selects the detections of N images by their scores and by NMS within each class.

    Args:
        predictor: Gives the thresholds, the most detections of an image, and the meaning of the deltas.
        proposals: The (P, 4) boxes of each image, R in all.
        logits: (R, K + 1).
        deltas: (R, 4 · K), or (R, 4) for a class-agnostic head.
        image_sizes: The height and width of each image.
        min_score: The score that a detection must exceed, or None for the predictor's own threshold.

    Returns:
        For each image, `pred_boxes`, `scores` and `pred_classes`, with the best first.
    """
    if min_score is None:
        min_score = predictor.test_score_thresh
    most_detections = predictor.test_topk_per_image
    class_count = logits.shape[1] - 1
    proposal_counts = [len(image_proposals) for image_proposals in proposals]
    all_proposals = torch.cat(proposals)
    first_rows = sent_to(logits.device, starts_of(proposal_counts))

    probabilities = logits.float().softmax(dim=1)[:, :-1]
    is_finite = deltas.abs().amax(dim=1, keepdim=True) < torch.inf
    usable_scores = probabilities.where((probabilities > min_score) & is_finite, -torch.inf)
    candidate_scores = pad_stack(usable_scores.split(proposal_counts), -torch.inf).flatten(1)  # (N, P · K)
    candidate_count = candidate_scores.shape[1]

    def select_among_best(count: int) -> tuple[list[Instances], bool]:
        """Returns the detections among each image's `count` best candidates, and whether others could add to them."""
        scores, positions = _best_in_order(candidate_scores, count)
        rows = (positions // class_count + first_rows[:, None]).clamp(max=len(all_proposals) - 1).flatten()
        classes = positions % class_count
        moves = class_deltas(deltas, rows, classes.flatten())
        boxes = predictor.box2box_transform.apply_deltas(moves, all_proposals[rows]) if count else moves.float()
        boxes = clip_batch(boxes.view(*scores.shape, 4), image_sizes)

        kept = suppress(boxes[:, None], scores[:, None], predictor.test_nms_thresh, most_detections, classes[:, None])
        kept_boxes, kept_classes = take(boxes, kept.positions), take(classes, kept.positions)
        detections = [
            Instances(
                image_sizes[image],
                pred_boxes=Boxes(kept_boxes[image, :kept_count]),
                scores=kept.scores[image, :kept_count],
                pred_classes=kept_classes[image, :kept_count],
            )
            for image, kept_count in enumerate(kept.counts)
        ]
        ran_short = any(
            kept_count < most_detections and usable_count == count
            for kept_count, usable_count in zip(kept.counts, kept.candidates, strict=True)
        )
        return detections, ran_short and count < candidate_count

    first_try = max(_CANDIDATES, _CANDIDATES_PER_DETECTION * most_detections)
    detections, may_be_more = select_among_best(min(first_try, candidate_count))
    if may_be_more:
        most_usable = int((candidate_scores > -torch.inf).sum(dim=1).max())
        detections, _ = select_among_best(most_usable)
    return detections


def _best_in_order(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the `count` best scores of each row and their positions, as `topk` does, but ties keep their order."""
    positions = scores.topk(count, sorted=False).indices.sort().values
    best_scores, order = take(scores, positions).sort(descending=True, stable=True)
    return best_scores, take(positions, order)
