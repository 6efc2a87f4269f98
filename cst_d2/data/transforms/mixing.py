"""Mixup and copy-paste for the strong views of unlabelled images: two are blended, and labelled objects pasted on."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

_CONTEXT = 0.25  # of an object's width and height, cut out with it on each side
_MOST_PASTED = 0.5  # of an image's area
_MOST_HIDDEN = 0.3  # of a box's area; an object that is covered further is neither object nor background
_ZOOM = 1.2  # a pasted object is up to this much larger or smaller than in its view


def _shared_areas(boxes: Tensor, others: Tensor) -> Tensor:
    sides = torch.minimum(boxes[:, None, 2:], others[:, 2:]) - torch.maximum(boxes[:, None, :2], others[:, :2])
    return sides.clamp(min=0).prod(dim=2)


@dataclass(frozen=True)
class Mix:
    """What one view was made of, so that its labels can be put together once a teacher has given them."""

    sources: list[int]  # the images of the micro-batch that were blended
    patches: Tensor  # (P, 4): what was pasted over them
    pasted: Instances  # the labels of the patches, at the mix's size

    def labels(self, by_image: Sequence[Instances], *, loose: bool = False) -> Instances:
        """From the pseudo-labels of the micro-batch's images, in the geometry of their strong views.

        If those are `loose`, they get `gt_loose`, and only the pasted objects are regressed.
        """
        parts = [by_image[source] for source in self.sources]
        fields = {name: [part.get(name) for part in parts] for name in self.pasted.get_fields()}
        boxes = Boxes.cat(fields.pop("gt_boxes"))
        below = Instances(self.pasted.image_size, gt_boxes=boxes, **{k: torch.cat(v) for k, v in fields.items()})
        below.gt_ignore |= _shared_areas(boxes.tensor, self.patches).sum(dim=1) > _MOST_HIDDEN * boxes.area()
        labels = Instances.cat([below, self.pasted])
        labels.gt_loose = torch.arange(len(labels), device=self.patches.device) < len(below) * loose
        return labels


class MixUpCopyPaste:
    """For one micro-batch. The objects come from its labelled views, each class as often as any other."""

    def __init__(
        self, images: Sequence[Tensor], labels: Sequence[Instances], blend: float, paste: int, rng: np.random.Generator
    ) -> None:
        self._blend, self._paste, self._rng = blend, paste, rng
        objects: dict[int, list[tuple[np.ndarray, Tensor, int]]] = defaultdict(list)
        for image, own in zip(images, labels, strict=True):
            pixels, boxes = image.permute(1, 2, 0).numpy(), own.gt_boxes.tensor
            # An object at the border may be cut, and would not look so in the middle of another image.
            whole = (boxes[:, :2] > 0).all(dim=1) & (boxes[:, 2:] < torch.tensor(own.image_size[::-1])).all(dim=1)
            for index in whole.nonzero()[:, 0].tolist():
                objects[int(own.gt_classes[index])].append((pixels, boxes, index))
        self._objects = list(objects.items())

    def __call__(self, images: Sequence[Tensor]) -> tuple[list[Tensor], list[Mix]]:
        """`images` are (3, H, W) and 8-bit."""
        made = [self._compose([image.permute(1, 2, 0).numpy() for image in images], at) for at in range(len(images))]
        return [torch.from_numpy(pixels).permute(2, 0, 1) for pixels, _ in made], [mix for _, mix in made]

    def _compose(self, images: list[np.ndarray], index: int) -> tuple[np.ndarray, Mix]:
        rng, sources = self._rng, [index]
        if len(images) > 1 and rng.random() < self._blend:
            sources.append((index + int(rng.integers(1, len(images)))) % len(images))
        canvas = _blended([images[source] for source in sources])
        height, width = canvas.shape[:2]
        room = _MOST_PASTED * height * width
        patches: list[list[int]] = []
        rows: list[list[float]] = []  # a box, its class, whether it is ignored, and its patch
        for _ in range(self._paste if self._objects else 0):
            category, objects = self._objects[rng.integers(len(self._objects))]
            patch, boxes = _cut_out(*objects[rng.integers(len(objects))], _ZOOM ** rng.uniform(-1, 1))
            h, w = patch.shape[:2]
            if h <= height and w <= width and h * w <= room:
                room -= h * w
                top, left = int(rng.integers(height - h + 1)), int(rng.integers(width - w + 1))
                canvas[top : top + h, left : left + w] = patch
                moved = (boxes + np.array([left, top] * 2)).tolist()
                rows += [[*box, category, at > 0, len(patches)] for at, box in enumerate(moved)]
                patches.append([left, top, left + w, top + h])

        table, places = torch.tensor(rows).view(-1, 7), torch.tensor(patches, dtype=torch.float32).view(-1, 4)
        pasted = Instances((height, width), gt_boxes=Boxes(table[:, :4]), gt_classes=table[:, 4].long())
        covered = _shared_areas(table[:, :4], places) * (table[:, 6:] < torch.arange(len(places)))  # by later patches
        pasted.gt_ignore = table[:, 5].bool() | (covered.sum(dim=1) > _MOST_HIDDEN * pasted.gt_boxes.area())
        pasted.gt_weights = torch.ones(len(table))
        return canvas, Mix(sources, places, pasted)


def _blended(images: list[np.ndarray]) -> np.ndarray:
    """A copy of one image; or two with their top left corners together, and their mean where both are."""
    first, last = images[0], images[-1]
    canvas = np.full(np.maximum(first.shape, last.shape), 114, dtype=np.uint8)
    for image in images:
        canvas[: image.shape[0], : image.shape[1]] = image
    if len(images) > 1:
        both = slice(min(len(first), len(last))), slice(min(first.shape[1], last.shape[1]))
        canvas[both] = cv2.addWeighted(first[both], 0.5, last[both], 0.5, 0)
    return canvas


def _cut_out(image: np.ndarray, boxes: Tensor, index: int, zoom: float) -> tuple[np.ndarray, np.ndarray]:
    """One object with some of its surroundings. Its box in that patch, then those of others that mostly lie in it."""
    x1, y1, x2, y2 = boxes[index].tolist()
    across, down = _CONTEXT * (x2 - x1), _CONTEXT * (y2 - y1)
    left, top = max(0, math.floor(x1 - across)), max(0, math.floor(y1 - down))
    patch = image[top : math.ceil(y2 + down), left : math.ceil(x2 + across)]
    sides = np.array(patch.shape[1::-1])
    size = np.maximum(1, np.round(zoom * sides)).astype(int)
    moved = np.roll(boxes.numpy(), -index, axis=0) - [left, top] * 2
    inside = moved.clip(0, np.tile(sides, 2))
    shown = (inside[:, 2:] - inside[:, :2]).prod(axis=1) > (moved[:, 2:] - moved[:, :2]).prod(axis=1) / 2
    return cv2.resize(patch, size.tolist()), inside[shown] * np.tile(size / sides, 2)
