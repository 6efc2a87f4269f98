"""Faster R-CNN behind the detector interface."""

from detectron2.config import CfgNode
from detectron2.modeling import build_proposal_generator, build_roi_heads
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.modeling.detector import DETECTOR_REGISTRY, Detector, Features, Targets
from cst_d2.modeling.proposal_generator.rpn import SampledRPN
from cst_d2.modeling.roi_heads.roi_heads import WeightedROIHeads
from cst_d2.utils.errors import UserError


@DETECTOR_REGISTRY.register()
class FasterRCNN(Detector):
    """Its state dict is that of a stock `GeneralizedRCNN`."""

    class_layers = ("roi_heads.box_predictor.",)

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        rpn = build_proposal_generator(cfg, self.backbone.output_shape())
        roi_heads = build_roi_heads(cfg, self.backbone.output_shape())
        if not (isinstance(rpn, SampledRPN) and isinstance(roi_heads, WeightedROIHeads)):
            raise UserError(
                "FasterRCNN needs MODEL.PROPOSAL_GENERATOR.NAME SampledRPN and MODEL.ROI_HEADS.NAME WeightedROIHeads, "
                "which take the same weights as RPN and StandardROIHeads."
            )
        self.proposal_generator, self.roi_heads = rpn, roi_heads

    def detect(self, features: Features, min_score: float | None = None) -> list[Instances]:
        proposals, _ = self.proposal_generator.propose(features)
        return self.roi_heads.detect(features, proposals, min_score)

    def classify(self, features: Features, boxes: list[Boxes]) -> Tensor:
        return self.roi_heads.classify(features, [image_boxes.tensor for image_boxes in boxes])

    def embed(self, features: Features, boxes: list[Boxes]) -> Tensor:
        return self.roi_heads.embed(features, [image_boxes.tensor for image_boxes in boxes])

    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        return self.proposal_generator.run_head(features) + self.roi_heads.run_head(features, boxes)

    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        proposals, losses = self.proposal_generator.propose(features, targets)
        return losses | self.roi_heads.losses(features, proposals, targets)
