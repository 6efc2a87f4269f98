"""The seam between the cycle and a detector."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from detectron2.modeling import Backbone
from detectron2.structures import Boxes, Instances
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from cst_d2.modeling.backbone.frozen import split_backbone

DETECTOR_REGISTRY = Registry("DETECTOR")


@dataclass
class Features:
    maps: dict[str, Tensor]  # each (N, C, H, W)
    image_sizes: list[tuple[int, int]]  # before padding
    memo: dict[str, Any] = field(default_factory=dict)  # for what the network has already made of them


@dataclass
class Targets:
    """What one batch is trained towards."""

    # `gt_boxes` and `gt_classes`; optionally `gt_weights`, `gt_ignore` on what is neither object nor background, and
    # `gt_loose` on objects whose boxes are not to be regressed.
    # With masks, `gt_masks` and `gt_frames`, which `mask_targets` explains; the bitmap is empty if an object has none.
    instances: list[Instances]
    regress: bool = True
    separate_means: bool = False  # Equation 6 as printed: foreground and background each have their own mean
    progress: float = 1.0  # the share of the run's steps that are done
    # For work that depends on the targets but not on the weights, so that the second student need not repeat it.
    memo: dict[Hashable, Any] = field(default_factory=dict)


class Detector(nn.Module, ABC):
    """A detector as the cycle sees it: features, then detections, class distributions or losses from them."""

    pixel_mean: Tensor
    pixel_std: Tensor
    class_layers: tuple[str, ...]  # prefixes of the weights that mean nothing for other classes
    has_masks = False

    def __init__(
        self, *, backbone: Backbone, freeze_at: int, pixel_mean: Sequence[float], pixel_std: Sequence[float]
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self._frozen = split_backbone(backbone, freeze_at)
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(-1, 1, 1), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def frozen_tensors(self) -> list[Tensor]:
        """Everything that `stem` depends on."""
        return [self.pixel_mean, self.pixel_std, *self._frozen.tensors()]

    @torch.no_grad()
    def stem(self, images: Sequence[Tensor]) -> Features:
        """Normalise and pad (3, H, W) images, and run the stages that never train."""
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        multiple = max(self.backbone.size_divisibility, 1)
        height, width = (-(-max(sides) // multiple) * multiple for sides in zip(*sizes, strict=True))
        batch = torch.zeros(len(images), height, width, 3, device=self.device).permute(0, 3, 1, 2)
        for slot, image, (h, w) in zip(batch, images, sizes, strict=True):
            slot[:, :h, :w].copy_(image).sub_(self.pixel_mean).div_(self.pixel_std)
        return Features(self._frozen.run(batch), sizes)

    def features(self, stem: Features) -> Features:
        """The rest of the backbone, and the neck."""
        return Features(self.backbone(self._frozen.backbone_input(stem.maps)), stem.image_sizes)

    @abstractmethod
    def detect(self, features: Features, min_score: float | None = None) -> list[Instances]:
        """`pred_boxes`, `scores` and `pred_classes`, best first, above `min_score` or else the test floor."""

    @abstractmethod
    def classify(self, features: Features, boxes: list[Boxes]) -> Tensor:
        """A distribution over the classes and the background for each box of each image: (R, K + 1)."""

    def embed(self, features: Features, boxes: list[Boxes]) -> Tensor:
        """For the report: the last features of each box of each image, (R, D). By default its class distribution."""
        return self.classify(features, boxes)

    def segment(self, features: Features, found: list[Instances]) -> Tensor:
        """If it `has_masks`: the probability that a cell of a grid over each detection is the object's, (R, S, S)."""
        raise NotImplementedError

    @abstractmethod
    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        """Finite scalars, also for images without targets. The names depend on `targets.regress` alone."""
