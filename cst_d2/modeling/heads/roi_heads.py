"""Detectron2's box head, with a focal loss and a weight for each target box."""

from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, batched_nms
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cst_d2.modeling.detector import Features, Targets
from cst_d2.modeling.heads.losses import box_regression_loss, reweighted_loss, softmax_focal_loss
from cst_d2.modeling.heads.matching import is_exact, match, of_matched
from cst_d2.modeling.heads.sampling import sample_balanced
from cst_d2.modeling.kernels.roi_align import pool
from cst_d2.structures.boxes import clip_boxes


@dataclass
class SampledBoxes:
    """S boxes of each of N images, each with the class, box and weight of the target that it matched."""

    boxes: Tensor  # (N, S, 4)
    target_boxes: Tensor  # (N, S, 4)
    classes: Tensor  # (N, S); K unless foreground
    weights: Tensor  # (N, S)
    exact: Tensor  # (N, S): whether the target is one to regress to
    foreground: Tensor  # (N, S); filler is neither foreground nor background
    background: Tensor
    matched: Tensor  # (N, S): the target's position
    is_target: Tensor  # (N, S): not a proposal, but a target that was added to them


def _class_deltas(deltas: Tensor, rows: Tensor, classes: Tensor) -> Tensor:
    """(R, 4) from a head that has four deltas for each class, or four for all."""
    return deltas.unflatten(1, (-1, 4))[rows, classes.clamp(max=deltas.shape[1] // 4 - 1)]


@ROI_HEADS_REGISTRY.register()
class WeightedROIHeads(StandardROIHeads):
    @configurable
    def __init__(self, *, focal_gamma: float, **standard: Any) -> None:
        super().__init__(**standard)
        self.focal_gamma = focal_gamma

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {"focal_gamma": cfg.MODEL.ROI_HEADS.FOCAL_GAMMA}

    def embed(self, features: Features, boxes: list[Tensor]) -> Tensor:
        """The vector that the predictor reads, for each box of each image: (R, D)."""
        maps = [features.maps[name] for name in self.box_in_features]
        return self.box_head(pool(self.box_pooler, maps, boxes)).flatten(1)

    def run_head(self, features: Features, boxes: int) -> list[Tensor]:
        """The class logits and box deltas of `boxes` blank regions, for counting FLOPs."""
        level = features.maps[self.box_in_features[0]]
        pooled = level.new_zeros(boxes, level.shape[1], *self.box_pooler.output_size)
        return list(self.box_predictor(self.box_head(pooled)))

    def classify(self, features: Features, boxes: list[Tensor]) -> Tensor:
        """The class probabilities of each box of each image, with the background last: (R, K + 1)."""
        return self.box_predictor.cls_score(self.embed(features, boxes)).float().softmax(dim=1)

    @torch.no_grad()
    def detect(self, features: Features, proposals: list[Tensor], min_score: float | None) -> list[Instances]:
        logits, deltas = self.box_predictor(self.embed(features, proposals))
        return self.select(features, proposals, logits, deltas, min_score)

    def select(
        self, features: Features, proposals: list[Tensor], logits: Tensor, deltas: Tensor, min_score: float | None
    ) -> list[Instances]:
        """Detectron2's inference, but with the score floor first, so that only the boxes above it are decoded."""
        predictor = self.box_predictor
        probabilities = logits.float().softmax(dim=1)[:, :-1]
        floor = predictor.test_score_thresh if min_score is None else min_score
        above = (probabilities > floor) & deltas.isfinite().all(dim=1, keepdim=True)
        counts = torch.stack([part.sum() for part in above.split([len(boxes) for boxes in proposals])]).tolist()
        rows, classes = above.nonzero().unbind(1)
        moves = _class_deltas(deltas, rows, classes)
        decoded = (
            predictor.box2box_transform.apply_deltas(moves, torch.cat(proposals)[rows]) if len(rows) else moves.float()
        )

        found = []
        by_image = (values.split(counts) for values in (decoded, probabilities[rows, classes], classes))
        for size, boxes, scores, names in zip(features.image_sizes, *by_image, strict=True):
            kept = batched_nms(clip_boxes(boxes, size), scores, names, predictor.test_nms_thresh)
            kept = kept[: predictor.test_topk_per_image]
            found.append(Instances(size, pred_boxes=Boxes(boxes[kept]), scores=scores[kept], pred_classes=names[kept]))
        return found

    @torch.no_grad()
    def sample(self, proposals: list[Tensor], targets: list[Instances]) -> SampledBoxes:
        """Matches each image's (P, 4) proposals to its targets, and draws the boxes that the losses are taken on."""
        candidates = []
        for boxes, instances in zip(proposals, targets, strict=True):
            wanted = instances.gt_boxes.tensor
            weights = instances.gt_weights if instances.has("gt_weights") else wanted.new_ones(len(wanted))
            proposed = len(boxes)
            if self.proposal_append_gt:
                boxes = torch.cat([boxes, wanted])
            matched, labels = match(self.proposal_matcher, instances, boxes)
            inherited = (of_matched(values, matched) for values in (wanted, instances.gt_classes, weights))
            has_area = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)  # an appended target that is ignored may have none
            about = is_exact(instances, matched), matched, torch.arange(len(boxes), device=boxes.device) >= proposed
            candidates.append((labels == 1, (labels == 0) & has_area, boxes, *inherited, *about))
        positive, negative, *values = (pad_sequence(list(c), batch_first=True) for c in zip(*candidates, strict=True))

        drawn, real = sample_balanced(positive, negative, self.batch_size_per_image, self.positive_fraction)
        image = torch.arange(len(drawn), device=drawn.device)[:, None]
        boxes, target_boxes, classes, weights, exact, matched, is_target = (value[image, drawn] for value in values)
        foreground, background = positive[image, drawn] & real, ~positive[image, drawn] & real
        classes = classes.masked_fill(~foreground, self.num_classes)
        return SampledBoxes(boxes, target_boxes, classes, weights, exact, foreground, background, matched, is_target)

    def losses(self, features: Features, proposals: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        sampled = self.sample(proposals, targets.instances)
        return self.losses_on(sampled, self.embed(features, list(sampled.boxes)), targets)

    def losses_on(self, sampled: SampledBoxes, vectors: Tensor, targets: Targets) -> dict[str, Tensor]:
        """The losses of the sampled boxes, from their (N · S, D) `vectors` as `embed` gives them."""
        predictor, classes = self.box_predictor, sampled.classes.flatten()
        focal = softmax_focal_loss(predictor.cls_score(vectors), classes, self.focal_gamma).view_as(sampled.classes)
        losses = {
            "loss_cls": reweighted_loss(
                focal, sampled.weights, sampled.foreground, sampled.background, separate_means=targets.separate_means
            )
        }
        if targets.regress:
            errors = box_regression_loss(
                _class_deltas(predictor.bbox_pred(vectors), torch.arange(len(classes), device=classes.device), classes),
                sampled.boxes.flatten(0, 1),
                sampled.target_boxes.flatten(0, 1),
                (sampled.foreground & sampled.exact).flatten(),
                predictor.box2box_transform,
                predictor.box_reg_loss_type,
                predictor.smooth_l1_beta,
            )
            count = (sampled.foreground | sampled.background).sum().clamp(min=1)
            losses["loss_box_reg"] = (errors * sampled.weights.flatten()).sum() / count
        return {name: loss * predictor.loss_weight.get(name, 1.0) for name, loss in losses.items()}
