"""Mixup and copy-paste for the strong views of unlabelled images.

Two views are blended, and objects from the labelled images are pasted on. A loader worker changes the pixels, but the
pseudo-labels come only later, from a teacher. So each view comes with a `Mix`, which says how to put them together.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.structures.boxes import areas

_CONTEXT = 0.25  # the share of an object's width and height that is cut out with it, on each side
_MOST_PASTED = 0.5  # the share of an image's area that may be pasted over
_MOST_HIDDEN = 0.3  # an object with a larger share of its box covered is neither object nor background
_ZOOM = 1.2  # a pasted object is up to this much larger or smaller than it was
_BACKGROUND = 114  # the grey where neither of two blended images reaches


@dataclass(frozen=True)
class Mix:
    """What one mixed view was made of.

    Attributes:
        sources: The positions in the micro-batch of the one or two images that were blended.
        patches: (P, 4), the rectangles that were pasted over them.
        pasted: The labels of what the patches show, at the size of the mixed view.
    """

    sources: list[int]
    patches: Tensor
    pasted: Instances

    def labels(self, pseudo_labels: Sequence[Instances], *, loose: bool = False) -> Instances:
        """Returns the labels of the mixed view: the pseudo-labels of its sources, and then the pasted objects.

        Args:
            pseudo_labels: For each image of the micro-batch, in the geometry of its strong view before the mixing.
            loose: Whether the pseudo-labels get `gt_loose`, so that only the pasted objects are regressed.
        """
        sources = [pseudo_labels[position] for position in self.sources]
        boxes = Boxes.cat([source.gt_boxes for source in sources])
        blended = Instances(self.pasted.image_size, gt_boxes=boxes)
        for name in ("gt_classes", "gt_ignore", "gt_weights"):
            blended.set(name, torch.cat([source.get(name) for source in sources]))
        hidden_areas = _shared_areas(boxes.tensor, self.patches).sum(dim=1)
        blended.gt_ignore |= hidden_areas > _MOST_HIDDEN * boxes.area()

        labels = Instances.cat([blended, self.pasted])
        loose_count = len(blended) if loose else 0
        labels.gt_loose = torch.arange(len(labels), device=self.patches.device) < loose_count
        return labels


class _Object(NamedTuple):
    """A labelled object that can be pasted."""

    image: np.ndarray  # (H, W, 3)
    boxes: Tensor  # (N, 4): all those of the image
    position: int  # of the object's own box among them


class _Patch(NamedTuple):
    """A rectangle that has been pasted."""

    place: list[int]  # its corners in the mixed view
    category: int
    boxes: list[list[float]]  # in the mixed view: first the object's, then those of neighbours that came along


class MixUpCopyPaste:
    """Mixes the unlabelled strong views of one micro-batch. Each class is pasted as often as any other.

    Args:
        images: The micro-batch's labelled views, each (3, H, W), from which the objects are cut.
        labels: The labels of each of those.
        blend: The probability that a view is blended with another.
        paste: The most objects that are pasted on a view.
        rng: The source of every random draw.
    """

    def __init__(
        self, images: Sequence[Tensor], labels: Sequence[Instances], blend: float, paste: int, rng: np.random.Generator
    ) -> None:
        self._blend_prob = blend
        self._most_objects = paste
        self._rng = rng
        objects_by_class: dict[int, list[_Object]] = defaultdict(list)
        for image, image_labels in zip(images, labels, strict=True):
            pixels, boxes = image.permute(1, 2, 0).numpy(), image_labels.gt_boxes.tensor
            # An object at the border may be cut, and would not look so in the middle of another image.
            width_and_height = torch.tensor(image_labels.image_size[::-1])
            is_whole = (boxes[:, :2] > 0).all(dim=1) & (boxes[:, 2:] < width_and_height).all(dim=1)
            for position in is_whole.nonzero()[:, 0].tolist():
                objects_by_class[int(image_labels.gt_classes[position])].append(_Object(pixels, boxes, position))
        self._objects_by_class = list(objects_by_class.items())

    def __call__(self, images: Sequence[Tensor]) -> tuple[list[Tensor], list[Mix]]:
        """Returns a mixed view for each of the (3, H, W) 8-bit `images`, and what each was made of."""
        arrays = [image.permute(1, 2, 0).numpy() for image in images]
        views, mixes = [], []
        for position in range(len(images)):
            sources = self._draw_sources(position, len(images))
            canvas = _blend([arrays[source] for source in sources])
            patches = self._paste_objects(canvas)
            places = torch.tensor([patch.place for patch in patches], dtype=torch.float32).view(-1, 4)
            views.append(torch.from_numpy(canvas).permute(2, 0, 1))
            mixes.append(Mix(sources, places, _pasted_labels(patches, places, canvas.shape[:2])))
        return views, mixes

    def _draw_sources(self, position: int, count: int) -> list[int]:
        """Returns `position`, and perhaps another one below `count` to blend it with."""
        if count > 1 and self._rng.random() < self._blend_prob:
            return [position, (position + int(self._rng.integers(1, count))) % count]
        return [position]

    def _paste_objects(self, canvas: np.ndarray) -> list[_Patch]:
        """Pastes random objects on an (H, W, 3) image, in place, and returns them in the order of pasting."""
        if not self._objects_by_class:
            return []
        rng = self._rng
        canvas_height, canvas_width = canvas.shape[:2]
        free_area = _MOST_PASTED * canvas_height * canvas_width
        patches = []
        for _ in range(self._most_objects):
            category, objects = self._objects_by_class[rng.integers(len(self._objects_by_class))]
            pixels, boxes = _cut_out(objects[rng.integers(len(objects))], zoom=_ZOOM ** rng.uniform(-1, 1))
            height, width = pixels.shape[:2]
            if height > canvas_height or width > canvas_width or height * width > free_area:
                continue
            free_area -= height * width
            top = int(rng.integers(canvas_height - height + 1))
            left = int(rng.integers(canvas_width - width + 1))
            canvas[top : top + height, left : left + width] = pixels
            moved_boxes = boxes + np.array([left, top, left, top])
            patches.append(_Patch([left, top, left + width, top + height], category, moved_boxes.tolist()))
        return patches


def _pasted_labels(patches: list[_Patch], places: Tensor, size: tuple[int, ...]) -> Instances:
    """Returns the labels of the patches at (P, 4) `places`. Neighbours and objects under later ones are ignored."""
    boxes = Boxes(torch.tensor([box for patch in patches for box in patch.boxes]).view(-1, 4))
    classes = torch.tensor([patch.category for patch in patches for _ in patch.boxes], dtype=torch.int64)
    is_neighbour = torch.tensor([rank > 0 for patch in patches for rank in range(len(patch.boxes))], dtype=torch.bool)
    patch_numbers = torch.tensor([number for number, patch in enumerate(patches) for _ in patch.boxes])
    is_later_patch = patch_numbers[:, None] < torch.arange(len(patches))
    hidden_areas = (_shared_areas(boxes.tensor, places) * is_later_patch).sum(dim=1)
    ignore = is_neighbour | (hidden_areas > _MOST_HIDDEN * boxes.area())
    return Instances(size, gt_boxes=boxes, gt_classes=classes, gt_ignore=ignore, gt_weights=torch.ones(len(boxes)))


def _shared_areas(boxes: Tensor, others: Tensor) -> Tensor:
    """Returns the (A, B) areas that (A, 4) and (B, 4) boxes have in common."""
    sides = torch.minimum(boxes[:, None, 2:], others[:, 2:]) - torch.maximum(boxes[:, None, :2], others[:, :2])
    return sides.clamp(min=0).prod(dim=2)


def _blend(images: list[np.ndarray]) -> np.ndarray:
    """Copies one image, or lays two over each other at their top left corners and takes the mean where both are."""
    first, last = images[0], images[-1]
    canvas = np.full(np.maximum(first.shape, last.shape), _BACKGROUND, dtype=np.uint8)
    for image in images:
        canvas[: image.shape[0], : image.shape[1]] = image
    if len(images) > 1:
        height, width = np.minimum(first.shape[:2], last.shape[:2])
        canvas[:height, :width] = cv2.addWeighted(first[:height, :width], 0.5, last[:height, :width], 0.5, 0)
    return canvas


def _cut_out(source: _Object, zoom: float) -> tuple[np.ndarray, np.ndarray]:
    """Cuts out an object with some of its surroundings, and resizes it by `zoom`.

    Returns:
        The (h, w, 3) patch, and (N, 4) boxes in it: first the object's, then those of others that lie mostly in it.
    """
    x1, y1, x2, y2 = source.boxes[source.position].tolist()
    margin_x, margin_y = _CONTEXT * (x2 - x1), _CONTEXT * (y2 - y1)
    left, top = max(0, math.floor(x1 - margin_x)), max(0, math.floor(y1 - margin_y))
    patch = source.image[top : math.ceil(y2 + margin_y), left : math.ceil(x2 + margin_x)]
    sides = np.array(patch.shape[1::-1])  # width and height
    new_sides = np.maximum(1, np.round(zoom * sides)).astype(int)

    boxes = np.roll(source.boxes.numpy(), -source.position, axis=0) - [left, top, left, top]
    visible = boxes.clip(0, np.tile(sides, 2))
    is_mostly_visible = areas(visible) > areas(boxes) / 2
    return cv2.resize(patch, new_sides.tolist()), visible[is_mostly_visible] * np.tile(new_sides / sides, 2)
