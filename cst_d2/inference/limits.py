"""Caps on proposals and detections: set from the labels for training, and raised for an image that is crowded.

docs/large-images.md has the measurement that compares raised caps with fixed ones.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch import Tensor, nn

from cst_d2.modeling.meta_arch.dense import DenseDetector

DEFAULT_CROWDED_SCORE = 0.3
_STANDARD_CAP = 100  # Detectron2's and COCO's number of detections

# How much of each cap one object takes. Up to 13 cells of a dense detector find the same object.
_DETECTIONS_PER_OBJECT, _ANCHORS_PER_OBJECT, _PROPOSALS_PER_OBJECT, _CELLS_PER_OBJECT = 1.5, 10, 4, 15
# The raised caps have room for one object in so many pixels at the test size, within these bounds.
_PIXELS_PER_OBJECT, _FEWEST_OBJECTS, _MOST_OBJECTS = 100, 500, 2500


class Caps(NamedTuple):
    """The most boxes that one image may give at each stage of detection."""

    detections: int
    anchors: int  # on each level, before the RPN's NMS
    proposals: int
    cells: int  # on each level of a dense detector, before NMS

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Caps:
        """Returns the caps that a config sets for testing."""
        return cls(
            detections=cfg.TEST.DETECTIONS_PER_IMAGE,
            anchors=cfg.MODEL.RPN.PRE_NMS_TOPK_TEST,
            proposals=cfg.MODEL.RPN.POST_NMS_TOPK_TEST,
            cells=cfg.MODEL.DENSE.TOPK_PER_LEVEL,
        )

    def with_room(self, objects: int) -> Caps:
        """Returns these caps, raised where they would not let so many objects through."""
        detections = 50 * math.ceil(_DETECTIONS_PER_OBJECT * objects / 50)
        return Caps(
            detections=max(self.detections, detections),
            anchors=max(self.anchors, math.ceil(_ANCHORS_PER_OBJECT * objects)),
            proposals=max(self.proposals, math.ceil(_PROPOSALS_PER_OBJECT * objects)),
            cells=max(self.cells, math.ceil(_CELLS_PER_OBJECT * objects)),
        )

    def room(self, detector: nn.Module) -> int:
        """Returns how many objects `detector` can surely find within these caps."""
        if isinstance(detector, DenseDetector):
            candidates = self.cells / _CELLS_PER_OBJECT
        else:
            candidates = min(self.anchors / _ANCHORS_PER_OBJECT, self.proposals / _PROPOSALS_PER_OBJECT)
        return int(min(self.detections / _DETECTIONS_PER_OBJECT, candidates))

    def store(self, cfg: CfgNode) -> None:
        """Writes these caps into a config."""
        cfg.TEST.DETECTIONS_PER_IMAGE = self.detections
        cfg.MODEL.RPN.PRE_NMS_TOPK_TEST = self.anchors
        cfg.MODEL.RPN.POST_NMS_TOPK_TEST = self.proposals
        cfg.MODEL.DENSE.TOPK_PER_LEVEL = self.cells

    def apply(self, detector: nn.Module) -> None:
        """Makes a built detector keep to these caps."""
        for module in detector.modules():
            if isinstance(module, RPN):  # its caps are keyed by `training`
                module.pre_nms_topk[False] = self.anchors
                module.post_nms_topk[False] = self.proposals
            elif isinstance(module, FastRCNNOutputLayers):
                module.test_topk_per_image = self.detections
            elif isinstance(module, DenseDetector):
                module.most_detections = self.detections
                module.per_level = self.cells


def make_room(cfg: CfgNode, most_objects: int) -> None:
    """Fits a config's caps to images with `most_objects` objects, and lets them be raised for more crowded images."""
    Caps.from_config(cfg).with_room(most_objects).store(cfg)
    rpn = cfg.MODEL.RPN
    rpn.PRE_NMS_TOPK_TRAIN = max(rpn.PRE_NMS_TOPK_TRAIN, math.ceil(_ANCHORS_PER_OBJECT * most_objects))
    rpn.POST_NMS_TOPK_TRAIN = max(rpn.POST_NMS_TOPK_TRAIN, math.ceil(_PROPOSALS_PER_OBJECT * most_objects))
    cfg.TEST.CROWDED_SCORE = cfg.TEST.CROWDED_SCORE or DEFAULT_CROWDED_SCORE


def asks_for_box_count(cfg: CfgNode) -> bool:
    """Says whether the caps are a number of boxes that the user wants: below 100, or above without a score floor."""
    caps = Caps.from_config(cfg)
    if min(caps.detections, caps.proposals) < _STANDARD_CAP:
        return True
    return caps.detections > _STANDARD_CAP and not cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST


@dataclass(frozen=True)
class Crowding:
    """Decides when to detect a second time with higher caps, and whether to keep that result.

    An image is crowded if it has more confident detections than the usual caps have room for. The second result is
    kept if it has more of them than the first. So ordinary images cost no more time, and keep their detections.

    The methods take (N,) scores, best first. They answer with tensors, so that they can be traced for ONNX.
    """

    usual: Caps
    raised: Caps
    score: float  # a detection is confident from this score, or from half of the image's best if that is lower

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Crowding | None:
        """Returns a config's rule for crowded images, or None if its caps are fixed."""
        if not cfg.TEST.CROWDED_SCORE or asks_for_box_count(cfg):
            return None
        long_side = cfg.INPUT.MAX_SIZE_TEST
        short_side = min(cfg.INPUT.MIN_SIZE_TEST or long_side, long_side)
        objects = short_side * long_side // _PIXELS_PER_OBJECT
        objects = min(max(_FEWEST_OBJECTS, objects), _MOST_OBJECTS)
        usual = Caps.from_config(cfg)
        return cls(usual, usual.with_room(objects), cfg.TEST.CROWDED_SCORE)

    def is_crowded(self, detector: nn.Module, scores: Tensor) -> Tensor:
        """Says whether more of an image's `scores` are confident than the usual caps have room for."""
        return (scores >= self._confident_score(scores)).sum() > self.usual.room(detector)

    def finds_more(self, first: Tensor, second: Tensor) -> Tensor:
        """Says whether the `second` scores of an image hold more confident ones than the `first`."""
        confident_score = self._confident_score(first)
        return (second >= confident_score).sum() > (first >= confident_score).sum()

    def _confident_score(self, scores: Tensor) -> Tensor:
        best_score = torch.cat([scores, scores.new_zeros(1)])[0]  # 0 if there is none
        return (best_score / 2).clamp(max=self.score)

    @contextmanager
    def raising(self, detector: nn.Module) -> Iterator[None]:
        """Gives `detector` the raised caps for a while. A teacher in training needs its usual ones back."""
        self.raised.apply(detector)
        try:
            yield
        finally:
            self.usual.apply(detector)
