"""From a pyramid to detections, for each kind of detector, in steps that can be traced.

These steps repeat those of the detectors' own `detect`, which loops over images and branches on what it finds. They
use the detectors' layers, and the tests hold the two to the same results.
"""

from typing import Any

import torch
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor
from torchvision.ops import nms

from cst_d2.export.onnx_tracing import clip, larger_than, select, shape_of
from cst_d2.inference.limits import Caps, Crowding
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.meta_arch.cascade import CascadeRCNN
from cst_d2.modeling.meta_arch.dense import DenseDetector
from cst_d2.modeling.meta_arch.faster_rcnn import FasterRCNN
from cst_d2.utils.errors import UserError

type Maps = dict[str, Tensor]  # (1, C, H, W) by the level's name


def detect(detector: Detector, maps: Maps, extent: Tensor, caps: Caps, crowding: Crowding | None) -> list[Tensor]:
    """Detects in one image as `Predictor` does.

    Args:
        detector: One of this package's kinds.
        maps: Its backbone's output.
        extent: The width, height, width and height of the image, without padding.
        caps: The usual caps.
        crowding: The rule that raises them, if any.

    Returns:
        Boxes (N, 4), scores (N,) and classes (N,), best first; and masks (N, S, S) if the detector has them.
    """
    heads: _DenseHeads | _RegionHeads
    if isinstance(detector, DenseDetector):
        heads = _DenseHeads(detector, maps, extent)
    elif isinstance(detector, FasterRCNN | CascadeRCNN):
        heads = _RegionHeads(detector, maps, extent)
    else:
        raise UserError(f"There is no ONNX form of a {type(detector).__name__}.")

    boxes, scores, classes = heads.detect(torch.tensor(caps))
    if crowding:
        # A trace cannot skip the second detection. For an ordinary image it gets caps of 1, and so costs little.
        is_crowded = crowding.is_crowded(detector, scores)
        second_caps = (torch.tensor(crowding.raised) * is_crowded.long()).clamp(min=1)
        second_boxes, second_scores, second_classes = heads.detect(second_caps)
        takes_second = is_crowded & crowding.finds_more(scores, second_scores)
        boxes, scores, classes = select(
            torch.cat([(~takes_second).expand_as(scores), takes_second.expand_as(second_scores)]),
            torch.cat([boxes, second_boxes]),
            torch.cat([scores, second_scores]),
            torch.cat([classes, second_classes]),
        )
    if isinstance(detector, CascadeRCNN) and detector.has_masks:
        return [boxes, scores, classes, _masks(detector, maps, boxes, classes)]
    return [boxes, scores, classes]


class _DenseHeads:
    """Runs a dense detector's head once, and picks its detections within any caps."""

    def __init__(self, detector: DenseDetector, maps: Maps, extent: Tensor) -> None:
        self.detector = detector
        self.maps = maps
        self.extent = extent
        self.levels = []  # for each, the log scores (cells, K) and the boxes (cells, 4) in strides
        for name, scale in zip(detector.in_features, detector.scales.unbind(), strict=True):
            log_scores, boxes, *_ = detector.head(maps[name], scale)
            self.levels.append((log_scores[0].flatten(1).T, boxes[0].flatten(1).T))

    def detect(self, caps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns boxes, scores and classes, for the four `Caps` in a tensor."""
        most_detections, _, _, most_cells = caps.unbind()
        detector = self.detector
        by_level = []
        for (log_scores, cell_boxes), stride in zip(self.levels, detector.strides, strict=True):
            class_count = shape_of(log_scores)[1]
            best_log_scores, positions = _top(log_scores.reshape(-1), most_cells)
            cells = positions.div(class_count, rounding_mode="trunc")
            by_level.append((cell_boxes[cells] * stride, best_log_scores.exp(), positions - cells * class_count))
        unclipped, scores, classes = map(torch.cat, zip(*by_level, strict=True))
        boxes = clip(unclipped, self.extent)
        compared, span = (boxes, self.extent) if detector.clips_before_nms else (unclipped, 2 * unclipped.abs())
        is_usable = (scores > detector.score_floor) & larger_than(boxes, 0)
        boxes, compared, scores, classes = select(is_usable, boxes, compared, scores, classes)
        kept = _grouped_nms(compared, scores, classes, span, detector.nms_iou)[:most_detections]
        final_boxes = detector.final_boxes(self.maps, kept, boxes, scores, classes)
        return clip(final_boxes, self.extent), scores[kept], classes[kept]


class _RegionHeads:
    """Runs the RPN's head once, and the box heads on the proposals within any caps."""

    def __init__(self, detector: FasterRCNN | CascadeRCNN, maps: Maps, extent: Tensor) -> None:
        self.rpn: Any = detector.proposal_generator
        self.stages: list[Any] = list(detector.stages) if isinstance(detector, CascadeRCNN) else [detector.roi_heads]
        self.extent = extent
        self.box_maps = [maps[name] for name in self.stages[0].box_in_features]
        rpn_maps = [maps[name] for name in self.rpn.in_features]
        self.anchors = self.rpn.anchor_generator(rpn_maps)
        self.objectness, self.anchor_deltas = self.rpn.rpn_head(rpn_maps)

    def detect(self, caps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns boxes, scores and classes, for the four `Caps` in a tensor."""
        most_detections, most_anchors, most_proposals, _ = caps.unbind()
        proposals = self._propose(most_anchors)[:most_proposals]
        logits_by_stage = []
        for stage in self.stages:
            pooled = _pool(stage.box_pooler, self.box_maps, proposals)
            logits, deltas = stage.box_predictor(stage.box_head(pooled))
            logits_by_stage.append(logits)
            if stage is not self.stages[-1]:
                proposals = clip(stage.box_predictor.box2box_transform.apply_deltas(deltas, proposals), self.extent)
        mean_logits = torch.stack(logits_by_stage).mean(dim=0)
        boxes, scores, classes = self._candidates(proposals, mean_logits, deltas)
        nms_iou = self.stages[-1].box_predictor.test_nms_thresh
        kept = _grouped_nms(boxes, scores, classes, self.extent, nms_iou)[:most_detections]
        return boxes[kept], scores[kept], classes[kept]

    def _propose(self, most_anchors: Tensor) -> Tensor:
        """Returns (P, 4) proposals, best first, from the best anchors of each level."""
        by_level = []
        for level, anchors in enumerate(self.anchors):
            logits = self.objectness[level].permute(0, 2, 3, 1).reshape(-1)
            deltas = self.anchor_deltas[level].permute(0, 2, 3, 1).reshape(-1, 4)
            best_logits, rows = _top(logits, most_anchors)
            level_boxes = self.rpn.box2box_transform.apply_deltas(deltas[rows], anchors.tensor[rows])
            by_level.append((clip(level_boxes, self.extent), best_logits, torch.full_like(rows, level)))
        boxes, logits, levels = map(torch.cat, zip(*by_level, strict=True))
        boxes, logits, levels = select(larger_than(boxes, self.rpn.min_box_size), boxes, logits, levels)
        return boxes[_grouped_nms(boxes, logits, levels, self.extent, self.rpn.nms_thresh)]

    def _candidates(self, proposals: Tensor, logits: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a box, a score and a class for each pair of a proposal and a class that passes the score floor."""
        predictor = self.stages[-1].box_predictor
        probabilities = logits.softmax(dim=1)[:, :-1]
        pairs = (probabilities > predictor.test_score_thresh).nonzero()
        rows, classes = pairs[:, 0], pairs[:, 1]
        flat_positions = rows * self.stages[-1].num_classes + classes
        is_class_agnostic = predictor.bbox_pred.out_features == 4
        own_deltas = deltas.reshape(-1, 4)[rows if is_class_agnostic else flat_positions]
        boxes = predictor.box2box_transform.apply_deltas(own_deltas, proposals[rows])
        return clip(boxes, self.extent), probabilities.reshape(-1)[flat_positions], classes


def _masks(detector: CascadeRCNN, maps: Maps, boxes: Tensor, classes: Tensor) -> Tensor:
    """Returns (N, S, S) probabilities. One box is added, since some of ONNX Runtime's layers refuse an empty batch."""
    levels = [maps[name] for name in detector.stages[0].box_in_features]
    pooled = _pool(detector.mask_pooler, levels, torch.cat([boxes, boxes.new_ones(1, 4)]))
    return detector.mask_probabilities(pooled, torch.cat([classes, classes.new_zeros(1)]))[:-1]


def _pool(pooler: ROIPooler, maps: list[Tensor], boxes: Tensor) -> Tensor:
    """Returns what `pooler` gives for the (N, 4) boxes of one image."""
    level_of_box = assign_boxes_to_levels(
        [Boxes(boxes)], pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
    )
    rows_by_level, pooled_by_level = [], []
    for level, (level_pooler, level_map) in enumerate(zip(pooler.level_poolers, maps, strict=True)):
        rows = (level_of_box == level).nonzero()[:, 0]
        level_boxes = boxes[rows]
        image_indices = torch.zeros_like(level_boxes[:, :1])
        pooled_by_level.append(level_pooler(level_map, torch.cat([image_indices, level_boxes], dim=1)))
        rows_by_level.append(rows)
    original_order = torch.cat(rows_by_level).float().argsort()
    return torch.cat(pooled_by_level)[original_order]


def _top(values: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """Returns up to `most` of the highest (N,) values, and their positions."""
    return values.topk(torch.minimum(shape_of(values)[0], most))  # type: ignore[arg-type]


def _grouped_nms(boxes: Tensor, scores: Tensor, groups: Tensor, span: Tensor, iou: float) -> Tensor:
    """Returns the positions that NMS keeps, best first.

    So that no group suppresses another, they are moved apart by more than the highest value in `span`. No two
    coordinates of the `boxes` may differ by more than that.
    """
    offsets = groups.float()[:, None] * (span.max() + 1)
    return nms(boxes + offsets, scores, iou)
