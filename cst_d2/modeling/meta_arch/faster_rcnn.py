"""Faster R-CNN, the paper's detector, behind the `Detector` interface."""

from typing import override

from detectron2.config import CfgNode
from detectron2.modeling import build_proposal_generator, build_roi_heads
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.modeling.detector import DETECTOR_REGISTRY, Detector
from cst_d2.modeling.proposal_generator.rpn import SampledRPN
from cst_d2.modeling.roi_heads.roi_heads import WeightedROIHeads
from cst_d2.modeling.targets import Targets
from cst_d2.structures.features import Features
from cst_d2.utils.errors import UserError


@DETECTOR_REGISTRY.register()
class FasterRCNN(Detector):
    """Detectron2's `GeneralizedRCNN` with `SampledRPN` and `WeightedROIHeads`, cut into the steps of a `Detector`.

    It has the same state dict, and calls the heads in the same way. Where that model passes them its `ImageList`, this
    one passes its `Features`, of which they need only the image sizes.
    """

    class_layers = ("roi_heads.box_predictor.",)

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        proposal_generator = build_proposal_generator(cfg, self.backbone.output_shape())
        roi_heads = build_roi_heads(cfg, self.backbone.output_shape())
        if not (isinstance(proposal_generator, SampledRPN) and isinstance(roi_heads, WeightedROIHeads)):
            raise UserError(
                "FasterRCNN needs MODEL.PROPOSAL_GENERATOR.NAME SampledRPN and MODEL.ROI_HEADS.NAME WeightedROIHeads, "
                "which take the same weights as RPN and StandardROIHeads."
            )
        self.proposal_generator = proposal_generator
        self.roi_heads = roi_heads

    @override
    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        proposals, proposal_losses = self.proposal_generator(features, features.maps, targets)
        _, detector_losses = self.roi_heads(features, features.maps, proposals, targets)
        return proposal_losses | detector_losses

    @override
    def detect(self, features: Features, min_score: float | None = None) -> list[Instances]:
        proposals, _ = self.proposal_generator(features, features.maps)
        detections, _ = self.roi_heads(features, features.maps, proposals, min_score=min_score)
        return detections

    @override
    def classify(self, features: Features, boxes: list[Boxes]) -> Tensor:
        return self.roi_heads.classify(features, [image_boxes.tensor for image_boxes in boxes])

    @override
    def embed(self, features: Features, boxes: list[Boxes]) -> Tensor:
        return self.roi_heads.embed(features, [image_boxes.tensor for image_boxes in boxes])

    @override
    def run_heads(self, features: Features, boxes: int, masks: int) -> list[Tensor]:
        return self.proposal_generator.run_head(features) + self.roi_heads.run_head(features, boxes)
