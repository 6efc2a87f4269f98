"""One quick pass of the default detector over an image, which gives both its patches and the run's doubts."""

import copy
import math
from typing import Any

import numpy as np
import torch
from timm.models.vision_transformer import Block
from torch import Tensor
from torch.nn import functional as F

from cst_d2.data.images import to_tensor
from cst_d2.inference.encoding import Encoder
from cst_d2.inference.run import Trained, TrainedEnsemble, TrainedRun
from cst_d2.media.images import resize
from cst_d2.modeling.backbone.frozen_vit import FrozenViTPyramid
from cst_d2.modeling.detector import Detector
from cst_d2.structures.detections import Detections
from cst_d2.structures.features import Features
from cst_d2.suggesting.doubt import DoubtMeter, class_amounts
from cst_d2.suggesting.patches import Patches, class_attention, patch_grid
from cst_d2.tiling.geometry import Tiling
from cst_d2.utils.devices import to_device

_TOKEN_STRIDE = 16
_LEAST_ZOOM = 0.7  # of the test size. Training shows the detector objects that are this much smaller


class Glance:
    """Runs a run's better teacher at a reduced size and without its refiner, and reads the patches off its encoder.

    Args:
        run: One whose backbone is a frozen ViT of timm's plain kind; see `of_run`.

    Attributes:
        weakness: The (C,) `class_weakness` of that teacher.
    """

    def __init__(self, run: TrainedRun) -> None:
        self._run = copy.copy(run)  # the caller's keeps its network and thresholds
        self._run.choose(run.best_single if len(run.detectors) > 1 else run.network)
        (self._teacher,) = self._run.detectors
        self._last_attention: Any = _vit_blocks(self._teacher)[-1].attn
        self._encoder = Encoder(
            self._teacher.device, amp=run.cfg.TEST.AMP, eight_bits=run.cfg.MODEL.BACKBONE.EIGHT_BITS
        )
        self._tiling = Tiling.from_config(run.cfg)
        self._doubt_meter = DoubtMeter(self._run)  # for images that must be searched in tiles
        self.weakness = self._doubt_meter.weakness

    @classmethod
    def of_run(cls, run: Trained) -> Glance | None:
        """Returns the glance of a run, or of an ensemble's first member that can give one; None if there is none."""
        members = run.members.values() if isinstance(run, TrainedEnsemble) else [run]
        for member in members:
            if isinstance(member, TrainedRun) and _vit_blocks(member.teachers[0]):
                return cls(member)
        return None

    @torch.no_grad()
    def __call__(self, image: np.ndarray) -> tuple[Patches, np.ndarray]:
        """Returns the patches and the (C,) `class_amounts` of an (H, W, 3) RGB image."""
        cfg = self._run.cfg
        pixels = to_tensor(resize(image, *self._input_size(image)), cfg.INPUT.FORMAT)
        projections: list[Tensor] = []
        with self._last_attention.qkv.register_forward_hook(lambda _layer, _inputs, qkv: projections.append(qkv)):
            stem = self._encoder(self._teacher, [to_device(pixels, cfg.MODEL.DEVICE)])
        patches = self._patches(stem.maps["tokens"][0], projections[0], patch_grid(image))

        long_side = max(image.shape[:2])
        if self._tiling.sides(long_side) != [long_side]:
            return patches, self._doubt_meter(image)
        return patches, class_amounts(self._detect(stem), self._run.thresholds)

    def _input_size(self, image: np.ndarray) -> tuple[int, int]:
        """Returns a height and width that need no padding, and that give about as many tokens as `patch_grid` has."""
        height, width = self._tiling.input_size(*image.shape[:2])
        wanted_area = math.prod(patch_grid(image)) * _TOKEN_STRIDE**2
        zoom = min(max(math.sqrt(wanted_area / (height * width)), _LEAST_ZOOM), 1)
        multiple = self._teacher.backbone.size_divisibility
        return max(1, round(zoom * height / multiple)) * multiple, max(1, round(zoom * width / multiple)) * multiple

    def _patches(self, tokens: Tensor, qkv: Tensor, largest_grid: tuple[int, int]) -> Patches:
        """Turns the stem's (blocks · D, h, w) tokens and the last block's projections into patches."""
        rows, columns = tokens.shape[1:]
        last_tokens = tokens[-(qkv.shape[2] // 3) :]
        attention = class_attention(qkv, self._last_attention.num_heads, rows * columns).view(1, rows, columns)
        grid = min(rows, largest_grid[0]), min(columns, largest_grid[1])
        features = F.normalize(F.adaptive_avg_pool2d(last_tokens.cpu(), grid), dim=0)
        attention = F.adaptive_avg_pool2d(attention.cpu(), grid)[0]
        return Patches(features.permute(1, 2, 0).half().contiguous().numpy(), (attention / attention.sum()).numpy())

    def _detect(self, stem: Features) -> Detections:
        """Returns the detections that count as doubts. Only their scores and classes matter."""
        self._teacher.refining = False
        try:
            (instances,) = self._teacher.detect(self._teacher.features(stem), float(self._run.thresholds.min()) / 2)
        finally:
            self._teacher.refining = True
        instances = instances.to("cpu")
        return Detections(instances.pred_boxes.tensor.numpy(), instances.scores.numpy(), instances.pred_classes.numpy())


def _vit_blocks(detector: Detector) -> list[Block]:
    """Returns the blocks of a detector's frozen ViT; none if it has no such backbone, or no plain attention to read."""
    backbone = detector.backbone
    if not isinstance(backbone, FrozenViTPyramid):
        return []
    return [module for module in backbone.bottom_up.modules() if isinstance(module, Block)]
