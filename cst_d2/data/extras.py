"""Plugs the augmentations that the paper does not have into its mapper and its loader.

They are a random affine transform (INPUT.AFFINE), a zoom and crop for each view (INPUT.ZOOM), and mixup and copy-paste
(INPUT.BLEND_PROB and INPUT.PASTED_OBJECTS). With the last three, an unlabelled image's strong view no longer has the
boxes of its weak view. So the batch records what was done to it, and does the same to the pseudo-labels.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, override

import numpy as np
from detectron2.config import CfgNode, configurable
from detectron2.structures import Instances
from torch import Tensor

from cst_d2.data.dataset_mapper import Views, WeakStrongMapper
from cst_d2.data.images import to_tensor
from cst_d2.data.loader import MIXING, Batch, MicroBatches, map_labels
from cst_d2.data.splits import TrainingData
from cst_d2.data.transforms.affine import RandomAffine
from cst_d2.data.transforms.geometry import Warp
from cst_d2.data.transforms.mixing import Mix, MixUpCopyPaste
from cst_d2.media.images import resize
from cst_d2.structures.dataset import Sample

logger = logging.getLogger(__name__)


@dataclass
class ZoomedViews(Views):
    """The views of an unlabelled image, with the `warp` that leads from its weak view to its strong one."""

    warp: Warp


class ExtendedMapper(WeakStrongMapper):
    """A `WeakStrongMapper` that also transforms each image affinely, and zooms and crops each view of a student."""

    @configurable
    def __init__(self, *, affine: RandomAffine, zoom: Sequence[float], **settings: Any) -> None:
        """
        Args:
            affine: Is applied once to each image, before its views are made.
            zoom: The least and the most zoom of a view. At (1, 1) both views keep the same geometry.
            settings: The arguments of `WeakStrongMapper`.
        """
        super().__init__(**settings)
        self.affine = affine
        self.zoom = tuple(zoom)
        self.max_zoom = zoom[1]

    @classmethod
    @override
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {"affine": RandomAffine.from_config(cfg), "zoom": cfg.INPUT.ZOOM}

    @override
    def read(self, sample: Sample, rng: np.random.Generator, *, flip: bool = True) -> tuple[np.ndarray, Instances]:
        image, labels = super().read(sample, rng, flip=flip)
        return self.affine(image, labels, rng)

    @override
    def labeled(self, sample: Sample, rng: np.random.Generator) -> Views:
        """Makes the two views of a labelled image, each with its own zoom, crop and flip."""
        if self.zoom == (1, 1):
            return super().labeled(sample, rng)
        image, labels = self.read(sample, rng)
        weak_warp = self._draw_warp(labels, rng)
        strong_warp = self._draw_warp(labels, rng)
        weak = to_tensor(weak_warp.image(image), self.image_format)
        strong = to_tensor(self.strong(strong_warp.image(image), rng), self.image_format)
        return Views(weak, strong, weak_warp.instances(labels), strong_warp.instances(labels))

    @override
    def unlabeled(self, sample: Sample, rng: np.random.Generator) -> Views:
        """Makes the two views of an unlabelled image. The teachers get it whole and at its usual size."""
        if self.zoom == (1, 1):
            return super().unlabeled(sample, rng)
        image, labels = self.read(sample, rng)
        warp = self._draw_warp(labels, rng)
        weak = to_tensor(resize(image, *labels.image_size, exact=False), self.image_format)
        strong = to_tensor(self.strong(warp.image(image), rng), self.image_format)
        return ZoomedViews(weak, strong, labels, labels, warp)

    def _draw_warp(self, labels: Instances, rng: np.random.Generator) -> Warp:
        return Warp.draw(labels.image_size, self.zoom, self.draw_flip(rng), rng)


@dataclass
class ExtendedBatch(Batch):
    """A micro-batch whose unlabelled strong views have been zoomed or mixed.

    Attributes:
        warps: For each unlabelled image, from its weak view to its strong one. It is empty if nothing is zoomed.
        mixes: What each strong view was then made of. It is empty if nothing is mixed.
    """

    warps: list[Warp] = field(default_factory=list)
    mixes: list[Mix] = field(default_factory=list)

    @property
    @override
    def has_pasted_objects(self) -> bool:
        return bool(self.mixes)

    @override
    def strong_labels(self, labels: list[Instances], *, loose: bool) -> list[Instances]:
        if self.warps:
            labels = [warp.instances(image_labels) for warp, image_labels in zip(self.warps, labels, strict=True)]
        if self.mixes:
            labels = [mix.labels(labels, loose=loose) for mix in self.mixes]
        return labels

    @override
    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        mixes = [Mix(mix.sources, function(mix.patches), map_labels(mix.pasted, function)) for mix in self.mixes]
        return replace(super().map_tensors(function), mixes=mixes)


class ExtendedMicroBatches(MicroBatches):
    """`MicroBatches` whose items are `ExtendedBatch`es: they keep the mapper's warps, and mix the strong views."""

    def __init__(self, cfg: CfgNode, data: TrainingData, processes: int, mapper: WeakStrongMapper) -> None:
        super().__init__(cfg, data, processes, mapper)
        self._blend_prob: float = cfg.INPUT.BLEND_PROB
        self._pasted_objects: int = cfg.INPUT.PASTED_OBJECTS
        if self._blend_prob and self._burn_in < self._steps and self._unlabeled.batch < 2 * self.per_step:
            logger.warning("INPUT.BLEND_PROB blends within a micro-batch, but some hold a single unlabelled image.")

    @override
    def collate(self, step: int, number: int, labeled: list[Views], unlabeled: list[Views]) -> ExtendedBatch:
        fields = vars(super().collate(step, number, labeled, unlabeled))
        batch = ExtendedBatch(**fields, warps=[views.warp for views in unlabeled if isinstance(views, ZoomedViews)])
        if unlabeled and (self._blend_prob or self._pasted_objects):
            rng = np.random.default_rng([self._seed, MIXING, step, number])
            mix = MixUpCopyPaste(fields["labeled"], batch.targets, self._blend_prob, self._pasted_objects, rng)
            batch.strong, batch.mixes = mix(fields["strong"])
        return batch
