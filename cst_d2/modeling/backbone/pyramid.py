"""A body under a neck, as the config names them."""

from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn
from torch.nn import functional as F


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> Conv2d:
    c2_xavier_fill(conv := Conv2d(inputs, outputs, kernel, stride, kernel // 2))
    return conv


class _TwoMoreLevels(nn.Module):
    """P6 and P7 from P5. Detectron2's own start from res5, and have a ReLU between them."""

    num_levels, in_feature = 2, "p5"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.p6, self.p7 = _conv(channels, channels, 3, 2), _conv(channels, channels, 3, 2)

    def forward(self, p5: Tensor) -> list[Tensor]:
        p6 = self.p6(p5)
        return [p6, self.p7(p6)]


class HRFPN(Backbone):
    """All of the body's maps at the finest one's size, reduced to one, and then pooled into five levels."""

    def __init__(self, bottom_up: Backbone, in_features: Sequence[str], channels: int) -> None:
        super().__init__()
        self.bottom_up, self.in_features = bottom_up, list(in_features)
        shapes = [bottom_up.output_shape()[name] for name in in_features]
        self._zooms = [shape.stride // shapes[0].stride for shape in shapes]
        self.reduce = _conv(sum(shape.channels for shape in shapes), channels, 1)
        self.outputs = nn.ModuleList(_conv(channels, channels, 3) for _ in range(5))
        first = shapes[0].stride.bit_length() - 1
        self._out_feature_strides = {f"p{level}": 2**level for level in range(first, first + 5)}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, channels)

    @property
    def size_divisibility(self) -> int:
        return 32

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = self.bottom_up(x)
        enlarged = [
            F.interpolate(maps[name], scale_factor=zoom, mode="bilinear") if zoom > 1 else maps[name]
            for name, zoom in zip(self.in_features, self._zooms, strict=True)
        ]
        level = self.reduce(torch.cat(enlarged, dim=1))
        levels: dict[str, Tensor] = {}
        for name, conv in zip(self._out_features, self.outputs, strict=True):
            if levels:  # rounding up, so that a small image keeps a cell at every level
                level = F.avg_pool2d(level, 2, ceil_mode=True)
            levels[name] = conv(level)
        return levels


def _train_affine(body: nn.Module, frozen: Sequence[nn.Module]) -> None:
    """Let the scale and shift of the batch norms outside `frozen` train. Their statistics stay fixed."""
    fixed = {module for stage in frozen for module in stage.modules()}
    for norm in body.modules():
        if isinstance(norm, FrozenBatchNorm2d) and norm not in fixed:
            norm.weight, norm.bias = nn.Parameter(norm.weight), nn.Parameter(norm.bias)


@BACKBONE_REGISTRY.register()
def build_pyramid(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    settings, fpn = cfg.MODEL.BACKBONE, cfg.MODEL.FPN
    if settings.BODY == "resnet":
        body = build_resnet_backbone(cfg, input_shape)
        frozen = [body.stem, *body.stages][: settings.FREEZE_AT]
    else:
        from cst_d2.modeling.backbone.hrnet import build_hrnet  # timm takes seconds to import

        body, frozen = build_hrnet(settings.BODY), []
    if settings.TRAIN_NORM_AFFINE:
        _train_affine(body, frozen)
    if settings.NECK == "hrfpn":
        return HRFPN(body, fpn.IN_FEATURES, fpn.OUT_CHANNELS)
    top = _TwoMoreLevels(fpn.OUT_CHANNELS) if settings.NECK == "fpn_p7" else LastLevelMaxPool()
    return FPN(body, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, top, fpn.FUSE_TYPE)
