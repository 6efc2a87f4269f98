"""Detectron2's ROI heads, with a focal loss and a weight for each target box: the heads that DCR acts on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, override

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from cst_d2.modeling.batching import pad_stack, sent_to, take
from cst_d2.modeling.compiling import compilable
from cst_d2.modeling.kernels.roi_align import pool
from cst_d2.modeling.losses import box_regression_loss, reweighted_loss, softmax_focal_loss
from cst_d2.modeling.matching import NEGATIVE, POSITIVE, match
from cst_d2.modeling.roi_heads.fast_rcnn import class_deltas, select_detections
from cst_d2.modeling.sampling import sample_balanced
from cst_d2.modeling.targets import Targets
from cst_d2.structures.features import Features


@dataclass
class SampledBoxes:
    """S boxes of each of N images, each with the target that it has matched.

    An image with too few candidates is filled up with boxes that are neither foreground nor background.
    """

    boxes: Tensor  # (N, S, 4)
    foreground: Tensor  # (N, S), as is all that follows but `target_boxes`
    background: Tensor
    is_target: Tensor  # true for a box that is no proposal, but a target that was added to the proposals
    matched: Tensor  # the position of the target among those of the image
    target_boxes: Tensor  # (N, S, 4)
    classes: Tensor  # the target's class in the foreground, and otherwise K
    weights: Tensor  # the target's `gt_weights`
    exact: Tensor  # whether the target's box is to be regressed


@ROI_HEADS_REGISTRY.register()
class WeightedROIHeads(StandardROIHeads):
    """A replacement for Detectron2's `StandardROIHeads`, with the same weights, inputs and outputs.

    The loss of each foreground box is multiplied by the `gt_weights` of its target (Equation 6), and the class loss is
    Unbiased Teacher's focal loss. It also heeds `gt_ignore` and `gt_loose`, which `Targets` explains. Without those
    fields, and with a γ of 0, its losses are Detectron2's. Mask and keypoint heads are Detectron2's own, unweighted.
    """

    @configurable
    def __init__(self, *, focal_gamma: float, **settings: Any) -> None:
        """
        Args:
            focal_gamma: The γ of the focal loss.
            settings: The arguments of `StandardROIHeads`.
        """
        super().__init__(**settings)
        self.focal_gamma = focal_gamma

    @classmethod
    @override
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {"focal_gamma": cfg.MODEL.ROI_HEADS.FOCAL_GAMMA}

    @override
    def forward(
        self,
        images: ImageList | Features,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: Sequence[Instances] | None = None,
        *,
        min_score: float | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Computes the losses of a batch of N images if it gets labels, and otherwise detects their objects.

        Args:
            images: Only its `image_sizes` are used.
            features: The backbone's maps by name, each (N, C, H, W).
            proposals: The `proposal_boxes` of each image.
            targets: The labels of each image, as a list or as `Targets`.
            min_score: The score that a detection must exceed, in place of MODEL.ROI_HEADS.SCORE_THRESH_TEST.

        Returns:
            With labels, the proposals as they came, and the result of `losses`. Without, the result of `detect` with
            any masks and keypoints, and no losses.
        """
        batch = Features(features, images.image_sizes)
        boxes = [image_proposals.proposal_boxes.tensor for image_proposals in proposals]
        if targets is not None:
            return proposals, self.losses(batch, boxes, Targets.of(targets))
        detections = self.detect(batch, boxes, min_score)
        if self.mask_on or self.keypoint_on:
            detections = self.forward_with_given_boxes(features, detections)
        return detections, {}

    # Training.

    def losses(self, features: Features, proposals: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        """Samples boxes from each image's (P, 4) proposals, and returns the losses of all heads on them."""
        sampled = self.sample(proposals, targets)
        losses = self.losses_on(sampled, self.embed(features, list(sampled.boxes)), targets)
        if self.mask_on or self.keypoint_on:
            foreground = _foreground_instances(sampled, targets)
            losses |= self._forward_mask(features.maps, foreground)
            losses |= self._forward_keypoint(features.maps, foreground)
        return losses

    @torch.no_grad()
    def sample(self, proposals: list[Tensor], targets: Targets) -> SampledBoxes:
        """Matches each image's (P, 4) proposals to its targets, and draws the boxes on which the losses are taken."""
        candidates = proposals
        if self.proposal_append_gt:
            candidates = [
                torch.cat([image_proposals, labels.gt_boxes.tensor])
                for image_proposals, labels in zip(proposals, targets, strict=True)
            ]
        boxes = pad_stack(candidates)
        padded = targets.padded
        matches, labels = match(self.proposal_matcher, padded, boxes)
        has_area = (boxes[..., 2:] > boxes[..., :2]).all(dim=2)  # padding has none, and an ignored target may have none
        is_positive = (labels == POSITIVE) & has_area
        is_negative = (labels == NEGATIVE) & has_area

        drawn, is_real = sample_balanced(is_positive, is_negative, self.batch_size_per_image, self.positive_fraction)
        matched = take(matches, drawn)
        foreground = take(is_positive, drawn) & is_real
        proposal_counts = sent_to(drawn.device, [[len(image_proposals)] for image_proposals in proposals])
        return SampledBoxes(
            boxes=take(boxes, drawn),
            foreground=foreground,
            background=is_real ^ foreground,
            is_target=drawn >= proposal_counts,
            matched=matched,
            target_boxes=take(padded.boxes, matched),
            classes=take(padded.classes, matched).where(foreground, self.num_classes),
            weights=take(padded.weights, matched),
            exact=~take(padded.loose, matched),
        )

    def losses_on(self, sampled: SampledBoxes, vectors: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Returns the box head's losses on sampled boxes.

        Args:
            sampled: The result of `sample`.
            vectors: (N · S, D), the result of `embed` for those boxes.
            targets: Say how the losses are averaged, and whether boxes are regressed.

        Returns:
            `loss_cls`, which is Equation 6, and `loss_box_reg` if `targets.regress`.
        """
        predictor = self.box_predictor
        classes = sampled.classes.flatten()
        focal = softmax_focal_loss(predictor.cls_score(vectors), classes, self.focal_gamma).view_as(sampled.classes)
        class_loss = reweighted_loss(
            focal, sampled.weights, sampled.foreground, sampled.background, separate_means=targets.separate_means
        )
        losses = {"loss_cls": class_loss}
        if targets.regress:
            rows = torch.arange(len(classes), device=classes.device)
            errors = box_regression_loss(
                class_deltas(predictor.bbox_pred(vectors), rows, classes),
                sampled.boxes.flatten(0, 1),
                sampled.target_boxes.flatten(0, 1),
                (sampled.foreground & sampled.exact).flatten(),
                predictor.box2box_transform,
                predictor.box_reg_loss_type,
                predictor.smooth_l1_beta,
            )
            box_count = (sampled.foreground | sampled.background).sum().clamp(min=1)
            losses["loss_box_reg"] = (errors * sampled.weights.flatten()).sum() / box_count
        return {name: loss * predictor.loss_weight.get(name, 1.0) for name, loss in losses.items()}

    # Inference.

    @torch.no_grad()
    def detect(self, features: Features, proposals: list[Tensor], min_score: float | None) -> list[Instances]:
        """Returns each image's `pred_boxes`, `scores` and `pred_classes`, best first, from its (P, 4) proposals."""
        logits, deltas = self.box_predictor(self.embed(features, proposals))
        return self.select(features, proposals, logits, deltas, min_score)

    def select(
        self, features: Features, proposals: list[Tensor], logits: Tensor, deltas: Tensor, min_score: float | None
    ) -> list[Instances]:
        """Turns the (R, K + 1) `logits` and the `deltas` of R proposals into each image's detections, best first."""
        return select_detections(self.box_predictor, proposals, logits, deltas, features.image_sizes, min_score)

    def classify(self, features: Features, boxes: list[Tensor]) -> Tensor:
        """Returns (R, K + 1), the class probabilities of each image's boxes, with the background last."""
        return self.box_predictor.cls_score(self.embed(features, boxes)).float().softmax(dim=1)

    # Training and inference.

    def embed(self, features: Features, boxes: list[Tensor]) -> Tensor:
        """Returns (R, D), the vectors that the predictor reads for each image's boxes."""
        maps = [features.maps[name] for name in self.box_in_features]
        return self._run_box_head(pool(self.box_pooler, maps, boxes))

    @compilable
    def _run_box_head(self, pooled: Tensor) -> Tensor:
        return self.box_head(pooled).flatten(1)

    def run_head(self, features: Features, boxes: int) -> list[Tensor]:
        """Returns the class logits and box deltas of so many blank `boxes`, for counting FLOPs."""
        level = features.maps[self.box_in_features[0]]
        pooled = level.new_zeros(boxes, level.shape[1], *self.box_pooler.output_size)
        return list(self.box_predictor(self.box_head(pooled)))


def _foreground_instances(sampled: SampledBoxes, targets: Targets) -> list[Instances]:
    """Returns each image's foreground boxes with the fields of their targets, for Detectron2's further heads."""
    instances = []
    for image, labels in enumerate(targets):
        is_foreground = sampled.foreground[image]
        matched_labels = labels[sampled.matched[image, is_foreground]]
        matched_labels.proposal_boxes = Boxes(sampled.boxes[image, is_foreground])
        instances.append(matched_labels)
    return instances
