"""Maps an image to its weak and its strong view, as Unbiased Teacher's `DatasetMapperTwoCropSeparate` does.

The weak view is the image resized and perhaps flipped. The strong view is the weak one with its colours changed,
blurred and partly erased, so the two have the same boxes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.structures import Boxes, Instances

from cst_d2.data.dataset_dicts import sample_from_dict
from cst_d2.data.images import read_sample_image, to_tensor
from cst_d2.data.transforms.augment import StrongAugmentation
from cst_d2.data.transforms.geometry import X_AXIS, Y_AXIS, Warp, clip_labels, flip_image
from cst_d2.media.images import resize, scaled_size
from cst_d2.structures.dataset import Annotation, Sample, as_arrays
from cst_d2.utils.errors import UserError


@dataclass
class Views:
    """The two views of one image, each a (3, H, W) 8-bit tensor, and their `gt_boxes` and `gt_classes`."""

    weak: torch.Tensor
    strong: torch.Tensor
    weak_labels: Instances
    strong_labels: Instances


class ViewPair(NamedTuple):
    """The two views of one image, each a dict with `image` and `instances` that a Detectron2 model takes."""

    weak: dict[str, Any]
    strong: dict[str, Any]

    def __getitem__(self, key: Any) -> Any:
        """Also takes a key of the dicts, because Detectron2's loader groups its items by "width" and "height"."""
        return self.weak[key] if isinstance(key, str) else tuple.__getitem__(self, key)


def both_views(pairs: Sequence[ViewPair]) -> list[dict[str, Any]]:
    """Makes one batch of all weak and then all strong views. It is a `collate_fn` for Detectron2's loader."""
    return [pair.weak for pair in pairs] + [pair.strong for pair in pairs]


class WeakStrongMapper:
    """Maps a dataset dict to a weak and a strong one. `WeakStrongMapper(cfg)` builds it from a config.

    Detectron2's loader calls the mapper itself. This project's loader holds its images as `Sample`s and brings its own
    random generators, so it calls `labeled` and `unlabeled`, which do the work for both.
    """

    max_zoom = 1.0  # a subclass that enlarges its views raises this, so that images are decoded finely enough

    @configurable
    def __init__(
        self,
        *,
        short_sides: Sequence[int],
        longest_side: int,
        flip: str,
        strong: StrongAugmentation,
        image_format: str,
        mask_side: int = 0,
    ) -> None:
        """
        Args:
            short_sides: The lengths from which a view's short side is drawn.
            longest_side: The limit on its long side.
            flip: "none", "horizontal", "vertical" or "both". Each flip has the probability ½.
            strong: Makes the strong view from the weak one.
            image_format: The order of the channels, "RGB" or "BGR".
            mask_side: The side of the bitmap that holds an object's mask, or 0 for no masks.
        """
        self.short_sides = short_sides
        self.longest_side = longest_side
        self.flip = flip
        self.strong = strong
        self.image_format = image_format
        self.mask_side = mask_side

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Returns the constructor's arguments for a config."""
        short_sides = cfg.INPUT.MIN_SIZE_TRAIN
        if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range":
            short_sides = range(short_sides[0], short_sides[-1] + 1)
        predicted_mask_side = 2 * cfg.MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION
        return {
            "short_sides": short_sides,
            "longest_side": cfg.INPUT.MAX_SIZE_TRAIN,
            "flip": cfg.INPUT.RANDOM_FLIP,
            "strong": StrongAugmentation.from_config(cfg),
            "image_format": cfg.INPUT.FORMAT,
            "mask_side": 2 * predicted_mask_side if cfg.MODEL.MASK_ON else 0,
        }

    def __call__(self, dataset_dict: dict[str, Any]) -> ViewPair:
        """Maps one image in Detectron2's dataset format to its weak and its strong view.

        Args:
            dataset_dict: Has `file_name`, and `annotations` if the image is labelled. It is not changed.

        Returns:
            Two copies of the dict. In place of `annotations`, each has `image`, a (3, H, W) 8-bit tensor, and
            `instances`, with `gt_boxes` and `gt_classes`.
        """
        if self.mask_side:
            raise UserError("WeakStrongMapper gives Detectron2's own models boxes only. Set MODEL.MASK_ON False.")
        sample = sample_from_dict(dataset_dict, masks=False)
        rng = np.random.default_rng(np.random.randint(2**31))  # Detectron2 seeds NumPy anew in each worker
        views = self.labeled(sample, rng)
        record = {key: value for key, value in dataset_dict.items() if key != "annotations"}
        record |= {"height": sample.height, "width": sample.width}
        return ViewPair(
            weak=record | {"image": views.weak, "instances": views.weak_labels},
            strong=record | {"image": views.strong, "instances": views.strong_labels},
        )

    def labeled(self, sample: Sample, rng: np.random.Generator) -> Views:
        """Makes the two views of a labelled image. They share one `Instances`."""
        image, labels = self.read(sample, rng)
        weak = resize(image, *labels.image_size, exact=False)
        strong = self.strong(weak, rng)
        return Views(to_tensor(weak, self.image_format), to_tensor(strong, self.image_format), labels, labels)

    def unlabeled(self, sample: Sample, rng: np.random.Generator) -> Views:
        """Makes the two views of an unlabelled image: a weak one for the teachers and a strong one to learn from."""
        return self.labeled(sample, rng)

    def read(self, sample: Sample, rng: np.random.Generator, *, flip: bool = True) -> tuple[np.ndarray, Instances]:
        """Reads an image, and draws its size and, if `flip`, its flips.

        Returns:
            The flipped (H, W, 3) RGB image, and its labels at the drawn size. The image is not resized yet, so that
            each view resamples it only once.
        """
        short_side = self.short_sides[int(rng.integers(len(self.short_sides)))]
        size = scaled_size(sample.height, sample.width, short_side, self.longest_side)
        # Twice the pixels that a view needs, so that a photo is decoded fast and yet smoothed as at test time.
        image = read_sample_image(sample, at_least=math.ceil(2 * self.max_zoom * min(size)))
        flips = self.draw_flip(rng) if flip else ()
        if flip and self.flip == "both" and rng.random() < 0.5:
            flips += (Y_AXIS,)
        warp = Warp((sample.height, sample.width), size, (0, 0), size, flips)
        return flip_image(image, flips), self._labels(sample, warp)

    def draw_flip(self, rng: np.random.Generator) -> tuple[int, ...]:
        """Returns the axis to mirror, or none. The axis is x, unless only vertical flips are allowed."""
        if self.flip == "none" or rng.random() >= 0.5:
            return ()
        return (Y_AXIS,) if self.flip == "vertical" else (X_AXIS,)

    def _labels(self, sample: Sample, warp: Warp) -> Instances:
        """Returns the sample's objects after `warp`, without those whose boxes have no area in the image."""
        objects = [label for label in sample.objects if label.box[2] > label.box[0] and label.box[3] > label.box[1]]
        boxes, classes = map(torch.from_numpy, as_arrays(objects))
        labels = Instances(warp.size, gt_boxes=Boxes(warp.boxes(boxes).float()), gt_classes=classes)
        if self.mask_side:
            frames = boxes[:, [0, 1, 2, 1, 0, 3]].view(-1, 3, 2)  # the top left, top right and bottom left corners
            labels.gt_masks = self._bitmaps(objects, warp.source)
            labels.gt_frames = warp.points(frames).float()
        labels = clip_labels(labels)
        labels = labels[labels.gt_boxes.nonempty(1e-5)]
        if not labels.gt_ignore.any():  # the usual case, in which the heads can skip some work
            labels.remove("gt_ignore")
        return labels

    def _bitmaps(self, objects: Iterable[Annotation], image_size: tuple[int, int]) -> torch.Tensor:
        """Returns (N, S, S) booleans: the part of each mask under its own box. So hundreds take little memory."""
        side = self.mask_side
        no_mask = np.zeros((side, side), dtype=bool)
        bitmaps = [label.mask.crop(label.box, image_size, side) if label.mask else no_mask for label in objects]
        return torch.from_numpy(np.array(bitmaps, dtype=bool).reshape(-1, side, side))
