"""Caps on proposals and detections: set from the labels for training, and raised for an image that is crowded."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch import Tensor, nn

from cst_d2.modeling.meta_arch.dense import DenseDetector

_CROWDED_SCORE = 0.3
_RELIABLE_F1 = 0.5
_PER_OBJECT = (1.5, 10, 4, 15)  # of each of the `Caps`; up to 13 cells of a dense detector find one object
_PIXELS_PER_OBJECT, _FEWEST_OBJECTS, _MOST_OBJECTS = 100, 500, 2500  # the raised caps have room for so many


class Caps(NamedTuple):
    """The most that one image may give at each stage of detection."""

    detections: int
    anchors: int  # on each level, before the RPN's NMS
    proposals: int
    cells: int  # on each level of a dense detector, before NMS

    @classmethod
    def of(cls, cfg: CfgNode) -> Caps:
        rpn, cells = cfg.MODEL.RPN, cfg.MODEL.DENSE.TOPK_PER_LEVEL
        return cls(cfg.TEST.DETECTIONS_PER_IMAGE, rpn.PRE_NMS_TOPK_TEST, rpn.POST_NMS_TOPK_TEST, cells)

    def with_room(self, objects: int) -> Caps:
        detections, *others = (math.ceil(factor * objects) for factor in _PER_OBJECT)
        return Caps(*map(max, self, (50 * math.ceil(detections / 50), *others), strict=False))

    def room(self, detector: nn.Module) -> int:
        """How many objects `detector` can surely find within these caps."""
        detections, anchors, proposals, cells = (cap / factor for cap, factor in zip(self, _PER_OBJECT, strict=True))
        return int(min(detections, cells if isinstance(detector, DenseDetector) else min(anchors, proposals)))

    def store(self, cfg: CfgNode) -> None:
        rpn = cfg.MODEL.RPN
        cfg.TEST.DETECTIONS_PER_IMAGE, rpn.PRE_NMS_TOPK_TEST, rpn.POST_NMS_TOPK_TEST = self[:3]
        cfg.MODEL.DENSE.TOPK_PER_LEVEL = self.cells

    def apply(self, detector: nn.Module) -> None:
        for module in detector.modules():
            if isinstance(module, RPN):
                module.pre_nms_topk[False], module.post_nms_topk[False] = self.anchors, self.proposals
            elif isinstance(module, FastRCNNOutputLayers):
                module.test_topk_per_image = self.detections
            elif isinstance(module, DenseDetector):
                module.most_detections, module.per_level = self.detections, self.cells


def make_room(cfg: CfgNode, most_objects: int) -> None:
    """Fit the caps of `cfg` to images with `most_objects` objects, and let validation raise them as `predict` does."""
    Caps.of(cfg).with_room(most_objects).store(cfg)
    rpn, training = cfg.MODEL.RPN, Caps(0, 0, 0, 0).with_room(most_objects)
    rpn.PRE_NMS_TOPK_TRAIN = max(rpn.PRE_NMS_TOPK_TRAIN, training.anchors)
    rpn.POST_NMS_TOPK_TRAIN = max(rpn.POST_NMS_TOPK_TRAIN, training.proposals)
    cfg.TEST.CROWDED_SCORE = cfg.TEST.CROWDED_SCORE or _CROWDED_SCORE


def crowded_score(cfg: CfgNode, teachers: Sequence[dict[str, Any]]) -> float:
    """TEST.CROWDED_SCORE for predicting with a run, given the validation figures of its `teachers`.

    It is at most their thresholds, so that no box that `predict` would keep is lost to a cap. But a run that is more
    often wrong than right fills any cap with guesses, so it detects exactly as it was validated.
    """
    if max((figures.get("F1", 1) for figures in teachers), default=1) < _RELIABLE_F1:
        return cfg.TEST.CROWDED_SCORE
    return min([cfg.TEST.CROWDED_SCORE or _CROWDED_SCORE, *(figures.get("threshold") or 1 for figures in teachers)])


@dataclass(frozen=True)
class Crowding:
    """When to detect a second time with higher caps, and whether to keep that result.

    An image is crowded if it has more confident detections than the usual caps have room for. The second result is
    kept if it has more of them than the first. So ordinary images cost no more time, and keep their detections.
    The methods take (N,) scores, best first, and can be traced for ONNX.
    """

    usual: Caps
    raised: Caps
    score: float  # a detection is confident from this score, or from half of the image's best if that is lower

    @classmethod
    def of(cls, cfg: CfgNode) -> Crowding | None:
        """None if the caps are fixed, or are the user's own number of boxes: below 100, or more without a floor."""
        usual, long = Caps.of(cfg), cfg.INPUT.MAX_SIZE_TEST
        without_floor = usual.detections > 100 and not cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        if min(usual.detections, usual.proposals) < 100 or without_floor or not cfg.TEST.CROWDED_SCORE:
            return None
        pixels = min(cfg.INPUT.MIN_SIZE_TEST or math.inf, long) * long
        objects = min(max(_FEWEST_OBJECTS, pixels // _PIXELS_PER_OBJECT), _MOST_OBJECTS)
        return cls(usual, usual.with_room(objects), cfg.TEST.CROWDED_SCORE)

    def confident(self, scores: Tensor, among: Tensor | None = None) -> Tensor:
        """How many of `scores`, or of `among`, reach the confident score, which follows from the best of `scores`."""
        least = (torch.cat([scores, scores.new_zeros(1)])[0] / 2).clamp(max=self.score)
        return ((scores if among is None else among) >= least).sum()

    def is_crowded(self, detector: nn.Module, scores: Tensor) -> Tensor:
        return self.confident(scores) > self.usual.room(detector)

    def finds_more(self, first: Tensor, second: Tensor) -> Tensor:
        return self.confident(first, second) > self.confident(first)

    @contextmanager
    def raising(self, detector: nn.Module) -> Iterator[None]:
        """The caps are put back, because a teacher in training goes on to make pseudo-labels with them."""
        self.raised.apply(detector)
        try:
            yield
        finally:
            self.usual.apply(detector)
