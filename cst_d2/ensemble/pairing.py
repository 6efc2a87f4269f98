"""Fuses two detectors' boxes in pairs, in a form that an ONNX trace can hold too."""

import torch
from torch import Tensor
from torchvision.ops import box_iou

from cst_d2.ensemble.fusion import valid_detections
from cst_d2.structures.detections import Detections

_LEAST_SCORE = 1e-12  # so that the mean of two boxes without a score is finite


def fuse_in_pairs(first: list[Tensor], second: list[Tensor], least_iou: float) -> list[Tensor]:
    """Joins each two boxes of one class that overlap each other most, and keeps the others at half their score.

    A pair is scored and averaged as in `voting.vote`. Unlike in weighted boxes fusion, a detector's weak boxes cannot
    join its best one and pull the score down.

    Args:
        first: One detector's boxes (N, 4), scores (N,) and classes (N,), and maybe masks (N, S, S).
        second: The same of the other detector.
        least_iou: Above which two boxes may be a pair.

    Returns:
        The same tensors for the fusion, best first. A pair has the mask of its box from `first`. The last rows have
        the score 0, and are to be dropped.
    """
    boxes, scores, classes, *masks = _with_spare_row(first)
    other_boxes, other_scores, other_classes, *other_masks = _with_spare_row(second)
    iou = box_iou(boxes, other_boxes) * (classes[:, None] == other_classes).float()
    best_iou, partners = iou.max(dim=1)
    other_best_iou, other_partners = iou.max(dim=0)
    is_paired = (best_iou > least_iou) & _is_mutual(partners, other_partners)
    other_is_paired = (other_best_iou > least_iou) & _is_mutual(other_partners, partners)

    partner_scores = other_scores[partners] * is_paired.float()
    partner_shares = partner_scores / (scores + partner_scores).clamp(min=_LEAST_SCORE)
    mean_boxes = boxes + partner_shares[:, None] * (other_boxes[partners] - boxes)
    pair_scores = torch.maximum(scores, partner_scores) + torch.minimum(scores, partner_scores) * best_iou

    unpaired_scores = other_scores * (~other_is_paired).float()
    fused_scores, ranking = (torch.cat([pair_scores, unpaired_scores]) / 2).sort(descending=True)
    fields = zip([mean_boxes, classes, *masks], [other_boxes, other_classes, *other_masks], strict=True)
    fused_boxes, fused_classes, *fused_masks = (torch.cat(field)[ranking] for field in fields)
    return [fused_boxes, fused_scores, fused_classes, *fused_masks]


def fuse_detections_in_pairs(first: Detections, second: Detections, least_iou: float) -> Detections:
    """Returns what `fuse_in_pairs` makes of two detectors' detections in one image, best first."""

    def as_tensors(detections: Detections) -> list[Tensor]:
        valid = valid_detections(detections)
        masks = [] if valid.masks is None else [torch.tensor(valid.masks)]
        return [torch.tensor(valid.boxes), torch.tensor(valid.scores), torch.tensor(valid.classes), *masks]

    fields = fuse_in_pairs(as_tensors(first), as_tensors(second), least_iou)
    fused = Detections(*(field.numpy() for field in fields))
    return fused[fused.scores > 0]


def _with_spare_row(fields: list[Tensor]) -> list[Tensor]:
    """Adds a box of no class and no score, so that no step meets an empty tensor."""
    boxes, scores, classes, *masks = fields
    return [
        torch.cat([boxes, torch.tensor([[0.0, 0, 1, 1]])]),
        torch.cat([scores, torch.zeros(1)]),
        torch.cat([classes, torch.tensor([-1])]),
        *(torch.cat([grids, grids.new_zeros(1, *grids.shape[1:])]) for grids in masks),
    ]


def _is_mutual(choices: Tensor, choices_of_others: Tensor) -> Tensor:
    """Says for each of N boxes whether the one that it has chosen has chosen it too."""
    positions = torch.ones_like(choices).cumsum(0) - 1
    return choices_of_others[choices] == positions
