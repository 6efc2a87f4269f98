"""From a pyramid to detections, for each kind of detector, in steps that survive tracing.

Tracing freezes every Python branch and number. So here sizes stay tensors, and nothing branches on the image.
"""

from collections.abc import Callable
from typing import Any

import torch
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor
from torchvision.ops import nms

from cst_d2.inference.limits import Caps, Crowding
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.meta_arch.cascade import CascadeRCNN
from cst_d2.modeling.meta_arch.dense import DenseDetector
from cst_d2.modeling.meta_arch.faster_rcnn import FasterRCNN
from cst_d2.utils.errors import UserError

Maps = dict[str, Tensor]
Within = Callable[..., list[Tensor]]  # from the four `Caps`, as tensors, to boxes, scores and classes


def shape_of(tensor: Tensor) -> Tensor:
    return torch._shape_as_tensor(tensor)


def count_up(count: Tensor) -> Tensor:
    return torch.arange(count)  # type: ignore[call-overload]


def clip(boxes: Tensor, extent: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), extent)


def larger_than(boxes: Tensor, side: float) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0] > side) & (boxes[:, 3] - boxes[:, 1] > side)


def select(mask: Tensor, *tensors: Tensor) -> list[Tensor]:
    rows = mask.nonzero()[:, 0]
    return [tensor[rows] for tensor in tensors]


def _grouped_nms(boxes: Tensor, scores: Tensor, groups: Tensor, extent: Tensor, iou: float) -> Tensor:
    """Indices, best first. The groups are moved apart, so that none suppresses another."""
    return nms(boxes + groups.float()[:, None] * (extent.max() + 1), scores, iou)


def detect(model: Detector, maps: Maps, extent: Tensor, caps: Caps, crowding: Crowding | None) -> list[Tensor]:
    """Boxes (N, 4), scores and classes, best first, as `Predictor` chooses them; and masks, if the model has them."""
    if not isinstance(model, DenseDetector | FasterRCNN | CascadeRCNN):
        raise UserError(f"There is no ONNX form of a {type(model).__name__}.")
    within = _dense(model, maps, extent) if isinstance(model, DenseDetector) else _two_stage(model, maps, extent)
    found = within(*torch.tensor(caps).unbind())
    if crowding:  # a graph cannot skip the second detection, so for an ordinary image that gets caps of 1
        crowded = crowding.is_crowded(model, found[1])
        second = within(*(torch.tensor(crowding.raised) * crowded.long()).clamp(min=1).unbind())
        better = crowded & crowding.finds_more(found[1], second[1])
        wanted = torch.cat([(~better).expand_as(found[1]), better.expand_as(second[1])])
        found = select(wanted, *map(torch.cat, zip(found, second, strict=True)))
    if isinstance(model, CascadeRCNN) and model.has_masks:
        # With one box more, because some of onnxruntime's layers refuse an empty batch.
        levels = [maps[name] for name in model.stages[0].box_in_features]
        pooled = _pool(model.mask_pooler, levels, torch.cat([found[0], extent.new_ones(1, 4)]))
        found.append(model.mask_probabilities(pooled, torch.cat([found[2], found[2].new_zeros(1)]))[:-1])
    return found


def _top(values: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    return values.topk(torch.minimum(shape_of(values)[0], most))  # type: ignore[arg-type]


def _dense(model: DenseDetector, maps: Maps, extent: Tensor) -> Within:
    levels = [
        [each[0].flatten(1).T for each in model.head(maps[name], scale)[:2]]
        for name, scale in zip(model.in_features, model.scales.unbind(), strict=True)
    ]

    def within(detections: Tensor, _anchors: Tensor, _proposals: Tensor, per_level: Tensor) -> list[Tensor]:
        picked = []
        for (log_scores, corners), stride in zip(levels, model.strides, strict=True):
            count, (best, rows) = shape_of(log_scores)[1], _top(log_scores.reshape(-1), per_level)
            cells = rows.div(count, rounding_mode="trunc")
            picked.append((clip(corners[cells] * stride, extent), best.exp(), rows - cells * count))
        boxes, scores, classes = (torch.cat(part) for part in zip(*picked, strict=True))
        boxes, scores, classes = select((scores > model.score_floor) & larger_than(boxes, 0), boxes, scores, classes)
        kept = _grouped_nms(boxes, scores, classes, extent, model.nms_iou)[:detections]
        return [clip(model.final_boxes(maps, kept, boxes, scores, classes), extent), scores[kept], classes[kept]]

    return within


def _two_stage(model: FasterRCNN | CascadeRCNN, maps: Maps, extent: Tensor) -> Within:
    rpn, stages = model.proposal_generator, list(model.stages) if isinstance(model, CascadeRCNN) else [model.roi_heads]
    inputs, levels = ([maps[name] for name in names] for names in (rpn.in_features, stages[0].box_in_features))
    predictions = list(zip(rpn.anchor_generator(inputs), *rpn.rpn_head(inputs), strict=True))

    def within(detections: Tensor, anchors: Tensor, proposals: Tensor, _per_level: Tensor) -> list[Tensor]:
        boxes, logits = _propose(rpn, predictions, extent, anchors)[:proposals], []
        for stage in stages:
            scores, deltas = stage.box_predictor(stage.box_head(_pool(stage.box_pooler, levels, boxes)))
            logits.append(scores)
            if stage is not stages[-1]:
                boxes = clip(stage.box_predictor.box2box_transform.apply_deltas(deltas, boxes), extent)
        return [each[:detections] for each in _best(stages[-1], boxes, torch.stack(logits).mean(dim=0), deltas, extent)]

    return within


def _propose(rpn: Any, predictions: list[tuple[Boxes, Tensor, Tensor]], extent: Tensor, per_level: Tensor) -> Tensor:
    """(P, 4) proposals, best first, from the anchors, logits and deltas of each level."""
    picked = []
    for level, (anchors, logits, deltas) in enumerate(predictions):
        logits, deltas = logits.permute(0, 2, 3, 1).reshape(-1), deltas.permute(0, 2, 3, 1).reshape(-1, 4)
        best, rows = _top(logits, per_level)
        decoded = rpn.box2box_transform.apply_deltas(deltas[rows], anchors.tensor[rows])
        picked.append((clip(decoded, extent), best, torch.full_like(rows, level)))
    boxes, scores, levels = (torch.cat(part) for part in zip(*picked, strict=True))
    boxes, scores, levels = select(larger_than(boxes, rpn.min_box_size), boxes, scores, levels)
    return boxes[_grouped_nms(boxes, scores, levels, extent, rpn.nms_thresh)]


def _pool(pooler: ROIPooler, maps: list[Tensor], boxes: Tensor) -> Tensor:
    levels = assign_boxes_to_levels(
        [Boxes(boxes)], pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
    )
    rows = [(levels == level).nonzero()[:, 0] for level in range(len(maps))]
    pooled = [
        pool(level, torch.cat([torch.zeros_like(boxes[own][:, :1]), boxes[own]], dim=1))
        for pool, level, own in zip(pooler.level_poolers, maps, rows, strict=True)
    ]
    return torch.cat(pooled)[torch.cat(rows).float().argsort()]


def _best(heads: Any, proposals: Tensor, logits: Tensor, deltas: Tensor, extent: Tensor) -> list[Tensor]:
    predictor = heads.box_predictor
    scores = logits.softmax(dim=1)[:, :-1]
    found = (scores > predictor.test_score_thresh).nonzero()
    rows, classes = found[:, 0], found[:, 1]
    scores = scores.reshape(-1)[rows * heads.num_classes + classes]
    own = rows if predictor.bbox_pred.out_features == 4 else rows * heads.num_classes + classes
    boxes = clip(predictor.box2box_transform.apply_deltas(deltas.reshape(-1, 4)[own], proposals[rows]), extent)
    kept = _grouped_nms(boxes, scores, classes, extent, predictor.test_nms_thresh)
    return [boxes[kept], scores[kept], classes[kept]]
