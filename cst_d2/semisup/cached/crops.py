"""From a sample to a square crop of a fixed size, which is what the cache of encoded views holds."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances

from cst_d2.data.extras import ExtendedMapper
from cst_d2.data.images import to_tensor
from cst_d2.data.transforms.geometry import clip_labels
from cst_d2.media.images import resize
from cst_d2.semisup.cached.orientation import Orientation, Symmetries
from cst_d2.structures.dataset import Sample

_MOST_LOG_STRETCH = 0.15  # one side is stretched by up to e^0.15, and the other shrunk as much


@dataclass(frozen=True)
class Crop:
    """A square, strongly augmented view of an image.

    Attributes:
        pixels: (3, side, side), 8-bit, in the model's channel order.
        matrix: The (2, 3) map from (x, y, 1), as fractions of the image's sides, to (x, y) in the crop's pixels.
        labels: The sample's own labels, in the crop.
        image: The whole (H, W, 3) RGB image, if the teachers are to label it.
    """

    pixels: torch.Tensor
    matrix: np.ndarray
    labels: Instances
    image: np.ndarray | None = None

    def place(self, boxes: np.ndarray, **fields: torch.Tensor) -> Instances:
        """Moves labels of the whole image into the crop, and drops those that lie outside it.

        Args:
            boxes: (N, 4) corners, as fractions of the image's sides.
            fields: The other fields of the labels, each of length N.
        """
        corners = boxes.reshape(-1, 2, 2) @ self.matrix[:, :2].T + self.matrix[:, 2]
        moved_boxes = Boxes(torch.from_numpy(np.sort(corners, axis=1).reshape(-1, 4)))
        labels = clip_labels(Instances(tuple(self.pixels.shape[1:]), gt_boxes=moved_boxes, **fields))
        return labels[labels.gt_boxes.nonempty()]


@dataclass(frozen=True, kw_only=True)
class CropMapper:
    """Flips, turns, zooms and stretches an image, and then crops or pads it to a square.

    Attributes:
        base: Reads an image at its training size, and has the range of zooms and the strong augmentation.
        side: The side of a crop, in pixels.
        symmetries: The flips and turns that are allowed.
        unlabeled_views: The number of crops of each unlabelled image.
        fill: The RGB colour of the padding, which the network sees as 0.
    """

    base: ExtendedMapper
    side: int
    symmetries: Symmetries
    unlabeled_views: int
    fill: tuple[int, ...]

    @classmethod
    def from_config(cls, cfg: CfgNode) -> CropMapper:
        """Reads the settings from INPUT and INPUT.CACHE."""
        mean = tuple(round(channel) for channel in cfg.MODEL.PIXEL_MEAN)
        return cls(
            base=ExtendedMapper(cfg),
            side=cfg.INPUT.CACHE.VIEW_SIZE,
            symmetries=Symmetries.from_config(cfg),
            unlabeled_views=cfg.INPUT.CACHE.UNLABELED_VIEWS,
            fill=mean[::-1] if cfg.INPUT.FORMAT == "BGR" else mean,
        )

    def labeled(self, sample: Sample, rng: np.random.Generator) -> list[Crop]:
        """Returns one crop of a labelled image, which holds the centre of a random object."""
        flipped_image, labels = self.base.read(sample, rng)
        orientation = self.symmetries.draw_turn(Orientation(), rng)
        return [self._crop(flipped_image, labels, orientation, rng)]

    def unlabeled(self, sample: Sample, rng: np.random.Generator) -> list[Crop]:
        """Returns the crops of an unlabelled image. Each carries the unflipped image, for the teachers to vote on."""
        image, labels = self.base.read(sample, rng, flip=False)
        crops = []
        for _ in range(self.unlabeled_views):
            orientation = self.symmetries.draw_turn(self.symmetries.draw_flips(rng), rng)
            crop = self._crop(image, labels, orientation, rng)
            crops.append(replace(crop, image=image))
        return crops

    def _crop(self, image: np.ndarray, labels: Instances, orientation: Orientation, rng: np.random.Generator) -> Crop:
        size = np.array(labels.image_size[::-1])  # width and height before the zoom, which `image` need not have
        boxes = labels.gt_boxes.tensor.numpy() / np.tile(size, 2)

        size = self._draw_size(size[::-1] if orientation.transposed else size, rng)
        zoomed = resize(orientation.apply(image), int(size[1]), int(size[0]), exact=False)
        matrix = orientation.matrix() * size[:, None]

        if len(boxes):
            box = boxes[rng.integers(len(boxes))]
            centre = matrix @ (*box.reshape(2, 2).mean(axis=0), 1)
        else:
            centre = rng.random(2) * size
        shift = self._draw_shift(size, centre, rng)
        matrix[:, 2] += shift

        crop = Crop(to_tensor(self._paint(zoomed, shift, rng), self.base.image_format), matrix, labels)
        other_fields = {name: value for name, value in labels.get_fields().items() if name != "gt_boxes"}
        return replace(crop, labels=crop.place(boxes, **other_fields))

    def _draw_size(self, size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the width and height `size` after a random zoom and stretch."""
        least_zoom, most_zoom = self.base.zoom
        log_zoom = rng.uniform(math.log(least_zoom), math.log(most_zoom))
        log_stretch = rng.uniform(-_MOST_LOG_STRETCH, _MOST_LOG_STRETCH)
        factors = np.exp([log_zoom + log_stretch, log_zoom - log_stretch])
        return np.maximum(1, size * factors).round().astype(int)

    def _draw_shift(self, size: np.ndarray, point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns where an image of `size` begins in the crop, so that `point` shows and little is padding."""
        spare = self.side - size  # negative along an axis that is cropped
        least = np.maximum(np.minimum(spare, 0), -point)
        most = np.minimum(np.maximum(spare, 0), self.side - point)
        return rng.uniform(least, most).round().astype(int)

    def _paint(self, image: np.ndarray, shift: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the square, with the part of `image` that it shows strongly augmented."""
        left, top = shift
        window = np.ascontiguousarray(image[max(0, -top) : self.side - top, max(0, -left) : self.side - left])
        x, y = max(0, left), max(0, top)
        canvas = np.full((self.side, self.side, 3), self.fill, dtype=np.uint8)
        canvas[y : y + window.shape[0], x : x + window.shape[1]] = self.base.strong(window, rng)
        return canvas
