"""The base of one-stage detectors such as GFL and TOOD: decoding, scoring given boxes, and assigning targets."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, batched_nms
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.compiling import compilable
from cst_d2.modeling.dense_heads.assigners import Assignment, assign_atss
from cst_d2.modeling.detector import Detector, Features, Targets
from cst_d2.modeling.kernels.deformable import cell_positions
from cst_d2.modeling.matching import box_iou, is_exact
from cst_d2.structures.boxes import clip_boxes

PRIOR_BIAS = -math.log(99)  # a probability of 0.01
_ANCHOR_SIDE = 8  # strides


def conv(inputs: int, outputs: int, kernel: int = 3, *, std: float = 0.01, bias: float = 0, **options: Any) -> Conv2d:
    layer = Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias="norm" not in options, **options)
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


def group_norm(channels: int) -> nn.GroupNorm:
    """Eight channels a group, which at the usual width of 256 makes 32 groups."""
    return nn.GroupNorm(channels // math.gcd(channels, 8), channels)


def conv_norm_relu(channels: int) -> Conv2d:
    return conv(channels, channels, norm=group_norm(channels), activation=F.relu)


@dataclass
class Cells:
    """What a head predicts at the M cells of N images, level after level."""

    log_scores: Tensor  # (N, M, K)
    boxes: Tensor  # (N, M, 4)
    vectors: Tensor  # (N, M, D): what the scores were read from
    raw: Tensor  # (N, M, any): whatever else the head's loss needs
    points: Tensor  # (M, 2)
    strides: Tensor  # (M,)
    levels: list[int]  # how many cells each has


@dataclass
class CellTargets:
    """What the (N, M) cells are trained towards. All but `counted` is for the P positive cells alone."""

    counted: Tensor  # (N, M): the cell's weight in the class loss; 0 if it is neither object nor background
    image: Tensor  # (P,)
    cell: Tensor
    classes: Tensor
    boxes: Tensor  # (P, 4)
    box_weights: Tensor  # 0 for a box that is not to be regressed
    quality: Tensor

    def class_loss(self, formula: Callable[[Tensor, Tensor], Tensor], log_scores: Tensor, values: Tensor) -> Tensor:
        """The sum over cells and classes, the target being `values` at a positive's own class and 0 elsewhere."""
        wanted = torch.zeros_like(log_scores).index_put_((self.image, self.cell, self.classes), values)
        return (formula(log_scores, wanted).sum(dim=2) * self.counted).sum()


class DenseDetector(Detector):
    """A one-stage detector that predicts scores and a box at each cell. A subclass adds `head` and `losses`."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        backbone, model, dense = self.backbone, cfg.MODEL, cfg.MODEL.DENSE
        self.in_features: list[str] = dense.IN_FEATURES
        self.strides: list[int] = [backbone.output_shape()[name].stride for name in self.in_features]
        self.channels: int = backbone.output_shape()[self.in_features[0]].channels
        self.scales = nn.Parameter(torch.ones(len(self.strides)))
        self.score_floor: float = model.ROI_HEADS.SCORE_THRESH_TEST
        self.per_level: int = dense.TOPK_PER_LEVEL
        self.nms_iou: float = dense.NMS_THRESH
        self.most_detections: int = cfg.TEST.DETECTIONS_PER_IMAGE

    @abstractmethod
    def head(self, level: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The first four fields of `Cells` for one level, each as an (N, C, H, W) map. Boxes are in strides."""

    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        return [each for name in self.in_features for each in self.head(features.maps[name], self.scales[0])]

    @compilable
    def predict(self, maps: dict[str, Tensor]) -> Cells:
        """Runs the head on every level, and joins the levels' cells. Boxes and points are in pixels."""
        rows = []
        for index, (name, stride) in enumerate(zip(self.in_features, self.strides, strict=True)):
            outputs = self.head(maps[name], self.scales[index])
            log_scores, boxes, vectors, raw = (each.flatten(2).transpose(1, 2) for each in outputs)
            points = corner_map(maps[name])[0, :2].flatten(1).T * stride
            rows.append(
                (log_scores, boxes * stride, vectors, raw, points[None], torch.ones_like(points.T[:1]) * stride)
            )
        log_scores, boxes, vectors, raw, points, strides = (torch.cat(each, dim=1) for each in zip(*rows, strict=True))
        return Cells(log_scores, boxes, vectors, raw, points[0], strides[0], [row[0].shape[1] for row in rows])

    @torch.no_grad()
    def _predicted(self, features: Features) -> Cells:
        """A teacher detects and then scores boxes on the same features: its head runs once."""
        if "cells" not in features.memo:
            features.memo["cells"] = self.predict(features.maps)
        return features.memo["cells"]

    def detect(self, features: Features, min_score: float | None = None) -> list[Instances]:
        cells = self._predicted(features)
        picked, first, classes = [], 0, cells.log_scores.shape[2]
        for level in cells.log_scores.split(cells.levels, dim=1):
            best, positions = level.flatten(1).topk(min(self.per_level, level[0].numel()))
            picked.append((best.exp(), positions // classes + first, positions % classes))
            first += level.shape[1]
        found = []
        by_image = (torch.cat(each, dim=1) for each in zip(*picked, strict=True))
        for image, (size, scores, cell, names) in enumerate(zip(features.image_sizes, *by_image, strict=True)):
            boxes = clip_boxes(cells.boxes[image, cell], size)
            usable = (scores > (self.score_floor if min_score is None else min_score)) & Boxes(boxes).nonempty()
            rows = usable.nonzero()[:, 0]
            boxes, scores, names = boxes[rows], scores[rows], names[rows]
            kept = batched_nms(boxes, scores, names, self.nms_iou)[: self.most_detections]
            maps = {name: each[image : image + 1] for name, each in features.maps.items()}
            final = clip_boxes(self.final_boxes(maps, kept, boxes, scores, names), size)
            found.append(Instances(size, pred_boxes=Boxes(final), scores=scores[kept], pred_classes=names[kept]))
        return found

    def final_boxes(
        self, maps: dict[str, Tensor], kept: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor
    ) -> Tensor:
        """(R, 4): the corners of one image's candidates at the indices that NMS has `kept`. It must be traceable."""
        return boxes[kept]

    def _of_best_cells(self, features: Features, boxes: list[Boxes], values: Tensor) -> Tensor:
        """(R, D): for each box, the row of `values` (N, M, D) at the cell with the highest score · IoU⁶."""
        cells, rows = self._predicted(features), []
        for index, (asked, size) in enumerate(zip(boxes, features.image_sizes, strict=True)):
            iou = box_iou(asked.tensor, clip_boxes(cells.boxes[index].clone(), size))
            rows.append(values[index, (cells.log_scores[index].amax(dim=1).exp() * iou**6).argmax(dim=1)])
        return torch.cat(rows)

    def classify(self, features: Features, boxes: list[Boxes]) -> Tensor:
        return as_distribution(self._of_best_cells(features, boxes, self._predicted(features).log_scores))

    def embed(self, features: Features, boxes: list[Boxes]) -> Tensor:
        return self._of_best_cells(features, boxes, self._predicted(features).vectors)

    def assign(self, cells: Cells, image: int, usable: Tensor, labels: Instances, progress: float) -> Assignment:
        """Assigns the `labels` of one image to its cells `usable`, which are indices from every level."""
        ends = torch.searchsorted(usable, usable.new_tensor(cells.levels).cumsum(0))
        levels = ends.diff(prepend=ends.new_zeros(1)).tolist()
        return assign_atss(cells.points[usable], _ANCHOR_SIDE * cells.strides[usable], levels, labels.gt_boxes.tensor)

    @torch.no_grad()
    def cell_targets(self, cells: Cells, targets: Targets) -> CellTargets:
        counted, positives = torch.zeros_like(cells.boxes[..., 0]), []
        for image, labels in enumerate(targets.instances):
            padded = [
                -(-side // 32) * 32 for side in labels.image_size
            ]  # what lies beyond pads to another image's size
            usable = ((cells.points[:, 0] < padded[1]) & (cells.points[:, 1] < padded[0])).nonzero()[:, 0]
            counted[image, usable] = 1
            if labels.has("gt_ignore") and len(labels):
                near = box_iou(labels.gt_boxes.tensor, cells.boxes[image]) >= 0.5
                counted[image] *= ~(near & labels.gt_ignore[:, None]).any(dim=0)
                labels = labels[~labels.gt_ignore]
            cell, matched, quality = usable[:0], usable[:0], counted[image, :0]
            if len(labels):
                assigned = self.assign(cells, image, usable, labels, targets.progress)
                rows = assigned.positive.nonzero()[:, 0]
                cell, matched, quality = usable[rows], assigned.matched[rows], assigned.quality[rows]
            weights = labels.gt_weights[matched] if labels.has("gt_weights") else torch.ones_like(quality)
            counted[image, cell] = weights
            own = (
                labels.gt_classes[matched],
                labels.gt_boxes.tensor[matched],
                weights * is_exact(labels, matched),
                quality,
            )
            positives.append((torch.full_like(cell, image), cell, *own))
        return CellTargets(counted, *map(torch.cat, zip(*positives, strict=True)))


def corner_map(level: Tensor) -> Tensor:
    """(1, 4, H, W): x, y, x, y of each cell, in strides."""
    rows, columns = cell_positions(level)
    x, y = columns + 0 * rows, rows + 0 * columns
    return torch.stack([x, y, x, y])[None]


def boxes_from_distances(level: Tensor, sides: Tensor) -> Tensor:
    """Corners from each cell's distances to the left, top, right and bottom, both (N, 4, H, W) and in strides."""
    return corner_map(level) + torch.cat([-sides[:, :2], sides[:, 2:]], dim=1)


def as_distribution(log_scores: Tensor) -> Tensor:
    """(R, K + 1) from K independent scores: the best one is the chance of an object, which the classes share."""
    anything = log_scores.amax(dim=1, keepdim=True).exp()
    return torch.cat([anything * log_scores.softmax(dim=1), 1 - anything], dim=1)
