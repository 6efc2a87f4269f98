"""What a detector is trained towards: the labels of a batch, and how they are to be used."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from detectron2.structures import Instances
from torch import Tensor

from cst_d2.modeling.batching import pad_stack

# Images are compared together up to so many pairs of a target and a box. A CPU is faster if they fit in its cache.
_PAIRS_ON_CPU, _PAIRS_ON_GPU = 2**18, 2**26


@dataclass
class PaddedTargets:
    """The labels of N images as whole tensors. Each image is filled up to G ≥ 1 with ignored boxes of no area."""

    boxes: Tensor  # (N, G, 4)
    classes: Tensor  # (N, G)
    weights: Tensor  # (N, G), from `gt_weights`
    ignore: Tensor  # (N, G), from `gt_ignore`
    loose: Tensor  # (N, G), from `gt_loose`
    counts: list[int]  # how many boxes each image has, without the filling

    def groups(self, box_count: int) -> Iterator[tuple[slice, PaddedTargets]]:
        """Yields runs of images whose targets can be compared with `box_count` boxes each at once, and those targets.

        The targets of a run are filled up only as far as its own images need.
        """
        image_count, target_count = self.ignore.shape
        most_pairs = _PAIRS_ON_CPU if self.boxes.is_cpu else _PAIRS_ON_GPU
        images_at_once = max(1, most_pairs // max(1, target_count * box_count))
        for first in range(0, image_count, images_at_once):
            images = slice(first, first + images_at_once)
            used = slice(max(1, *self.counts[images]))
            fields = (self.boxes, self.classes, self.weights, self.ignore, self.loose)
            boxes, classes, weights, ignore, loose = (values[images, used] for values in fields)
            yield images, PaddedTargets(boxes, classes, weights, ignore, loose, self.counts[images])


@dataclass
class Targets(Sequence[Instances]):
    """The labels of one batch. It is a sequence of `Instances`, so it can stand where Detectron2 passes a list.

    The `Instances` of an image has `gt_boxes` and `gt_classes`, and may have these fields:

    * `gt_weights`: the weight of each box in the losses. For a pseudo-label, it is the consistency of DCR.
    * `gt_ignore`: true for a box that is trained neither as an object nor as background.
    * `gt_loose`: true for an object whose class is trained, but whose box is not regressed.
    * `gt_masks` and `gt_frames`: see `mask_head.mask_targets`. An object without a mask has an empty bitmap.

    Attributes:
        instances: The labels of each image.
        regress: Whether there are box losses at all.
        separate_means: Whether foreground and background each have their own mean, as Equation 6 is printed.
        progress: The share of the run's steps that are done.
        weigh_anchors: Whether `gt_weights` also apply to the RPN. The paper reweights the ROI head alone.
        memo: Holds work that depends on the labels but not on a network's weights, for the second student to reuse.
    """

    instances: list[Instances]
    regress: bool = True
    separate_means: bool = False
    progress: float = 1.0
    weigh_anchors: bool = False
    memo: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, labels: Sequence[Instances]) -> Targets:
        """Returns a batch's labels as `Targets`. With a plain list, as Detectron2 passes, the RPN is weighted too."""
        return labels if isinstance(labels, Targets) else cls(list(labels), weigh_anchors=True)

    def __len__(self) -> int:
        return len(self.instances)

    def __getitem__(self, index: Any) -> Any:
        return self.instances[index]

    @cached_property
    def padded(self) -> PaddedTargets:
        """The labels as whole tensors, with the defaults of the fields that an image lacks."""
        boxes = pad_stack([labels.gt_boxes.tensor for labels in self.instances], least=1)
        all_ones = boxes.new_ones(boxes.shape[1])
        all_false = boxes.new_zeros(boxes.shape[1], dtype=torch.bool)

        def optional_field(name: str, default: Tensor, fill: float = 0) -> Tensor:
            rows = [labels.get(name) if labels.has(name) else default[: len(labels)] for labels in self.instances]
            return pad_stack(rows, fill, least=1)

        return PaddedTargets(
            boxes=boxes,
            classes=pad_stack([labels.gt_classes for labels in self.instances], least=1),
            weights=optional_field("gt_weights", all_ones),
            ignore=optional_field("gt_ignore", all_false, fill=True),
            loose=optional_field("gt_loose", all_false),
            counts=[len(labels) for labels in self.instances],
        )
