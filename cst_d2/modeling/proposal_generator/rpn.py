"""Detectron2's region proposal network, with a weight for each target box and its loss on the sampled anchors alone."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, override

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor
from torch.nn import functional as F

from cst_d2.modeling.batching import clip_batch, pad_stack, sent_to, starts_of, take
from cst_d2.modeling.compiling import compilable
from cst_d2.modeling.kernels.nms import suppress
from cst_d2.modeling.kernels.rpn_patches import predict_at, predict_everywhere, runs_on_patches
from cst_d2.modeling.losses import box_regression_loss
from cst_d2.modeling.matching import IGNORED, NEGATIVE, POSITIVE, match
from cst_d2.modeling.sampling import sample_balanced
from cst_d2.modeling.targets import Targets
from cst_d2.structures.features import Features


class Anchors(NamedTuple):
    """The M anchors of an image, level after level."""

    boxes: Tensor  # (M, 4)
    level_sizes: list[int]  # how many each level has


@PROPOSAL_GENERATOR_REGISTRY.register()
class SampledRPN(RPN):
    """A replacement for Detectron2's `RPN`, with the same weights, inputs and outputs.

    It also heeds the fields `gt_weights`, `gt_ignore` and `gt_loose`, which `Targets` explains. Without them, its
    losses are Detectron2's. It is faster, because it works on the whole batch at once, and computes gradients only
    around the few anchors that were sampled.
    """

    @configurable
    def __init__(
        self,
        *,
        best_anchor_iou: float = 0.0,
        matching: str = "detectron2",
        anchor_settings: Hashable = None,
        **settings: Any,
    ) -> None:
        """
        Args:
            best_anchor_iou: The IoU that an object's best anchor must reach to be positive for that reason alone.
            matching: "detectron2" or "mmdetection". With the latter, an object's best anchor is chosen among those that
                the image's border does not rule out, and learns that object even if it overlaps another one more.
            anchor_settings: Any value that is equal only for RPNs with the same anchors. Those then share them.
            settings: The arguments of `RPN`.
        """
        super().__init__(**settings)
        self.best_anchor_iou = best_anchor_iou
        self.matching = matching
        self.anchor_settings = anchor_settings or object()

    @classmethod
    @override
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        strides = [input_shape[name].stride for name in cfg.MODEL.RPN.IN_FEATURES]
        return super().from_config(cfg, input_shape) | {
            "best_anchor_iou": cfg.MODEL.RPN.BEST_ANCHOR_IOU,
            "matching": cfg.MODEL.RPN.MATCHING,
            "anchor_settings": f"{cfg.MODEL.ANCHOR_GENERATOR} {strides}",
        }

    @override
    def forward(
        self, images: ImageList | Features, features: dict[str, Tensor], gt_instances: Sequence[Instances] | None = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Proposes boxes for a batch of N images, and computes the losses if it gets labels.

        Args:
            images: Only its `image_sizes` are used.
            features: The backbone's maps by name, each (N, C, H, W).
            gt_instances: The labels of each image, as a list or as `Targets`.

        Returns:
            For each image, `proposal_boxes` and `objectness_logits`, with the best first. Then `loss_rpn_cls` and,
            unless the targets turn regression off, `loss_rpn_loc`. Without labels there are no losses.
        """
        maps = [features[name] for name in self.in_features]
        anchors = self._anchors(maps)
        # If the losses can run the head again on the sampled anchors, this pass over all of them needs no gradients.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not runs_on_patches(self.rpn_head)):
            predictions = self._predict(maps)
        proposals = self.propose(anchors, predictions, images.image_sizes)
        if gt_instances is None:
            return proposals, {}
        return proposals, self._losses(maps, anchors, predictions, Targets.of(gt_instances))

    @torch.no_grad()
    def propose(self, anchors: Anchors, predictions: Tensor, image_sizes: list[tuple[int, int]]) -> list[Instances]:
        """Selects each image's proposals as Detectron2 does, but drops boxes that are not finite instead of raising.

        Args:
            anchors: All M anchors.
            predictions: (N, M, 5), the objectness logit and the box deltas of each.
            image_sizes: The height and width of each image.
        """
        boxes, logits = self._best_proposals(anchors, predictions, image_sizes)
        # An infinite box has lost its area to the clipping, and NaN fails every comparison.
        is_large = (boxes[..., 2:] - boxes[..., :2] > self.min_box_size).all(dim=-1)
        logits = torch.where(is_large & (logits < torch.inf), logits, -torch.inf)
        kept = suppress(boxes, logits, self.nms_thresh, self.post_nms_topk[self.training])
        kept_boxes = take(boxes.flatten(1, 2), kept.positions)
        return [
            Instances(size, proposal_boxes=Boxes(image_boxes[:count]), objectness_logits=image_logits[:count])
            for size, count, image_boxes, image_logits in zip(
                image_sizes, kept.counts, kept_boxes, kept.scores, strict=True
            )
        ]

    def run_head(self, features: Features) -> list[Tensor]:
        """Returns the objectness logits and then the box deltas of every level, for counting FLOPs."""
        logits, deltas = self.rpn_head([features.maps[name] for name in self.in_features])
        return [*logits, *deltas]

    def _best_proposals(
        self, anchors: Anchors, predictions: Tensor, image_sizes: list[tuple[int, int]]
    ) -> tuple[Tensor, Tensor]:
        """Decodes the P best anchors of each of the L levels, where Detectron2 decodes all.

        Returns:
            The clipped boxes, (N, L, P, 4), and their falling logits, (N, L, P). A level with fewer anchors than P is
            filled up with the logit −inf.
        """
        most = self.pre_nms_topk[self.training]
        level_logits = predictions[..., 0].float().split(anchors.level_sizes, dim=1)
        best = [level.topk(min(most, level.shape[1])) for level in level_logits]
        logits = pad_stack([level.values.T for level in best], -torch.inf).permute(2, 0, 1)
        level_starts = sent_to(logits.device, starts_of(anchors.level_sizes))
        positions = pad_stack([level.indices.T for level in best]) + level_starts[:, None, None]  # (L, P, N)
        positions = positions.flatten(0, 1).T  # (N, L · P)

        deltas = take(predictions[..., 1:], positions).flatten(0, 1)
        boxes = self.box2box_transform.apply_deltas(deltas, anchors.boxes[positions.flatten()])
        boxes = clip_batch(boxes.view(*positions.shape, 4), image_sizes)
        return boxes.view(*logits.shape, 4), logits

    def _losses(self, maps: list[Tensor], anchors: Anchors, predictions: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Samples S anchors of each image, and returns their losses. `predictions` are those for all anchors."""
        matches, labels = self._match(anchors, maps, targets)
        sampled, is_real = sample_balanced(
            labels == POSITIVE, labels == NEGATIVE, self.batch_size_per_image, self.positive_fraction
        )
        is_positive = (take(labels, sampled) == POSITIVE) & is_real  # (N, S)
        if runs_on_patches(self.rpn_head):
            predictions = predict_at(self.rpn_head, maps, sampled)
        else:
            predictions = take(predictions, sampled)
        logits, deltas = predictions.float().flatten(0, 1).split([1, 4], dim=1)

        weights = is_real.float()
        if targets.weigh_anchors:
            target_weights = take(targets.padded.weights, take(matches, sampled))
            weights = torch.where(is_positive, target_weights, weights)
        objectness_sum = F.binary_cross_entropy_with_logits(
            logits.view_as(is_real), is_positive.float(), weights, reduction="sum"
        )
        sums = {"loss_rpn_cls": objectness_sum}
        if targets.regress:
            sampled_matches = take(matches, sampled)
            is_regressed = is_positive & ~take(targets.padded.loose, sampled_matches)
            errors = box_regression_loss(
                deltas,
                anchors.boxes[sampled.flatten()],
                take(targets.padded.boxes, sampled_matches).flatten(0, 1),
                is_regressed.flatten(),
                self.box2box_transform,
                self.box_reg_loss_type,
                self.smooth_l1_beta,
            )
            if targets.weigh_anchors:
                errors = errors * weights.flatten()
            sums["loss_rpn_loc"] = errors.sum()
        anchor_count = self.batch_size_per_image * len(targets)
        return {name: total * (self.loss_weight[name] / anchor_count) for name, total in sums.items()}

    @compilable
    def _predict(self, maps: list[Tensor]) -> Tensor:
        """Returns (N, M, 5): the objectness logit and the box deltas of every anchor."""
        if runs_on_patches(self.rpn_head):
            return predict_everywhere(self.rpn_head, maps)
        logits, deltas = self.rpn_head(maps)
        return torch.cat([_by_anchor(logits, 1), _by_anchor(deltas, 4)], dim=2)

    def _anchors(self, maps: list[Tensor]) -> Anchors:
        """Returns the anchors for maps of these sizes. Networks with the same settings make them only once."""
        slot = _anchor_slot(self.anchor_settings, maps[0].device, _map_sizes(maps))
        if not slot:
            levels = [level.tensor for level in self.anchor_generator(maps)]
            slot.append(Anchors(torch.cat(levels), [len(level) for level in levels]))
        return slot[0]

    def _match(self, anchors: Anchors, maps: list[Tensor], targets: Targets) -> tuple[Tensor, Tensor]:
        """Returns each anchor's best target and its label, both (N, M). They are kept for the second student."""
        key = "anchors", _map_sizes(maps)
        if key not in targets.memo:
            is_outside = self._crosses_border(anchors, targets)
            as_mmdetection = self.matching == "mmdetection"
            matches, labels = match(
                self.anchor_matcher,
                targets.padded,
                anchors.boxes,
                self.best_anchor_iou,
                excluded=is_outside if as_mmdetection else None,
                reassign_best=as_mmdetection,
            )
            if is_outside is not None:
                labels.masked_fill_(is_outside, IGNORED)
            targets.memo[key] = matches, labels
        return targets.memo[key]

    def _crosses_border(self, anchors: Anchors, targets: Targets) -> Tensor | None:
        """Returns (N, M), which anchors reach too far beyond each image. It is None if no such limit is set."""
        margin = self.anchor_boundary_thresh
        if margin < 0:
            return None
        return ~torch.stack([Boxes(anchors.boxes).inside_box(labels.image_size, margin) for labels in targets])


@lru_cache(maxsize=2)  # for the labelled and the unlabelled images of a micro-batch
def _anchor_slot(*key: Hashable) -> list[Anchors]:
    """Returns the place where the anchors for `key` are kept: a list that is empty until the caller fills it."""
    return []


def _map_sizes(maps: list[Tensor]) -> tuple[torch.Size, ...]:
    return tuple(level.shape[2:] for level in maps)


def _by_anchor(levels: list[Tensor], width: int) -> Tensor:
    """Joins a head's (N, A · width, H, W) outputs for A anchors in each cell into (N, M, width)."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in levels], dim=1)
