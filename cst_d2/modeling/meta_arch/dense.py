"""The base of one-stage detectors such as GFL and TOOD: it detects, scores given boxes and assigns targets."""

import math
from abc import abstractmethod
from typing import NamedTuple, override

import torch
from detectron2.config import CfgNode
from detectron2.layers import batched_nms
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from cst_d2.modeling.batching import starts_of
from cst_d2.modeling.compiling import compilable
from cst_d2.modeling.dense_heads.assigners import Assignment, assign_atss
from cst_d2.modeling.dense_heads.cells import Cells, CellTargets, corner_map
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.matching import box_iou, is_exact
from cst_d2.modeling.targets import Targets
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

    @compilable
    def predict(self, maps: dict[str, Tensor]) -> Cells:
        """Runs the head on every level of the backbone's `maps`, and joins the cells of all levels."""
        log_scores, boxes, vectors, raw, points, strides = [], [], [], [], [], []
        for index, (name, stride) in enumerate(zip(self.in_features, self.strides, strict=True)):
            outputs = self.head(maps[name], self.scales[index])
            log_scores.append(_by_cell(outputs.log_scores))
            boxes.append(_by_cell(outputs.boxes) * stride)
            vectors.append(_by_cell(outputs.vectors))
            raw.append(_by_cell(outputs.raw))
            points.append(_by_cell(corner_map(maps[name]))[0, :, :2] * stride)
            strides.append(torch.full_like(points[-1][:, 0], stride))
        return Cells(
            log_scores=torch.cat(log_scores, dim=1),
            boxes=torch.cat(boxes, dim=1),
            vectors=torch.cat(vectors, dim=1),
            raw=torch.cat(raw, dim=1),
            points=torch.cat(points),
            strides=torch.cat(strides),
            level_sizes=[level.shape[1] for level in log_scores],
        )

    @override
    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        return [output for name in self.in_features for output in self.head(features.maps[name], self.scales[0])]

    # Inference.

    @override
    def detect(self, features: Features, min_score: float | None = None) -> list[Instances]:
        if min_score is None:
            min_score = self.score_floor
        cells = self._cached_cells(features)
        all_scores, all_cells, all_classes = self._best_candidates(cells)
        detections = []
        for image, size in enumerate(features.image_sizes):
            boxes = clip_boxes(cells.boxes[image, all_cells[image]], size)
            is_usable = (all_scores[image] > min_score) & Boxes(boxes).nonempty()
            usable = is_usable.nonzero()[:, 0]
            boxes, scores, classes = boxes[usable], all_scores[image, usable], all_classes[image, usable]
            nms_boxes = boxes if self.clips_before_nms else cells.boxes[image, all_cells[image, usable]]
            kept = batched_nms(nms_boxes, scores, classes, self.nms_iou)[: self.most_detections]

            image_maps = {name: level[image : image + 1] for name, level in features.maps.items()}
            parts = [self.final_boxes(image_maps, part, boxes, scores, classes) for part in kept.split(_KEPT_AT_ONCE)]
            final = Boxes(clip_boxes(torch.cat(parts), size))
            detections.append(Instances(size, pred_boxes=final, scores=scores[kept], pred_classes=classes[kept]))
        return detections

    def final_boxes(
        self, maps: dict[str, Tensor], kept: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor
    ) -> Tensor:
        """Returns the (R, 4) boxes of one image's detections, which a subclass may improve. The ONNX export traces it.

        Args:
            maps: The backbone's maps of that image alone, each (1, C, H, W).
            kept: (R,), the positions of candidates that NMS has kept, with the best first.
            boxes: (P, 4), those of all candidates.
            scores: (P,).
            classes: (P,).
        """
        return boxes[kept]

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
        scores, cell_indices, classes = [], [], []
        for level, level_start in zip(levels, starts_of(cells.level_sizes), strict=True):
            log_scores, positions = level.flatten(1).topk(min(self.per_level, level[0].numel()))
            scores.append(log_scores.exp())
            cell_indices.append(positions // class_count + level_start)
            classes.append(positions % class_count)
        return torch.cat(scores, dim=1), torch.cat(cell_indices, dim=1), torch.cat(classes, dim=1)

    # Training.

    def assign(self, cells: Cells, image: int, usable: Tensor, labels: Instances, progress: float) -> Assignment:
        """Decides which cells of one image learn which of its boxes. Unless a subclass overrides it, ATSS does.

        Args:
            cells: The head's predictions for the batch.
            image: The position of the image in the batch.
            usable: (U,), the rising indices of the cells that lie in the image. The result is for those cells.
            labels: The image's labels. There is at least one.
            progress: The share of the run's steps that are done.
        """
        level_ends = torch.searchsorted(usable, usable.new_tensor(cells.level_sizes).cumsum(0))
        level_sizes = level_ends.diff(prepend=level_ends.new_zeros(1)).tolist()
        anchor_sides = _ANCHOR_SIDE * cells.strides[usable]
        return assign_atss(cells.points[usable], anchor_sides, level_sizes, labels.gt_boxes.tensor)

    @torch.no_grad()
    def cell_targets(self, cells: Cells, targets: Targets) -> CellTargets:
        """Returns what each cell of the batch is trained towards."""
        by_image = [self._image_targets(cells, image, labels, targets.progress) for image, labels in enumerate(targets)]
        return CellTargets(*(torch.cat(field) for field in zip(*by_image, strict=True)))

    def _image_targets(self, cells: Cells, image: int, labels: Instances, progress: float) -> CellTargets:
        """Returns the `CellTargets` of a single image, whose `class_weights` are (1, M)."""
        # Cells beyond this size exist only because another image of the batch is larger.
        height, width = (math.ceil(side / _PADDING_MULTIPLE) * _PADDING_MULTIPLE for side in labels.image_size)
        is_usable = (cells.points[:, 0] < width) & (cells.points[:, 1] < height)
        usable = is_usable.nonzero()[:, 0]
        class_weights = is_usable.to(cells.boxes.dtype)
        if labels.has("gt_ignore") and len(labels):
            is_near = box_iou(labels.gt_boxes.tensor, cells.boxes[image]) >= _IGNORED_IOU
            class_weights *= ~(is_near & labels.gt_ignore[:, None]).any(dim=0)
            labels = labels[~labels.gt_ignore]

        if len(labels):
            assignment = self.assign(cells, image, usable, labels, progress)
            rows = assignment.positive.nonzero()[:, 0]
            positives, matched, quality = usable[rows], assignment.matched[rows], assignment.quality[rows]
        else:
            positives, matched, quality = usable[:0], usable[:0], class_weights[:0]
        weights = labels.gt_weights[matched] if labels.has("gt_weights") else torch.ones_like(quality)
        class_weights[positives] = weights
        return CellTargets(
            class_weights=class_weights[None],
            image=torch.full_like(positives, image),
            cell=positives,
            classes=labels.gt_classes[matched],
            boxes=labels.gt_boxes.tensor[matched],
            box_weights=weights * is_exact(labels, matched),
            quality=quality,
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


def _by_cell(level: Tensor) -> Tensor:
    """Turns an (N, C, H, W) map into (N, H · W, C)."""
    return level.flatten(2).transpose(1, 2)
