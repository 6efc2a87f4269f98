"""From a sample to its weak and strong view."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances

from cst_d2.data.augment import StrongAugmentation
from cst_d2.data.dataset import Sample, as_arrays
from cst_d2.data.images import read_image, resize, scaled_size
from cst_d2.errors import UserError


def to_tensor(image: np.ndarray, image_format: str) -> torch.Tensor:
    """(H, W, 3) RGB to (3, H, W) in the model's channel order, the channels still adjacent in memory."""
    image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image_format == "BGR" else np.require(image, requirements="W")
    return torch.from_numpy(image).permute(2, 0, 1)


@dataclass
class Views:
    weak: torch.Tensor  # (3, H, W), 8-bit
    strong: torch.Tensor
    instances: Instances  # `gt_boxes` and `gt_classes`, for both views


@dataclass(frozen=True, kw_only=True)
class WeakStrongMapper:
    """Decodes an image once; resizes and flips it for the weak view, and makes the strong view from that."""

    short_sides: Sequence[int]
    longest: int
    flip: str
    strong: StrongAugmentation
    image_format: str

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "WeakStrongMapper":
        sides = cfg.INPUT.MIN_SIZE_TRAIN
        return cls(
            short_sides=range(sides[0], sides[-1] + 1) if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range" else sides,
            longest=cfg.INPUT.MAX_SIZE_TRAIN,
            flip=cfg.INPUT.RANDOM_FLIP,
            strong=StrongAugmentation.from_config(cfg),
            image_format=cfg.INPUT.FORMAT,
        )

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Views:
        image = read_image(sample.file)
        if sample.annotations and image.shape[:2] != (sample.height, sample.width):
            found = f"{image.shape[1]}×{image.shape[0]}"
            raise UserError(f"{sample.file} is {found}, but its labels are for {sample.width}×{sample.height}")
        boxes, classes = as_arrays(sample.objects)

        short = self.short_sides[int(rng.integers(len(self.short_sides)))]
        height, width = scaled_size(image.shape[0], image.shape[1], short, self.longest)
        boxes *= [width / image.shape[1], height / image.shape[0]] * 2
        if self.flip != "none" and rng.random() < 0.5:
            axis = 0 if self.flip == "horizontal" else 1
            image = cv2.flip(image, 1 - axis)
            boxes[:, [axis, axis + 2]] = (width, height)[axis] - boxes[:, [axis + 2, axis]]
        weak = resize(image, height, width, exact=False)

        instances = Instances((height, width), gt_boxes=Boxes(torch.from_numpy(boxes).float()))
        instances.gt_classes = torch.from_numpy(classes)
        instances.gt_boxes.clip((height, width))
        return Views(
            to_tensor(weak, self.image_format),
            to_tensor(self.strong(weak, rng), self.image_format),
            instances[instances.gt_boxes.nonempty(1e-5)],
        )
