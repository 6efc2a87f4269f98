"""The default detector: GFL's outputs from short towers, with task-aligned assignment from the first step."""

from typing import NamedTuple, override

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.batching import take, take_rows
from cst_d2.modeling.compiling import compilable
from cst_d2.modeling.dense_heads.assigners import Assignment, assign_aligned
from cst_d2.modeling.dense_heads.cells import (
    SIDE_BINS,
    Cells,
    boxes_from_distances,
    distances_to_sides,
    join_levels,
)
from cst_d2.modeling.dense_heads.losses import (
    distribution_focal_loss,
    giou_loss_of_distances,
    quality_focal_loss_with_logits,
)
from cst_d2.modeling.dense_heads.refiner import BoxRefiner
from cst_d2.modeling.detector import DETECTOR_REGISTRY
from cst_d2.modeling.kernels.canvas import run_towers
from cst_d2.modeling.kernels.folding import folding
from cst_d2.modeling.kernels.sparse_tower import tower_at
from cst_d2.modeling.layers import conv_block, head_conv
from cst_d2.modeling.matching import box_iou
from cst_d2.modeling.meta_arch.dense import PRIOR_BIAS, DenseDetector, LevelOutputs
from cst_d2.modeling.targets import PaddedTargets, Targets
from cst_d2.structures.features import Features

_CELLS_PER_OBJECT, _IOU_POWER = 10, 4  # of the task-aligned assignment
_GIOU_WEIGHT, _DFL_WEIGHT = 2, 0.4
_SPARSE_SHARE = 0.2  # of all cells; with more positive ones, `tower_at` is slower than the whole tower's gradient


class _Logits(NamedTuple):
    """What the head's layers give at the M cells of N images."""

    classes: Tensor  # (N, M, K), with the class probe
    sides: Tensor  # (N, M, 4 · bins)
    vectors: Tensor  # (N, M, width), from which `classes` are read
    tower_inputs: list[Tensor]  # for each level, (N, width, H, W)


@DETECTOR_REGISTRY.register()
class LightGFL(DenseDetector):
    """A one-stage head that is small enough to train on a CPU, made for `FrozenViTPyramid`.

    Its towers read the first MODEL.FPN.OUT_CHANNELS channels of a level. Any further ones are that backbone's class
    probe, and are added to the class logits. Unlike in GFL, distances are measured from the centre of a cell. After
    NMS, each box is averaged with its neighbours and, with MODEL.DENSE.REFINE, corrected by a `BoxRefiner`.
    """

    class_layers = ("class_logits.", "backbone.class_probe.")
    refined_score = 0.1  # weaker detections are many, and not worth the refiner's time

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        width, depth = cfg.MODEL.FPN.OUT_CHANNELS, cfg.MODEL.DENSE.NUM_CONVS
        self.width: int = width
        self.class_tower = nn.Sequential(*(conv_block(width, width) for _ in range(depth - 1)))
        self.box_tower = nn.Sequential(*(conv_block(width, width) for _ in range(depth)))
        self.class_logits = head_conv(width, cfg.MODEL.ROI_HEADS.NUM_CLASSES, 1, bias=PRIOR_BIAS)
        self.side_logits = head_conv(width, 4 * SIDE_BINS, 1)
        with torch.no_grad():  # boxes start three strides wide, not sixteen, so that small objects find cells
            self.side_logits.bias.copy_(-0.5 * torch.arange(SIDE_BINS).repeat(4))
        self.refiner = BoxRefiner(self.backbone.fine_channels, width // 2) if cfg.MODEL.DENSE.REFINE else None

    @override
    def head(self, level: Tensor, scale: Tensor) -> LevelOutputs:
        image_count, _, height, width = level.shape

        def as_map(by_cell: Tensor) -> Tensor:
            return by_cell.reshape(image_count, height, width, -1).permute(0, 3, 1, 2)

        logits = self._logits([level])
        boxes = boxes_from_distances(level, as_map(_mean_distances(logits.sides.detach()))) + 0.5
        return LevelOutputs(as_map(F.logsigmoid(logits.classes)), boxes, as_map(logits.vectors), as_map(logits.sides))

    @override
    def predict(self, maps: dict[str, Tensor]) -> Cells:
        return self._decode(self._logits([maps[name] for name in self.in_features]), maps)

    @compilable
    def _logits(self, levels: list[Tensor]) -> _Logits:
        """Runs the towers on each (N, C, H, W) level, and the last layers on the cells of all levels together."""
        parts = [level.split([self.width, self.channels - self.width], dim=1) for level in levels]
        tower_inputs, probes = [part[0] for part in parts], [part[1] for part in parts]
        towers = [self.class_tower, self.box_tower]
        with folding([*towers, self.side_logits, self.class_logits], self.device):
            vectors, box_vectors = run_towers(towers, tower_inputs)
            class_logits = _at_each_cell(self.class_logits, vectors).float()
            side_logits = _at_each_cell(self.side_logits, box_vectors)
        if self.channels > self.width:
            class_logits = class_logits + join_levels(probes)
        return _Logits(class_logits, side_logits, vectors, tower_inputs)

    @torch.no_grad()
    def _decode(self, logits: _Logits, maps: dict[str, Tensor]) -> Cells:
        """Returns the scores and boxes of all cells. They have no gradient, since `losses` works on the logits."""
        points, strides, level_sizes = self.grid(maps)
        before, after = _mean_distances(logits.sides).chunk(2, dim=2)
        offsets = torch.cat([0.5 - before, 0.5 + after], dim=2).unflatten(2, (2, 2))  # from the corner, in strides
        boxes = torch.addcmul(points[:, None], offsets, strides[:, None, None]).flatten(2)
        return Cells(F.logsigmoid(logits.classes), boxes, logits.vectors, logits.sides, points, strides, level_sizes)

    @override
    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        outputs = super().run_heads(features, boxes, masks)
        if self.refiner is not None:  # like a mask head, it runs on the final detections
            outputs.append(self.refiner(features.maps, self.scales.new_ones(1, masks, 4)))
        return outputs

    @override
    def final_boxes(
        self, maps: dict[str, Tensor], kept: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor
    ) -> Tensor:
        voted = self.merge_boxes(kept, boxes, scores, classes)
        if self.refiner is None or not self.refining:
            return voted
        # The strong boxes come first. They are counted by a shape, which stays a variable in a trace.
        is_strong = scores.gather(-1, kept) > self.refined_score
        strong_count = torch.atleast_2d(is_strong).any(dim=0).nonzero().shape[0]
        with_spare_box = F.pad(voted[..., :strong_count, :], (0, 0, 0, 1))  # ONNX Runtime refuses an empty batch
        refined = self.refiner.refine(maps, with_spare_box)[..., :-1, :]
        return torch.where(is_strong[..., None], torch.cat([refined, voted[..., strong_count:, :]], dim=-2), voted)

    def merge_boxes(self, kept: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor) -> Tensor:
        """Returns each kept box as the mean of itself and its weaker neighbours, weighted by score · IoU (box voting).

        The arguments and the result are those of `final_boxes`.
        """
        iou = box_iou(take(boxes, kept), boxes)
        is_same_class = classes.gather(-1, kept).unsqueeze(-1) == classes.unsqueeze(-2)
        is_weaker = scores.gather(-1, kept).unsqueeze(-1) >= scores.unsqueeze(-2)
        votes = iou * scores.unsqueeze(-2) * ((iou > self.nms_iou) & is_same_class & is_weaker).float()
        with torch.autocast(kept.device.type, enabled=False):
            return votes @ boxes / (votes @ torch.ones_like(boxes)).clamp(min=1e-30)  # filler may have no vote

    @override
    def assign(self, cells: Cells, labels: PaddedTargets, usable: Tensor, iou: Tensor, progress: float) -> Assignment:
        """Assigns to each box those cells inside it that have the highest √score · IoU⁴."""
        root_scores = (cells.log_scores / 2).exp_().mul_(usable[..., None])
        scores = take_rows(root_scores.mT, labels.classes)
        top_left, bottom_right = labels.boxes[..., None].chunk(2, dim=2)
        box_centres = torch.lerp(top_left, bottom_right, 0.5)
        least_reach = self.strides[0] / 2 + 0.1  # so that even a tiny box has a cell
        reach = (bottom_right - box_centres).clamp_(min=least_reach).masked_fill_(labels.ignore[..., None, None], 0)
        cell_centres = _centres(cells).T.contiguous()
        is_within_x, is_within_y = (cell_centres - box_centres).abs_().lt_(reach).unbind(2)
        return assign_aligned(iou, scores.mul_(is_within_x).mul_(is_within_y), _CELLS_PER_OBJECT, _IOU_POWER)

    @override
    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        logits = self._logits([features.maps[name] for name in self.in_features])
        cells = self._decode(logits, features.maps)
        assigned = self.cell_targets(cells, targets)
        total_quality = assigned.quality.sum().clamp(min=len(targets))
        class_loss = assigned.class_loss(quality_focal_loss_with_logits, logits.classes, assigned.quality)
        losses = {"loss_cls": class_loss / total_quality}
        if not targets.regress:
            return losses

        weights = assigned.quality * assigned.box_weights / total_quality
        true_distances = distances_to_sides(_centres(cells), assigned.boxes) / cells.strides[:, None]
        side_logits = logits.sides
        # A CPU takes the positive cells alone. A GPU is not asked which those are, and gives the others no weight.
        if weights.is_cpu:
            rows = weights.flatten().nonzero()[:, 0]
            side_logits = self._side_logits_at(logits, rows)
            weights, true_distances = weights.flatten()[rows], true_distances.flatten(0, 1)[rows]
        side_logits = side_logits.float()
        box_errors = giou_loss_of_distances(_mean_distances(side_logits), true_distances)
        side_errors = distribution_focal_loss(side_logits.unflatten(-1, (4, SIDE_BINS)), true_distances)
        losses["loss_box_reg"] = (_GIOU_WEIGHT * weights * box_errors).sum()
        losses["loss_dfl"] = (_DFL_WEIGHT / 4 * weights[..., None] * side_errors).sum()
        if self.refiner is not None:
            losses["loss_refine"] = self.refiner.loss(features.maps, targets)
        return losses

    def _side_logits_at(self, logits: _Logits, rows: Tensor) -> Tensor:
        """Returns (P, 4 · bins), the side logits of P cells that are numbered through the whole batch."""
        all_logits = logits.sides.flatten(0, 1)
        if len(rows) > _SPARSE_SHARE * len(all_logits):
            return all_logits.index_select(0, rows)
        vectors = tower_at(list(self.box_tower), logits.tower_inputs, rows)
        return F.linear(vectors, self.side_logits.weight.flatten(1), self.side_logits.bias)


def _at_each_cell(conv: nn.Module, vectors: Tensor) -> Tensor:
    """Applies a 1×1 convolution to (N, M, C) vectors, and returns (N, M, outputs)."""
    return conv(vectors.unsqueeze(2).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(2)


def _centres(cells: Cells) -> Tensor:
    """Returns (M, 2), the x and y of each cell's centre."""
    return cells.points.add(cells.strides[:, None], alpha=0.5)


def _mean_distances(side_logits: Tensor) -> Tensor:
    """Returns (..., 4), the mean of each side's distribution, from (..., 4 · bins) logits."""
    chances = side_logits.reshape(*side_logits.shape[:-1], 4, SIDE_BINS).float().softmax(dim=-1)
    with torch.autocast(chances.device.type, enabled=False):
        return chances @ torch.arange(SIDE_BINS, device=chances.device, dtype=torch.float32)
