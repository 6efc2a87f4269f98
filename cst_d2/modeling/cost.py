"""A detector's size and arithmetic, counted as in the egg paper's Table I."""

from typing import Any

import torch
from fvcore.nn import FlopCountAnalysis
from torch import Tensor, nn

from cst_d2.modeling.detector import Detector
from cst_d2.modeling.meta_arch.cascade import CascadeRCNN
from cst_d2.modeling.meta_arch.dense import DenseDetector

# The work is counted on a 25th of a 1280×800 image, of 1,000 boxes for each stage and of 100 masks.
_PARTS, _HEIGHT, _WIDTH, _BOXES, _MASKS = 25, 160, 256, 40, 4


def trainable_parameters(detector: Detector) -> int:
    return sum(parameter.numel() for parameter in detector.parameters() if parameter.requires_grad)


class _Workload(nn.Module):
    """Every layer once, on shapes that do not depend on the image's content."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor) -> list[Tensor]:
        net: Any = self.detector
        maps = self.detector.backbone(image)
        if isinstance(net, DenseDetector):
            return [part for name in net.in_features for part in net.head(maps[name], net.scales[0])]

        def pooled(count: int, pooler: Any) -> Tensor:
            return image.new_zeros(count, next(iter(maps.values())).shape[1], *pooler.output_size)

        rpn = net.proposal_generator
        logits, deltas = rpn.rpn_head([maps[name] for name in rpn.in_features])
        outputs = [*logits, *deltas]
        for stage in net.stages if isinstance(net, CascadeRCNN) else [net.roi_heads]:
            outputs += stage.box_predictor(stage.box_head(pooled(_BOXES, stage.box_pooler)))
        if isinstance(net, CascadeRCNN) and net.has_masks:
            outputs.append(net.mask_probabilities(pooled(_MASKS, net.mask_pooler), image.new_zeros(_MASKS).long()))
        return outputs


@torch.no_grad()
def gflops(detector: Detector) -> float:
    """Billions of multiply-accumulates. The paper's counter saw no deformable kernel, nor TOOD's two reductions."""
    count = FlopCountAnalysis(_Workload(detector).eval(), torch.zeros(1, 3, _HEIGHT, _WIDTH))
    by_module = count.unsupported_ops_warnings(False).uncalled_modules_warnings(False).by_module()
    unseen = sum(flops for name, flops in by_module.items() if name.endswith("_task.reduction"))
    return _PARTS * (count.total() - unseen) / 1e9
