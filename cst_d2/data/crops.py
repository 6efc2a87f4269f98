"""From a sample to a square crop of a fixed size, which is what the cache of encoded views holds."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances

from cst_d2.data.images import resize
from cst_d2.data.mapper import Views, WeakStrongMapper, to_tensor
from cst_d2.data.transforms.warp import clipped
from cst_d2.structures.dataset import Sample

_STRETCH = 0.15  # the logarithm of the most that one side is stretched, and the other shrunk


@dataclass(frozen=True, kw_only=True)
class CropMapper:
    """Flips, turns, zooms and stretches an image, then crops or pads it to a square."""

    base: WeakStrongMapper
    side: int
    turn_prob: float
    fill: tuple[int, ...]  # RGB, which the network sees as 0

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "CropMapper":
        fill = tuple(map(round, cfg.MODEL.PIXEL_MEAN))[:: -1 if cfg.INPUT.FORMAT == "BGR" else 1]
        cache = cfg.INPUT.CACHE
        return cls(base=WeakStrongMapper.from_config(cfg), side=cache.VIEW_SIZE, turn_prob=cache.TURN_PROB, fill=fill)

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Views:
        """The weak and the strong view differ in colour alone. The crop holds the centre of a random object."""
        image, labels = self.base.read(sample, rng)
        size = np.array(labels.image_size[::-1])
        corners = labels.gt_boxes.tensor.numpy().reshape(-1, 2, 2) / size  # as fractions of the image
        if rng.random() < self.turn_prob:
            if rng.random() < 0.5:
                image, corners[..., 1] = image[::-1], 1 - corners[:, ::-1, 1]
            if rng.random() < 0.5:
                image, corners, size = image.swapaxes(0, 1), corners[..., ::-1], size[::-1]
        least, most = map(math.log, self.base.zoom)
        zoom, stretch = rng.uniform(least, most), rng.uniform(-_STRETCH, _STRETCH)
        size = np.maximum(1, size * np.exp([zoom + stretch, zoom - stretch])).round().astype(int)
        image = resize(np.ascontiguousarray(image), int(size[1]), int(size[0]), exact=False)
        corners = corners * size

        centre = corners[rng.integers(len(corners))].mean(axis=0) if len(corners) else rng.random(2) * size
        spare = self.side - size  # negative where the image is cropped
        low, high = np.maximum(np.minimum(spare, 0), -centre), np.minimum(np.maximum(spare, 0), self.side - centre)
        left, top = shift = rng.uniform(low, high).round().astype(int)
        window = image[max(0, -top) : self.side - top, max(0, -left) : self.side - left]

        def padded(pixels: np.ndarray) -> torch.Tensor:
            canvas = np.full((self.side, self.side, 3), self.fill, dtype=np.uint8)
            canvas[max(0, top) :, max(0, left) :][: pixels.shape[0], : pixels.shape[1]] = pixels
            return to_tensor(canvas, self.base.image_format)

        boxes = Boxes(torch.from_numpy((corners + shift).reshape(-1, 4)))
        labels = clipped(Instances((self.side, self.side), **labels.get_fields() | {"gt_boxes": boxes}))
        labels = labels[labels.gt_boxes.nonempty()]
        return Views(padded(window), padded(self.base.strong(np.ascontiguousarray(window), rng)), labels, labels)
