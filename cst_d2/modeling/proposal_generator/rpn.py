"""Detectron2's region proposal network, with its loss taken on the sampled anchors alone."""

from collections.abc import Hashable
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes
from torch import Tensor
from torch.nn import functional as F

from cst_d2.modeling.batching import PaddedTargets, clip_batch, pad_stack, sent_to, take
from cst_d2.modeling.compiling import compilable
from cst_d2.modeling.detector import Features, Targets
from cst_d2.modeling.kernels.nms import suppress
from cst_d2.modeling.kernels.rpn_patches import predict_at, predict_everywhere, runs_on_patches
from cst_d2.modeling.losses import box_regression_loss
from cst_d2.modeling.matching import match
from cst_d2.modeling.sampling import sample_balanced


@lru_cache(maxsize=2)  # a micro-batch has labelled and unlabelled images
def _anchor_store(*key: Hashable) -> list[tuple[Tensor, list[int]]]:
    return []


@PROPOSAL_GENERATOR_REGISTRY.register()
class SampledRPN(RPN):
    @configurable
    def __init__(self, *, best_anchor_iou: float = 0.0, anchor_settings: Hashable = None, **standard: Any) -> None:
        """`anchor_settings` are equal only for anchor generators that make the same anchors."""
        super().__init__(**standard)
        self.best_anchor_iou, self.anchor_settings = best_anchor_iou, anchor_settings or object()

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        strides = [input_shape[name].stride for name in cfg.MODEL.RPN.IN_FEATURES]
        return super().from_config(cfg, input_shape) | {
            "best_anchor_iou": cfg.MODEL.RPN.BEST_ANCHOR_IOU,
            "anchor_settings": f"{cfg.MODEL.ANCHOR_GENERATOR} {strides}",
        }

    def propose(self, features: Features, targets: Targets | None = None) -> tuple[list[Tensor], dict[str, Tensor]]:
        """The proposals of each image, (P, 4) and best first, and the losses if there are targets."""
        maps = [features.maps[name] for name in self.in_features]
        (anchors, levels), sparse = self._anchors(maps), runs_on_patches(self.rpn_head)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not sparse):
            outputs = self._predict(maps)
        proposals = self._best_proposals(anchors, levels, outputs, features.image_sizes)
        if targets is None:
            return proposals, {}

        matched, labels = self._match(anchors, tuple(level.shape[2:] for level in maps), targets)
        drawn, real = sample_balanced(labels == 1, labels == 0, self.batch_size_per_image, self.positive_fraction)
        positive = (take(labels, drawn) == 1) & real
        outputs = predict_at(self.rpn_head, maps, drawn) if sparse else take(outputs, drawn)
        logits, deltas = outputs.float().flatten(0, 1).split([1, 4], dim=1)
        sums = {
            "loss_rpn_cls": F.binary_cross_entropy_with_logits(
                logits.view_as(real), positive.float(), real.float(), reduction="sum"
            )
        }
        if targets.regress:
            wanted, rows = PaddedTargets.of(targets), take(matched, drawn)
            sums["loss_rpn_loc"] = box_regression_loss(
                deltas,
                anchors[drawn.flatten()],
                take(wanted.boxes, rows).flatten(0, 1),
                (positive & ~take(wanted.loose, rows)).flatten(),
                self.box2box_transform,
                self.box_reg_loss_type,
                self.smooth_l1_beta,
            ).sum()
        anchor_count = self.batch_size_per_image * len(labels)
        return proposals, {name: total * (self.loss_weight[name] / anchor_count) for name, total in sums.items()}

    def run_head(self, features: Features) -> list[Tensor]:
        """The objectness logits and then the box deltas of every level, for counting FLOPs."""
        logits, deltas = self.rpn_head([features.maps[name] for name in self.in_features])
        return [*logits, *deltas]

    def _anchors(self, maps: list[Tensor]) -> tuple[Tensor, list[int]]:
        """All anchors, (M, 4), and how many each level has. Networks with the same settings make them once."""
        made = _anchor_store(self.anchor_settings, maps[0].device, *(level.shape[2:] for level in maps))
        if not made:
            levels = [level.tensor for level in self.anchor_generator(maps)]
            made.append((torch.cat(levels), list(map(len, levels))))
        return made[0]

    @compilable
    def _predict(self, maps: list[Tensor]) -> Tensor:
        """(N, M, 5): the objectness logit and the box deltas of every anchor."""
        if runs_on_patches(self.rpn_head):
            return predict_everywhere(self.rpn_head, maps)
        logits, deltas = (
            torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in levels], dim=1)
            for levels, width in zip(self.rpn_head(maps), (1, 4), strict=True)
        )
        return torch.cat([logits, deltas], dim=2)

    def _match(self, anchors: Tensor, grid: tuple, targets: Targets) -> tuple[Tensor, Tensor]:
        """On labelled images both students have the same anchors and boxes: match them once."""
        if (key := ("anchors", grid)) not in targets.memo:
            matched, labels = match(self.anchor_matcher, PaddedTargets.of(targets), anchors, self.best_anchor_iou)
            if self.anchor_boundary_thresh >= 0:
                for own, image in zip(labels, targets.instances, strict=True):
                    own.masked_fill_(~Boxes(anchors).inside_box(image.image_size, self.anchor_boundary_thresh), -1)
            targets.memo[key] = matched, labels
        return targets.memo[key]

    @torch.no_grad()
    def _best_proposals(
        self, anchors: Tensor, levels: list[int], outputs: Tensor, image_sizes: list[tuple[int, int]]
    ) -> list[Tensor]:
        """Detectron2's selection, but decoding only the best anchors, and dropping non-finite boxes without raising.

        `levels` are the numbers of anchors on each level.
        """
        most, logits = self.pre_nms_topk[self.training], outputs[..., 0].float()
        best = [level.topk(min(most, level.shape[1])) for level in logits.split(levels, dim=1)]
        scores = pad_stack([each.values.T for each in best], -torch.inf).permute(2, 0, 1)  # (N, levels, P)
        firsts = sent_to(anchors.device, list(accumulate(levels[:-1], initial=0)))
        positions = (pad_stack([each.indices.T for each in best]) + firsts[:, None, None]).flatten(0, 1).T
        deltas, starts = take(outputs[..., 1:], positions).flatten(0, 1), anchors[positions.flatten()]
        boxes = clip_batch(self.box2box_transform.apply_deltas(deltas, starts).view(*positions.shape, 4), image_sizes)

        # An infinite box has lost its area to the clipping, and NaN fails every comparison.
        large = (boxes[..., 2:] - boxes[..., :2] > self.min_box_size).all(dim=2).view(scores.shape)
        scores = torch.where(large & (scores < torch.inf), scores, -torch.inf)
        kept = suppress(boxes.view(*scores.shape, 4), scores, self.nms_thresh, self.post_nms_topk[self.training])
        return [image[:count] for image, count in zip(take(boxes, kept.positions), kept.counts, strict=True)]
