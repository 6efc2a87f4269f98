"""From a sample to its weak and strong view."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances

from cst_d2.data.transforms.affine import RandomAffine
from cst_d2.data.transforms.augment import StrongAugmentation
from cst_d2.data.transforms.warp import Warp, clipped
from cst_d2.media.images import read_image, resize, scaled_size
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.utils.errors import UserError


def to_tensor(image: np.ndarray, image_format: str) -> torch.Tensor:
    """(H, W, 3) RGB to (3, H, W) in the model's channel order, the channels still adjacent in memory."""
    image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image_format == "BGR" else np.require(image, requirements="W")
    return torch.from_numpy(image).permute(2, 0, 1)


@dataclass
class Views:
    weak: torch.Tensor  # (3, H, W), 8-bit
    strong: torch.Tensor
    weak_labels: Instances  # `gt_boxes` and `gt_classes`
    strong_labels: Instances
    warp: Warp | None = None  # from an unlabelled image's weak view to its strong one; None if nothing moves


@dataclass(frozen=True, kw_only=True)
class WeakStrongMapper:
    """Decodes an image once; resizes and flips it for the weak view, and makes the strong view from that."""

    short_sides: Sequence[int]
    longest: int
    flip: str
    zoom: Sequence[float]
    strong: StrongAugmentation
    image_format: str
    affine: RandomAffine
    mask_side: int  # of the bitmap that holds an object's mask; 0 for no masks

    @classmethod
    def from_config(cls, cfg: CfgNode) -> WeakStrongMapper:
        sides = cfg.INPUT.MIN_SIZE_TRAIN
        return cls(
            short_sides=range(sides[0], sides[-1] + 1) if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range" else sides,
            longest=cfg.INPUT.MAX_SIZE_TRAIN,
            flip=cfg.INPUT.RANDOM_FLIP,
            zoom=cfg.INPUT.ZOOM,
            strong=StrongAugmentation.from_config(cfg),
            image_format=cfg.INPUT.FORMAT,
            affine=RandomAffine.from_config(cfg),
            mask_side=4 * cfg.MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION * cfg.MODEL.MASK_ON,  # twice the head's output
        )

    def labeled(self, sample: Sample, rng: np.random.Generator) -> Views:
        image, labels = self.read(sample, rng)
        if not self._zooms:
            return self._aligned(image, labels, rng)
        first, second = self._warp(labels, rng), self._warp(labels, rng)
        pixels = self._tensors(first.image(image), self.strong(second.image(image), rng))
        return Views(*pixels, first.instances(labels), second.instances(labels))

    def unlabeled(self, sample: Sample, rng: np.random.Generator) -> Views:
        """The teacher gets the whole image at its usual size, whatever the zoom."""
        image, labels = self.read(sample, rng)
        if not self._zooms:
            return self._aligned(image, labels, rng)
        warp = self._warp(labels, rng)
        pixels = self._tensors(resize(image, *labels.image_size, exact=False), self.strong(warp.image(image), rng))
        return Views(*pixels, labels, labels, warp)

    @property
    def _zooms(self) -> bool:
        return tuple(self.zoom) != (1, 1)

    def _warp(self, labels: Instances, rng: np.random.Generator) -> Warp:
        return Warp.draw(labels.image_size, self.zoom, self._draw_flip(rng), rng)

    def _draw_flip(self, rng: np.random.Generator) -> int | None:
        """The axis to mirror, 0 being x."""
        return None if self.flip == "none" or rng.random() >= 0.5 else int(self.flip == "vertical")

    def _tensors(self, weak: np.ndarray, strong: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        return to_tensor(weak, self.image_format), to_tensor(strong, self.image_format)

    def _aligned(self, image: np.ndarray, labels: Instances, rng: np.random.Generator) -> Views:
        weak = resize(image, *labels.image_size, exact=False)
        return Views(*self._tensors(weak, self.strong(weak, rng)), labels, labels)

    def read(self, sample: Sample, rng: np.random.Generator) -> tuple[np.ndarray, Instances]:
        """The image, perhaps flipped and turned but not yet resized, and its labels at the size drawn for it."""
        short = self.short_sides[int(rng.integers(len(self.short_sides)))]
        height, width = scaled_size(sample.height, sample.width, short, self.longest)
        # Twice the pixels that any view needs, so that a photo is decoded fast and still smoothed as at test time.
        image = read_image(sample.file, at_least=math.ceil(2 * self.zoom[1] * min(height, width)))
        if image.shape[:2] not in [(-(-sample.height // part), -(-sample.width // part)) for part in (1, 2, 4, 8)]:
            raise UserError(f"{sample.file} is not of its stated size, {sample.width}×{sample.height}")
        boxes, classes = as_arrays(sample.objects)
        scaled = boxes * ([width / sample.width, height / sample.height] * 2)
        frames = scaled[:, [0, 1, 2, 1, 0, 3]].reshape(-1, 3, 2)
        for axis in (self._draw_flip(rng), 1 if self.flip == "both" and rng.random() < 0.5 else None):
            if axis is not None:
                image = cv2.flip(image, 1 - axis)
                scaled[:, [axis, axis + 2]] = (width, height)[axis] - scaled[:, [axis + 2, axis]]
                frames[..., axis] = (width, height)[axis] - frames[..., axis]

        labels = Instances((height, width), gt_boxes=Boxes(torch.from_numpy(scaled).float()))
        labels.gt_classes = torch.from_numpy(classes)
        if self.mask_side:
            labels.gt_masks, labels.gt_frames = self._bitmaps(sample), torch.from_numpy(frames).float()
        labels = clipped(labels)[labels.gt_boxes.nonempty(1e-5)]
        if not labels.gt_ignore.any():  # only a tile has objects that are mostly cut off
            labels.remove("gt_ignore")
        return self.affine(image, labels, rng)

    def _bitmaps(self, sample: Sample) -> torch.Tensor:
        """Each mask under its own box, and small, so that hundreds in a large image take little memory."""
        bitmaps = np.zeros((len(sample.objects), self.mask_side, self.mask_side), dtype=bool)
        for bitmap, label in zip(bitmaps, sample.objects, strict=True):
            if label.mask and label.box[2] > label.box[0] and label.box[3] > label.box[1]:
                bitmap[:] = label.mask.crop(label.box, (sample.height, sample.width), self.mask_side)
        return torch.from_numpy(bitmaps)
