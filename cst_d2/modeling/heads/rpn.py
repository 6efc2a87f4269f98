"""Detectron2's region proposal network, with its loss taken on the sampled anchors alone."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, batched_nms
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F

from cst_d2.modeling.detector import Features, Targets
from cst_d2.modeling.heads.losses import box_regression_loss
from cst_d2.modeling.heads.matching import is_exact, match, of_matched
from cst_d2.modeling.heads.sampling import sample_balanced
from cst_d2.modeling.kernels.rpn_patches import predict_at, runs_on_patches
from cst_d2.structures.boxes import clip_boxes


@PROPOSAL_GENERATOR_REGISTRY.register()
class SampledRPN(RPN):
    @configurable
    def __init__(self, *, best_anchor_iou: float = 0.0, **standard: Any) -> None:
        super().__init__(**standard)
        self.best_anchor_iou = best_anchor_iou

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {"best_anchor_iou": cfg.MODEL.RPN.BEST_ANCHOR_IOU}

    def propose(self, features: Features, targets: Targets | None = None) -> tuple[list[Tensor], dict[str, Tensor]]:
        """The proposals of each image, (P, 4) and best first, and the losses if there are targets."""
        maps = [features.maps[name] for name in self.in_features]
        anchors = [level.tensor for level in self.anchor_generator(maps)]
        sparse = runs_on_patches(self.rpn_head)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not sparse):
            logits, deltas = self.rpn_head(maps)
        logits = [level.permute(0, 2, 3, 1).flatten(1) for level in logits]  # (N, H·W·A)
        deltas = [level.permute(0, 2, 3, 1).reshape(len(level), -1, 4) for level in deltas]
        proposals = self._best_proposals(anchors, logits, deltas, features.image_sizes)
        if targets is None:
            return proposals, {}

        all_anchors = torch.cat(anchors)
        grid = tuple(level.shape[2:] for level in maps)
        matches = [self._match(all_anchors, grid, instances, targets) for instances in targets.instances]
        labels = torch.stack([label for _, label in matches])
        drawn, real = sample_balanced(labels == 1, labels == 0, self.batch_size_per_image, self.positive_fraction)
        positive = (labels.gather(1, drawn) == 1) & real
        if sparse:
            drawn_logits, drawn_deltas = predict_at(self.rpn_head, maps, drawn)
        else:
            drawn_logits = torch.cat(logits, dim=1).gather(1, drawn)
            drawn_deltas = torch.cat(deltas, dim=1).gather(1, drawn[..., None].expand(-1, -1, 4))

        sums = {
            "loss_rpn_cls": F.binary_cross_entropy_with_logits(
                drawn_logits.float(), positive.float(), real.float(), reduction="sum"
            )
        }
        if targets.regress:
            rows = [matched[positions] for (matched, _), positions in zip(matches, drawn, strict=True)]
            wanted = list(map(of_matched, (image.gt_boxes.tensor for image in targets.instances), rows))
            exact = torch.stack(list(map(is_exact, targets.instances, rows)))
            sums["loss_rpn_loc"] = box_regression_loss(
                drawn_deltas.flatten(0, 1),
                all_anchors[drawn.flatten()],
                torch.cat(wanted),
                (positive & exact).flatten(),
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

    def _match(self, anchors: Tensor, grid: tuple, instances: Instances, targets: Targets) -> tuple[Tensor, Tensor]:
        """Both students, and both views of a labelled image, have the same anchors and boxes: match them once."""
        key = ("anchors", id(instances), grid)
        if key not in targets.memo:
            matched, labels = match(self.anchor_matcher, instances, anchors, self.best_anchor_iou)
            if self.anchor_boundary_thresh >= 0:
                labels.masked_fill_(~Boxes(anchors).inside_box(instances.image_size, self.anchor_boundary_thresh), -1)
            targets.memo[key] = matched, labels
        return targets.memo[key]

    @torch.no_grad()
    def _best_proposals(
        self, anchors: list[Tensor], logits: list[Tensor], deltas: list[Tensor], image_sizes: list[tuple[int, int]]
    ) -> list[Tensor]:
        """Detectron2's selection, but decoding only the best anchors, and dropping non-finite boxes without raising."""
        picked = []
        for level, (level_anchors, level_logits, level_deltas) in enumerate(zip(anchors, logits, deltas, strict=True)):
            best, positions = level_logits.float().topk(min(self.pre_nms_topk[self.training], len(level_anchors)))
            moves = level_deltas.gather(1, positions[..., None].expand(-1, -1, 4))
            picked.append((best, moves, level_anchors[positions], torch.full_like(positions, level)))
        scores, moves, starts, levels = (torch.cat(part, dim=1) for part in zip(*picked, strict=True))
        decoded = self.box2box_transform.apply_deltas(moves.flatten(0, 1), starts.flatten(0, 1)).view_as(starts)

        usable = decoded.isfinite().all(dim=2) & scores.isfinite()
        for boxes, size in zip(decoded, image_sizes, strict=True):
            clip_boxes(boxes, size)
        usable &= (decoded[..., 2:] - decoded[..., :2] > self.min_box_size).all(dim=2)
        # Without area and with the lowest score, the others suppress nothing and come last: one wait counts them.
        decoded.masked_fill_(~usable[..., None], 0)
        scores.masked_fill_(~usable, -torch.inf)
        proposals = []
        for boxes, score, level_of, unusable in zip(decoded, scores, levels, (~usable).sum(1).tolist(), strict=True):
            kept = batched_nms(boxes, score, level_of, self.nms_thresh)
            proposals.append(boxes[kept[: min(len(kept) - unusable, self.post_nms_topk[self.training])]])
        return proposals
