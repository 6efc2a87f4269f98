"""The base of one-stage detectors such as GFL and TOOD: it detects, scores given boxes and assigns targets."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple, override

import torch
from detectron2.config import CfgNode
from detectron2.layers import cat
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from cst_d2.modeling.batching import clip_batch, sent_to, starts_of, take
from cst_d2.modeling.compiling import compilable
from cst_d2.modeling.dense_heads.assigners import Assignment, assign_atss
from cst_d2.modeling.dense_heads.cells import Cells, CellTargets, cell_grid, join_levels
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.kernels.nms import suppress
from cst_d2.modeling.matching import box_iou
from cst_d2.modeling.targets import PaddedTargets, Targets
from cst_d2.structures.boxes import clip_boxes
from cst_d2.structures.features import Features

PRIOR_BIAS = -math.log(99)  # the logit of 0.01, at which every class score starts
_ANCHOR_SIDE = 8  # of ATSS's square anchors, in strides
_PADDING_MULTIPLE = 32  # an image on its own is padded to a multiple of this
_IGNORED_IOU = 0.5  # from which a cell's box counts as that of an ignored target
_KEPT_AT_ONCE = 256  # limits the memory of `final_boxes`, which may compare each kept box with every candidate


class LevelOutputs(NamedTuple):
    """What a head predicts on one level of the pyramid, as (N, channels, H, W) maps. `Cells` explains the fields."""

    log_scores: Tensor
    boxes: Tensor  # in strides
    vectors: Tensor
    raw: Tensor


class DenseDetector(Detector):
    """A detector that predicts class scores and a box at each cell of each level. A subclass adds `head` and `losses`.

    Attributes:
        in_features: The names of the backbone's maps that the head runs on.
        strides: The stride of each of those.
        channels: The number of channels that they all have.
        scales: A learned factor for each level's box outputs.
        score_floor: The score that a detection must exceed by default.
        per_level: How many candidates each level gives to NMS.
        nms_iou: The IoU above which NMS suppresses a box.
        clips_before_nms: Whether NMS compares boxes that are clipped to the image. Detections always are.
        most_detections: The limit on an image's detections.
    """

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        shapes = self.backbone.output_shape()
        self.in_features: list[str] = cfg.MODEL.DENSE.IN_FEATURES
        self.strides: list[int] = [shapes[name].stride for name in self.in_features]
        self.channels: int = shapes[self.in_features[0]].channels
        self.scales = nn.Parameter(torch.ones(len(self.strides)))
        self.score_floor: float = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        self.per_level: int = cfg.MODEL.DENSE.TOPK_PER_LEVEL
        self.nms_iou: float = cfg.MODEL.DENSE.NMS_THRESH
        self.clips_before_nms: bool = cfg.MODEL.DENSE.CLIP_BEFORE_NMS
        self.most_detections: int = cfg.TEST.DETECTIONS_PER_IMAGE

    @abstractmethod
    def head(self, level: Tensor, scale: Tensor) -> LevelOutputs:
        """Runs the head on one (N, C, H, W) level of the pyramid, whose entry in `scales` is `scale`."""

    def predict(self, maps: dict[str, Tensor]) -> Cells:
        """Runs the head on every level of the backbone's `maps`, and joins the cells of all levels."""
        log_scores, boxes, vectors, raw = self._run_head(maps)
        points, strides, level_sizes = self.grid(maps)
        return Cells(log_scores, boxes * strides[:, None], vectors, raw, points, strides, level_sizes)

    def grid(self, maps: dict[str, Tensor]) -> tuple[Tensor, Tensor, list[int]]:
        """Returns the `points`, `strides` and `level_sizes` of the `Cells` of the backbone's `maps`."""
        shapes = tuple(maps[name].shape[2:] for name in self.in_features)
        points, strides = cell_grid(shapes, tuple(self.strides), self.device)
        return points, strides, [shape.numel() for shape in shapes]

    @compilable
    def _run_head(self, maps: dict[str, Tensor]) -> list[Tensor]:
        """Returns each field of `LevelOutputs` for all levels together, as (N, M, channels)."""
        by_level = [self.head(maps[name], self.scales[index]) for index, name in enumerate(self.in_features)]
        return [join_levels(levels) for levels in zip(*by_level, strict=True)]

    @override
    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        return [output for name in self.in_features for output in self.head(features.maps[name], self.scales[0])]

    # Inference.

    @override
    def detect(self, features: Features, min_score: float | None = None) -> list[Instances]:
        if min_score is None:
            min_score = self.score_floor
        cells = self._cached_cells(features)
        scores, cell_indices, classes = self._best_candidates(cells)
        unclipped = take(cells.boxes, cell_indices)
        boxes = clip_batch(unclipped.clone(), features.image_sizes)
        is_usable = (scores > min_score) & (boxes[..., 2:] > boxes[..., :2]).all(dim=2)
        scores, order = scores.masked_fill(~is_usable, -torch.inf).sort(dim=1, descending=True, stable=True)
        most_usable = max(1, int(is_usable.sum(dim=1).amax()))  # worth a wait, since NMS compares all pairs
        scores, order = scores[:, :most_usable], order[:, :most_usable]
        boxes, classes = take(boxes, order), classes.gather(1, order)
        nms_boxes = boxes if self.clips_before_nms else take(unclipped, order)
        survivors = suppress(nms_boxes[:, None], scores[:, None], self.nms_iou, self.most_detections, classes[:, None])
        scores = scores.clamp(min=0)
        kept_classes = classes.gather(1, survivors.positions)

        # A GPU takes all images at once. A CPU takes each alone, and so spends no time on filler.
        images_at_once = 1 if boxes.is_cpu else len(boxes)
        final_boxes: list[Tensor] = []
        for first in range(0, len(boxes), images_at_once):
            images = slice(first, first + images_at_once)
            maps = {name: level[images] for name, level in features.maps.items()}
            kept = survivors.positions[images, : max(survivors.counts[images])]
            usable = images, slice(max(survivors.candidates[images]))
            candidates = boxes[usable], scores[usable], classes[usable]
            parts = [self.final_boxes(maps, part, *candidates) for part in kept.split(_KEPT_AT_ONCE, dim=1)]
            final_boxes += clip_batch(cat(parts, dim=1), features.image_sizes[images])
        return [
            Instances(
                size,
                pred_boxes=Boxes(final_boxes[image][:count]),
                scores=survivors.scores[image, :count],
                pred_classes=kept_classes[image, :count],
            )
            for image, (size, count) in enumerate(zip(features.image_sizes, survivors.counts, strict=True))
        ]

    def final_boxes(
        self, maps: dict[str, Tensor], kept: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor
    ) -> Tensor:
        """Returns the (N, R, 4) boxes of N images' detections, which a subclass may improve.

        The ONNX export traces it on one image, whose tensors, but for the maps, then lack the axis N.

        Args:
            maps: The backbone's maps of those images, each (N, C, H, W).
            kept: (N, R), the positions of candidates that NMS has kept, with the best first and any filler last.
            boxes: (N, P, 4), those of all candidates.
            scores: (N, P). Filler has 0.
            classes: (N, P).
        """
        return take(boxes, kept)

    @override
    def classify(self, features: Features, boxes: list[Boxes]) -> Tensor:
        cells = self._cached_cells(features)
        return as_distribution(_at_best_cells(cells, cells.log_scores, boxes, features.image_sizes))

    @override
    def embed(self, features: Features, boxes: list[Boxes]) -> Tensor:
        cells = self._cached_cells(features)
        return _at_best_cells(cells, cells.vectors, boxes, features.image_sizes)

    @torch.no_grad()
    def _cached_cells(self, features: Features) -> Cells:
        """Returns the result of `predict`. A teacher that detects and then classifies thus runs its head only once."""
        if "cells" not in features.memo:
            features.memo["cells"] = self.predict(features.maps)
        return features.memo["cells"]

    def _best_candidates(self, cells: Cells) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the scores, cells and classes, each (N, P), of the best pairs of a cell and a class on each level."""
        class_count = cells.log_scores.shape[2]
        levels = cells.log_scores.split(cells.level_sizes, dim=1)
        log_scores, positions = [], []  # among all pairs of an image
        for level, level_start in zip(levels, starts_of(cells.level_sizes), strict=True):
            best = level.flatten(1).topk(min(self.per_level, level[0].numel()))
            log_scores.append(best.values)
            positions.append(best.indices + level_start * class_count)
        all_positions = torch.cat(positions, dim=1)
        return torch.cat(log_scores, dim=1).exp(), all_positions // class_count, all_positions % class_count

    # Training.

    def assign(self, cells: Cells, labels: PaddedTargets, usable: Tensor, iou: Tensor, progress: float) -> Assignment:
        """Decides which cells of N images learn which of their boxes. Unless a subclass overrides it, ATSS does.

        Args:
            cells: The head's predictions for those images.
            labels: Their labels. One that is ignored must get no cell.
            usable: (N, M), true for the cells that lie in their image. No other may be positive.
            iou: (N, G, M), between each label and each cell's predicted box.
            progress: The share of the run's steps that are done.
        """
        matched = torch.zeros_like(usable, dtype=torch.int64)
        positive = torch.zeros_like(usable)
        quality = torch.zeros_like(usable, dtype=torch.float32)
        # Each image is taken alone, or the padding would change which of equally near cells are candidates.
        for image, is_usable in enumerate(usable):
            objects = (~labels.ignore[image]).nonzero()[:, 0]
            if not len(objects):
                continue
            rows = is_usable.nonzero()[:, 0]
            level_sizes = torch.stack([level.sum() for level in is_usable.split(cells.level_sizes)]).tolist()
            anchor_sides = _ANCHOR_SIDE * cells.strides[rows]
            assignment = assign_atss(cells.points[rows], anchor_sides, level_sizes, labels.boxes[image, objects])
            matched[image, rows] = objects[assignment.matched]
            positive[image, rows] = assignment.positive
            quality[image, rows] = assignment.quality
        return Assignment(matched, positive, quality)

    @torch.no_grad()
    def cell_targets(self, cells: Cells, targets: Targets) -> CellTargets:
        """Returns what each cell of the batch is trained towards."""
        # Cells beyond an image's own padded size exist only because another image of the batch is larger.
        sizes = [[_padded(side) for side in reversed(labels.image_size)] for labels in targets]
        usable = (cells.points < sent_to(self.device, sizes)[:, None]).all(dim=2)
        by_group = []
        for images, labels in targets.padded.groups(len(cells.points)):
            group_cells = replace(cells, log_scores=cells.log_scores[images], boxes=cells.boxes[images])
            by_group.append(self._group_targets(group_cells, labels, usable[images], targets.progress))
        return CellTargets(*(cat(list(field)) for field in zip(*by_group, strict=True)))

    def _group_targets(self, cells: Cells, labels: PaddedTargets, usable: Tensor, progress: float) -> CellTargets:
        """Returns the `CellTargets` of some images of a batch. The arguments are those of `assign`."""
        iou = box_iou(labels.boxes, cells.boxes)
        assignment = self.assign(cells, labels, usable, iou, progress)
        is_background = usable & ((iou * labels.ignore[..., None]).amax(dim=1) < _IGNORED_IOU)
        weights = labels.weights.gather(1, assignment.matched)
        return CellTargets(
            positive=assignment.positive,
            classes=labels.classes.gather(1, assignment.matched),
            boxes=take(labels.boxes, assignment.matched),
            quality=assignment.quality,
            class_weights=torch.where(assignment.positive, weights, is_background),
            box_weights=(labels.weights * ~labels.loose).gather(1, assignment.matched),
        )


def as_distribution(log_scores: Tensor) -> Tensor:
    """Turns (R, K) logarithms of independent class scores into (R, K + 1) probabilities, with the background last.

    The best score is taken as the probability that there is an object, and the classes share that by their scores.
    """
    objectness = log_scores.amax(dim=1, keepdim=True).exp()
    return torch.cat([objectness * log_scores.softmax(dim=1), 1 - objectness], dim=1)


def _at_best_cells(cells: Cells, values: Tensor, boxes: list[Boxes], image_sizes: list[tuple[int, int]]) -> Tensor:
    """Returns (R, D): for each box, the row of the (N, M, D) `values` at the cell that best stands for that box.

    That is the cell with the highest task alignment, score · IoU⁶, as TOOD defines it.
    """
    rows = []
    for image, (image_boxes, size) in enumerate(zip(boxes, image_sizes, strict=True)):
        iou = box_iou(image_boxes.tensor, clip_boxes(cells.boxes[image].clone(), size))
        scores = cells.log_scores[image].amax(dim=1).exp()
        rows.append(values[image, (scores * iou**6).argmax(dim=1)])
    return torch.cat(rows)


def _padded(side: int) -> int:
    """Returns the length to which a side of an image on its own is padded."""
    return math.ceil(side / _PADDING_MULTIPLE) * _PADDING_MULTIPLE
