"""From a sample to a square crop of a fixed size, which is what the cache of encoded views holds."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances

from cst_d2.data.mapper import WeakStrongMapper, to_tensor
from cst_d2.data.transforms.warp import clipped
from cst_d2.media.images import resize
from cst_d2.structures.dataset import Sample

_STRETCH = 0.15  # the logarithm of the most that one side is stretched, and the other shrunk


@dataclass(frozen=True)
class Crop:
    pixels: torch.Tensor  # (3, side, side), strongly augmented
    matrix: np.ndarray  # (2, 3), from x and y as fractions of `image` to the crop's pixels
    labels: Instances  # of the sample, in the crop
    image: np.ndarray | None  # the whole (H, W, 3) RGB image, if it is for the teachers to label

    def place(self, fractions: np.ndarray, **fields: torch.Tensor) -> Instances:
        """Labels in the crop, from (N, 4) corners as fractions of the image."""
        corners = np.sort(fractions.reshape(-1, 2, 2) @ self.matrix[:, :2].T + self.matrix[:, 2], axis=1)
        boxes = Boxes(torch.from_numpy(corners.reshape(-1, 4)))
        labels = clipped(Instances(tuple(self.pixels.shape[1:]), gt_boxes=boxes, **fields))
        return labels[labels.gt_boxes.nonempty()]


@dataclass(frozen=True, kw_only=True)
class CropMapper:
    """Flips, turns, zooms and stretches an image, then crops or pads it to a square."""

    base: WeakStrongMapper
    side: int
    turn_prob: float
    unlabeled_views: int
    fill: tuple[int, ...]  # RGB, which the network sees as 0

    @classmethod
    def from_config(cls, cfg: CfgNode) -> CropMapper:
        fill = tuple(map(round, cfg.MODEL.PIXEL_MEAN))[:: -1 if cfg.INPUT.FORMAT == "BGR" else 1]
        cache = cfg.INPUT.CACHE
        return cls(
            base=WeakStrongMapper.from_config(cfg),
            side=cache.VIEW_SIZE,
            turn_prob=cache.TURN_PROB,
            unlabeled_views=cache.UNLABELED_VIEWS,
            fill=fill,
        )

    def labeled(self, sample: Sample, rng: np.random.Generator) -> list[Crop]:
        """One crop, which holds the centre of a random object."""
        return [self._crop(*self.base.read(sample, rng), [False, False], rng)]

    def unlabeled(self, sample: Sample, rng: np.random.Generator) -> list[Crop]:
        """Each with the image as it is, since the teachers mirror it themselves."""
        image, labels = replace(self.base, flip="none").read(sample, rng)
        crops = []
        for _ in range(self.unlabeled_views):
            flips = [self.base.flip in (axis, "both") and rng.random() < 0.5 for axis in ("horizontal", "vertical")]
            crops.append(replace(self._crop(image, labels, flips, rng), image=image))
        return crops

    def _crop(self, image: np.ndarray, labels: Instances, flips: list[bool], rng: np.random.Generator) -> Crop:
        """`flips` says whether to mirror x, and y."""
        size, matrix, transposed = np.array(labels.image_size[::-1]), np.eye(2, 3), False
        fractions = labels.gt_boxes.tensor.numpy() / np.tile(size, 2)
        if rng.random() < self.turn_prob:
            flips, transposed = [flips[0], flips[1] != (rng.random() < 0.5)], rng.random() < 0.5
        for axis in np.flatnonzero(flips).tolist():
            image, matrix[axis] = np.flip(image, 1 - axis), (0, 0, 1) - matrix[axis]
        if transposed:
            image, matrix, size = image.swapaxes(0, 1), matrix[::-1], size[::-1]
        least, most = map(math.log, self.base.zoom)
        zoom, stretch = rng.uniform(least, most), rng.uniform(-_STRETCH, _STRETCH)
        size = np.maximum(1, size * np.exp([zoom + stretch, zoom - stretch])).round().astype(int)
        image = resize(np.ascontiguousarray(image), int(size[1]), int(size[0]), exact=False)
        matrix = matrix * size[:, None]

        if len(fractions):
            centre = matrix @ (*fractions[rng.integers(len(fractions))].reshape(2, 2).mean(axis=0), 1)
        else:
            centre = rng.random(2) * size
        spare = self.side - size  # negative where the image is cropped
        low, high = np.maximum(np.minimum(spare, 0), -centre), np.minimum(np.maximum(spare, 0), self.side - centre)
        left, top = shift = rng.uniform(low, high).round().astype(int)
        matrix[:, 2] += shift
        window = np.ascontiguousarray(image[max(0, -top) : self.side - top, max(0, -left) : self.side - left])
        canvas = np.full((self.side, self.side, 3), self.fill, dtype=np.uint8)
        canvas[max(0, top) :, max(0, left) :][: window.shape[0], : window.shape[1]] = self.base.strong(window, rng)
        crop = Crop(to_tensor(canvas, self.base.image_format), matrix, labels, None)
        fields = {name: value for name, value in labels.get_fields().items() if name != "gt_boxes"}
        return replace(crop, labels=crop.place(fractions, **fields))
