"""The interface through which training and inference use a detector.

A detector runs in three steps, so that several networks can share the first, and several heads the second:

    stem = detector.stem(images)          # the frozen part of the backbone
    features = detector.features(stem)    # the trained part of the backbone
    detector.detect(features)             # the heads; or `classify`, or `losses`
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from cst_d2.modeling.backbone.build import build_split_backbone
from cst_d2.modeling.backbone.split import SplitBackbone
from cst_d2.modeling.compiling import compilable
from cst_d2.modeling.targets import Targets
from cst_d2.structures.features import Features

DETECTOR_REGISTRY = Registry("DETECTOR")
"""The subclasses of `Detector` that MODEL.DETECTOR may name."""

_IMAGES = "images"  # the only entry in the stem's output if the backbone declares no frozen part


class Detector(nn.Module, ABC):
    """The base class of every network that can be a teacher or a student.

    It builds the backbone from the config. A subclass adds its heads, and `detect`, `classify` and `losses`.

    Attributes:
        class_layers: The prefixes of the state dict's keys whose rows stand for classes.
        has_masks: Whether it has a mask head, and so `segment`.
        refining: Whether it takes a second look at its boxes, if it is a detector that can.
        stem_cache: If set, `stem` asks it for the output of a single image first. See `sharing.StemCache`.
    """

    pixel_mean: Tensor
    pixel_std: Tensor
    class_layers: tuple[str, ...] = ()
    has_masks = False
    refining = True
    stem_cache: Callable[[Callable[[], Features], Tensor], Features] | None = None

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.backbone = build_split_backbone(cfg)
        self._has_frozen_part = isinstance(self.backbone, SplitBackbone)
        for module in self.frozen_modules():
            module.requires_grad_(False).eval()
        self.register_buffer("pixel_mean", torch.tensor(cfg.MODEL.PIXEL_MEAN).view(-1, 1, 1), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(cfg.MODEL.PIXEL_STD).view(-1, 1, 1), persistent=False)

    # What a subclass must add.

    @abstractmethod
    def detect(self, features: Features, min_score: float | None = None) -> list[Instances]:
        """Detects the objects in a batch.

        Args:
            features: The result of `features`.
            min_score: The score that a detection must exceed. By default it is MODEL.ROI_HEADS.SCORE_THRESH_TEST.

        Returns:
            For each image, `pred_boxes`, `scores` and `pred_classes`, with the best first.
        """

    @abstractmethod
    def classify(self, features: Features, boxes: list[Boxes]) -> Tensor:
        """Classifies given boxes. DCR compares the answers of two networks.

        Args:
            features: The result of `features`.
            boxes: The boxes of each image, R in all.

        Returns:
            (R, K + 1): each box's probabilities of the K classes, and last of the background.
        """

    @abstractmethod
    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        """Returns the training losses of a batch as named scalars.

        They must be finite for images without labels too, and only `targets.regress` may change which names there are.
        """

    # What a subclass may add.

    def embed(self, features: Features, boxes: list[Boxes]) -> Tensor:
        """Returns an (R, D) feature vector for each box, for the report. By default it is the class probabilities."""
        return self.classify(features, boxes)

    def segment(self, features: Features, detections: list[Instances]) -> Tensor:
        """Returns the masks of R detections, if the detector `has_masks`.

        The result is (R, S, S): for each cell of a grid over a box, the probability that it belongs to the object.
        """
        raise NotImplementedError

    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        """Runs every layer of the heads once and returns their outputs, so that `cost.gflops` can count them.

        A head that works on regions runs on the given number of `boxes`, and a mask head on that of `masks`.
        """
        return [detections.scores for detections in self.detect(features)]

    # Running the backbone.

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return self.pixel_mean.device

    def stem(self, images: Sequence[Tensor]) -> Features:
        """Returns the output of the backbone's frozen part for (3, H, W) images with values from 0 to 255.

        For a single image in fp32, it may come from the `stem_cache`. Otherwise `run_stem` computes it.
        """
        if self.stem_cache and len(images) == 1 and not torch.is_autocast_enabled(self.device.type):
            return self.stem_cache(lambda: self.run_stem(images), images[0])
        return self.run_stem(images)

    @torch.no_grad()
    def run_stem(self, images: Sequence[Tensor]) -> Features:
        """Normalises and pads (3, H, W) images with values from 0 to 255, and runs the backbone's frozen part."""
        image_sizes = [(image.shape[1], image.shape[2]) for image in images]
        multiple = max(self.backbone.size_divisibility, 1)
        heights, widths = zip(*image_sizes, strict=True)
        padded_height = math.ceil(max(heights) / multiple) * multiple
        padded_width = math.ceil(max(widths) / multiple) * multiple
        # Channels-last, like the weights. Each image is converted and normalised in its place, without a copy.
        batch = torch.zeros(len(images), padded_height, padded_width, 3, device=self.device).permute(0, 3, 1, 2)
        for slot, image, (height, width) in zip(batch, images, image_sizes, strict=True):
            slot[:, :height, :width].copy_(image).sub_(self.pixel_mean).div_(self.pixel_std)
        maps = self._run_frozen(batch) if self._has_frozen_part else {_IMAGES: batch}
        return Features(maps, image_sizes)

    def features(self, stem: Features) -> Features:
        """Runs the backbone's trained part on the result of `stem`, and returns the maps that the heads read."""
        return Features(self._run_trained(stem.maps), stem.image_sizes)

    @compilable
    def _run_frozen(self, images: Tensor) -> dict[str, Tensor]:
        return self.backbone.forward_frozen(images)

    @compilable
    def _run_trained(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.backbone.forward_trained(maps) if self._has_frozen_part else self.backbone(maps[_IMAGES])

    # The frozen part, which `sharing` lets several detectors hold together.

    def train(self, mode: bool = True) -> Self:
        """Sets the mode as for any module, but keeps the frozen part in evaluation mode."""
        super().train(mode)
        for module in self.frozen_modules():
            module.eval()
        return self

    def frozen_modules(self) -> list[nn.Module]:
        """Returns the modules that `stem` runs."""
        return self.backbone.frozen_modules() if self._has_frozen_part else []

    def frozen_tensors(self) -> list[Tensor]:
        """Returns every parameter and buffer that the result of `stem` depends on."""
        return [store[name] for store, name in self._frozen_slots]

    def set_frozen_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Makes the detector hold these very tensors, not copies, in place of its `frozen_tensors`."""
        for (store, name), tensor in zip(self._frozen_slots, tensors, strict=True):
            store[name] = tensor

    @cached_property
    def _frozen_slots(self) -> list[tuple[dict[str, Any], str]]:
        """Where each frozen tensor is held: a module's dict of parameters or of buffers, and the key in it."""
        slots: list[tuple[dict[str, Any], str]] = [(self._buffers, "pixel_mean"), (self._buffers, "pixel_std")]
        for part in self.frozen_modules():
            for module in part.modules():
                for store in (module._parameters, module._buffers):
                    slots += [(store, name) for name, tensor in store.items() if tensor is not None]
        return slots

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.set_frozen_tensors(copy.deepcopy(self.frozen_tensors()))  # loading must not write to other networks
        super()._load_from_state_dict(*args, **kwargs)
