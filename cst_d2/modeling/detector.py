"""The interface between the training cycle and a detector."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from cst_d2.modeling.backbone.pyramid import build_split_backbone
from cst_d2.modeling.backbone.split import SplitBackbone
from cst_d2.modeling.compiling import compilable
from cst_d2.structures.features import Features

DETECTOR_REGISTRY = Registry("DETECTOR")
_IMAGES = "images"  # the stem output of a backbone without a frozen part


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
    """A backbone, built from the config, and heads. A subclass adds the heads, `detect`, `classify` and `losses`."""

    pixel_mean: Tensor
    pixel_std: Tensor
    class_layers: tuple[str, ...] = ()  # prefixes of the keys whose rows stand for classes
    has_masks = False
    refining = True  # False skips the second look at its boxes, if it takes one
    stem_cache: Callable[[Callable[[], Features], Tensor], Features] | None = None  # see `StemCache`

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.backbone = build_split_backbone(cfg)
        self._split = isinstance(self.backbone, SplitBackbone)
        for module in self.frozen_modules():
            module.requires_grad_(False).eval()
        self.register_buffer("pixel_mean", torch.tensor(cfg.MODEL.PIXEL_MEAN).view(-1, 1, 1), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(cfg.MODEL.PIXEL_STD).view(-1, 1, 1), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def train(self, mode: bool = True) -> Detector:
        super().train(mode)
        for module in self.frozen_modules():
            module.eval()
        return self

    def frozen_modules(self) -> list[nn.Module]:
        return self.backbone.frozen_modules() if self._split else []

    @cached_property
    def _frozen_slots(self) -> list[tuple[dict[str, Any], str]]:
        stores: list[dict[str, Any]] = []
        for module in (each for part in self.frozen_modules() for each in part.modules()):
            stores += [module._parameters, module._buffers]
        own = [(self._buffers, "pixel_mean"), (self._buffers, "pixel_std")]
        return own + [(store, name) for store in stores for name, tensor in store.items() if tensor is not None]

    def frozen_tensors(self) -> list[Tensor]:
        """Every parameter and buffer that `stem` depends on."""
        return [store[name] for store, name in self._frozen_slots]

    def set_frozen_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Holds these very tensors, not copies, in place of its `frozen_tensors`."""
        for (store, name), tensor in zip(self._frozen_slots, tensors, strict=True):
            store[name] = tensor

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.set_frozen_tensors(copy.deepcopy(self.frozen_tensors()))  # loading must not write to other networks
        super()._load_from_state_dict(*args, **kwargs)

    def stem(self, images: Sequence[Tensor]) -> Features:
        """What `run_stem` gives. For a single image in fp32, it may come from the `stem_cache`."""
        if self.stem_cache and len(images) == 1 and not torch.is_autocast_enabled(self.device.type):
            return self.stem_cache(lambda: self.run_stem(images), images[0])
        return self.run_stem(images)

    @torch.no_grad()
    def run_stem(self, images: Sequence[Tensor]) -> Features:
        """Normalises and pads (3, H, W) images of values from 0 to 255, and runs the backbone's frozen part."""
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        multiple = max(self.backbone.size_divisibility, 1)
        height, width = (-(-max(sides) // multiple) * multiple for sides in zip(*sizes, strict=True))
        batch = torch.zeros(len(images), height, width, 3, device=self.device).permute(0, 3, 1, 2)
        for slot, image, (h, w) in zip(batch, images, sizes, strict=True):
            slot[:, :h, :w].copy_(image).sub_(self.pixel_mean).div_(self.pixel_std)
        return Features(self._run_frozen(batch) if self._split else {_IMAGES: batch}, sizes)

    def features(self, stem: Features) -> Features:
        """Runs the backbone's trained part on the output of `stem`."""
        return Features(self._run_trained(stem.maps), stem.image_sizes)

    @compilable
    def _run_frozen(self, images: Tensor) -> dict[str, Tensor]:
        return self.backbone.forward_frozen(images)

    @compilable
    def _run_trained(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.backbone.forward_trained(maps) if self._split else self.backbone(maps[_IMAGES])

    @abstractmethod
    def detect(self, features: Features, min_score: float | None = None) -> list[Instances]:
        """For each image, `pred_boxes`, `scores` and `pred_classes`, best first, above `min_score` if it is given."""

    @abstractmethod
    def classify(self, features: Features, boxes: list[Boxes]) -> Tensor:
        """A distribution over the classes and the background for each box of each image: (R, K + 1)."""

    def embed(self, features: Features, boxes: list[Boxes]) -> Tensor:
        """For the report: the last features of each box of each image, (R, D). By default its class distribution."""
        return self.classify(features, boxes)

    def segment(self, features: Features, found: list[Instances]) -> Tensor:
        """If it `has_masks`: the probability that a cell of a grid over each detection is the object's, (R, S, S)."""
        raise NotImplementedError

    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        """For counting FLOPs: the outputs of every head layer. A head on regions runs on `boxes` or `masks` of them."""
        return [found.scores for found in self.detect(features)]

    @abstractmethod
    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        """Named finite scalars, also for images without targets. Only `targets.regress` may change the names."""
