"""Detectron2's box head, with a focal loss and a weight for each target box."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.modeling.batching import PaddedTargets, clip_batch, pad_stack, sent_to, take
from cst_d2.modeling.compiling import compilable
from cst_d2.modeling.detector import Features, Targets
from cst_d2.modeling.kernels.nms import suppress
from cst_d2.modeling.kernels.roi_align import pool
from cst_d2.modeling.losses import box_regression_loss, reweighted_loss, softmax_focal_loss
from cst_d2.modeling.matching import match
from cst_d2.modeling.sampling import sample_balanced

_CANDIDATES, _CANDIDATES_PER_DETECTION = 1000, 4  # an image's best, which NMS tries first; the larger number counts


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
        return self._vectors(pool(self.box_pooler, maps, boxes))

    @compilable
    def _vectors(self, pooled: Tensor) -> Tensor:
        return self.box_head(pooled).flatten(1)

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
        """Detectron2's inference, but decoding only the best candidates, a candidate being a proposal and a class.

        NMS goes from the best down, so the others matter only if these leave too few detections.
        """
        predictor, lengths = self.box_predictor, list(map(len, proposals))
        probabilities, wanted = logits.float().softmax(dim=1)[:, :-1], predictor.test_topk_per_image
        floor = predictor.test_score_thresh if min_score is None else min_score
        above = (probabilities > floor) & (deltas.abs().amax(dim=1, keepdim=True) < torch.inf)
        table = pad_stack(probabilities.where(above, -torch.inf).split(lengths), -torch.inf).flatten(1)  # (N, P · K)
        starts, firsts = torch.cat(proposals), sent_to(table.device, list(accumulate(lengths[:-1], initial=0)))

        def among_best(most: int) -> tuple[list[Instances], bool]:
            """The detections, and whether further candidates could add to them."""
            positions = table.topk(most, sorted=False).indices.sort().values  # so that ties keep their order
            scores, order = take(table, positions).sort(descending=True, stable=True)
            positions = take(positions, order)
            rows = (positions // self.num_classes + firsts[:, None]).clamp(max=len(starts) - 1).flatten()
            classes = positions % self.num_classes
            moves = _class_deltas(deltas, rows, classes.flatten())
            boxes = predictor.box2box_transform.apply_deltas(moves, starts[rows]) if most else moves.float()
            boxes = clip_batch(boxes.view(*scores.shape, 4), features.image_sizes)
            kept = suppress(boxes[:, None], scores[:, None], predictor.test_nms_thresh, wanted, classes[:, None])
            by_image = (take(values, kept.positions) for values in (boxes, scores, classes))
            found = [
                Instances(size, pred_boxes=Boxes(corners[:count]), scores=own[:count], pred_classes=names[:count])
                for size, count, corners, own, names in zip(features.image_sizes, kept.counts, *by_image, strict=True)
            ]
            tallies = zip(kept.counts, kept.candidates, strict=True)
            return found, any(count < wanted and tried == most < table.shape[1] for count, tried in tallies)

        found, too_few = among_best(min(table.shape[1], max(_CANDIDATES, _CANDIDATES_PER_DETECTION * wanted)))
        return among_best(int((table > -torch.inf).sum(dim=1).max()))[0] if too_few else found

    @torch.no_grad()
    def sample(self, proposals: list[Tensor], targets: Targets) -> SampledBoxes:
        """Matches each image's (P, 4) proposals to its targets, and draws the boxes that the losses are taken on."""
        wanted, candidates = PaddedTargets.of(targets), proposals
        if self.proposal_append_gt:
            pairs = zip(proposals, targets.instances, strict=True)
            candidates = [torch.cat([own, image.gt_boxes.tensor]) for own, image in pairs]
        boxes = pad_stack(candidates)
        matched, labels = match(self.proposal_matcher, wanted, boxes)
        has_area = (boxes[..., 2:] > boxes[..., :2]).all(dim=2)  # filler has none, nor may a target that is ignored
        positive, negative = (labels == 1) & has_area, (labels == 0) & has_area
        drawn, real = sample_balanced(positive, negative, self.batch_size_per_image, self.positive_fraction)
        matched, foreground = take(matched, drawn), take(positive, drawn) & real
        return SampledBoxes(
            boxes=take(boxes, drawn),
            target_boxes=take(wanted.boxes, matched),
            classes=take(wanted.classes, matched).where(foreground, self.num_classes),
            weights=take(wanted.weights, matched),
            exact=~take(wanted.loose, matched),
            foreground=foreground,
            background=real ^ foreground,
            matched=matched,
            is_target=drawn >= sent_to(drawn.device, [[len(own)] for own in proposals]),
        )

    def losses(self, features: Features, proposals: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        sampled = self.sample(proposals, targets)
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
