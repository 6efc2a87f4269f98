"""Backbones made of a body (MODEL.BACKBONE.BODY) and a neck that turns its outputs into a feature pyramid."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone, build_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.backbone.body import Body, build_resnet_body
from cst_d2.modeling.kernels.folding import folding
from cst_d2.utils.errors import UserError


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


class _Neck(Backbone):
    """Makes a neck a `SplitBackbone`. Its `forward` must hand its input to the body, which takes images or maps."""

    bottom_up: Body

    @property
    def size_divisibility(self) -> int:
        return 32

    def frozen_modules(self) -> list[nn.Module]:
        return self.bottom_up.frozen_modules()

    def forward_frozen(self, images: Tensor) -> dict[str, Tensor]:
        return self.bottom_up.forward_frozen(images)

    def forward_trained(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        neck = [each for each in self.children() if each is not self.bottom_up]
        with folding(neck, next(iter(maps.values())).device):
            return self(maps)


class _FPN(FPN, _Neck):
    """Detectron2's FPN."""


class SimplePyramid(_Neck):
    """ViTDet's neck (Li et al., 2022) for a body with one output: each level is that map, resampled and convolved."""

    def __init__(self, bottom_up: Body, levels: Sequence[int], channels: int, top_block: Any) -> None:
        """Level n has the stride 2ⁿ. `top_block` adds coarser levels, as in an FPN."""
        super().__init__()
        self.bottom_up, self.top_block = bottom_up, top_block
        (shape,) = bottom_up.output_shape().values()
        self.levels = nn.ModuleList()
        for level in levels:
            layers: list[nn.Module] = [nn.AvgPool2d(2**level // shape.stride)] if 2**level > shape.stride else []
            width = shape.channels
            for _ in range(shape.stride.bit_length() - 1 - level):
                layers += [nn.ConvTranspose2d(width, width // 2, 2, stride=2), nn.GELU()]
                width //= 2
            layers += [_conv(width, channels, 1), nn.GroupNorm(1, channels), _conv(channels, channels, 3)]
            self.levels.append(nn.Sequential(*layers))
        all_levels = [*levels, *range(levels[-1] + 1, levels[-1] + 1 + top_block.num_levels)]
        self._out_feature_strides = {f"p{level}": 2**level for level in all_levels}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, channels)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        (tokens,) = self.bottom_up(x).values()
        levels = [level(tokens) for level in self.levels]
        return dict(zip(self._out_features, levels + self.top_block(levels[-1]), strict=True))


class HRFPN(_Neck):
    """All of the body's maps at the finest one's size, reduced to one, and then pooled into five levels."""

    def __init__(self, bottom_up: Body, in_features: Sequence[str], channels: int) -> None:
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


def _train_affine(body: Body) -> None:
    """Lets the scale and shift of the batch norms outside the frozen part train. Their statistics stay fixed."""
    fixed = {module for stage in body.frozen_modules() for module in stage.modules()}
    for norm in body.modules():
        if isinstance(norm, FrozenBatchNorm2d) and norm not in fixed:
            norm.weight, norm.bias = nn.Parameter(norm.weight), nn.Parameter(norm.bias)


@BACKBONE_REGISTRY.register()
def build_pyramid(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    settings, fpn = cfg.MODEL.BACKBONE, cfg.MODEL.FPN
    if settings.BODY == "resnet":
        body = build_resnet_body(cfg, input_shape)
    else:
        from cst_d2.modeling.backbone.timm_body import build_timm_body  # timm takes seconds to import

        body = build_timm_body(settings.BODY, settings.FREEZE_AT)
    if settings.TRAIN_NORM_AFFINE:
        _train_affine(body)
    outputs = list(body.output_shape())
    plain_vit = settings.BODY != "resnet" and len(outputs) == 1 and settings.NECK != "hrfpn"
    if not plain_vit and not set(fpn.IN_FEATURES) <= set(outputs):
        raise UserError(
            f"The {settings.NECK} neck reads MODEL.FPN.IN_FEATURES {list(fpn.IN_FEATURES)}, "
            f"but the body {settings.BODY} gives {outputs}."
        )
    if settings.NECK == "hrfpn":
        return HRFPN(body, fpn.IN_FEATURES, fpn.OUT_CHANNELS)
    top = _TwoMoreLevels(fpn.OUT_CHANNELS) if settings.NECK == "fpn_p7" else LastLevelMaxPool()
    if plain_vit:
        return SimplePyramid(body, [int(name[-1]) for name in fpn.IN_FEATURES], fpn.OUT_CHANNELS, top)
    return _FPN(body, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, top, fpn.FUSE_TYPE)


def build_split_backbone(cfg: CfgNode) -> Backbone:
    """Detectron2's `build_backbone`, but its ResNet-FPN comes as the same network with a declared frozen part."""
    if cfg.MODEL.BACKBONE.NAME == "build_resnet_fpn_backbone":
        return build_pyramid(cfg, ShapeSpec(channels=len(cfg.MODEL.PIXEL_MEAN)))
    return build_backbone(cfg)
