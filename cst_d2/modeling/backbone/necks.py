"""Necks, which turn the outputs of a body into a feature pyramid. Its level `pN` has the stride 2ᴺ."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from detectron2.layers import Conv2d
from detectron2.modeling import FPN, Backbone
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.backbone.body import Body
from cst_d2.modeling.kernels.folding import folding

_HRFPN_LEVELS = 5


class Neck(Backbone):
    """A neck on top of a `Body`, which together make a `SplitBackbone` whose frozen part is the body's.

    A subclass's `forward` must hand its input to the body as it is, since that may be images or frozen maps.
    """

    bottom_up: Body

    @property
    def size_divisibility(self) -> int:
        """The number of which an input's height and width must be multiples."""
        return 32

    def frozen_modules(self) -> list[nn.Module]:
        """Returns the body's frozen layers."""
        return self.bottom_up.frozen_modules()

    def forward_frozen(self, images: Tensor) -> dict[str, Tensor]:
        """Runs the body's frozen layers on (N, 3, H, W) images."""
        return self.bottom_up.forward_frozen(images)

    def forward_trained(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        """Runs the rest of the body and the neck on the result of `forward_frozen`, and returns the pyramid."""
        neck_layers = [layer for layer in self.children() if layer is not self.bottom_up]
        device = next(iter(maps.values())).device
        with folding(neck_layers, device):
            return self(maps)

    def _declare_levels(self, levels: Iterable[int], channels: int) -> None:
        """Sets the attributes from which Detectron2's `Backbone` makes `output_shape`."""
        self._out_feature_strides = {f"p{level}": 2**level for level in levels}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, channels)


class SplitFPN(FPN, Neck):
    """Detectron2's FPN, with a declared frozen part."""


class TwoMoreLevels(nn.Module):
    """A top block for an FPN that makes P6 and P7 from P5. Detectron2's starts from res5, and has a ReLU in between."""

    num_levels = 2
    in_feature = "p5"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.p6 = _conv(channels, channels, 3, stride=2)
        self.p7 = _conv(channels, channels, 3, stride=2)

    def forward(self, p5: Tensor) -> list[Tensor]:
        """Returns P6 and P7."""
        p6 = self.p6(p5)
        return [p6, self.p7(p6)]


class SimplePyramid(Neck):
    """ViTDet's neck (Li et al., 2022), for a body with one output: each level is that map, resampled and convolved.

    Args:
        bottom_up: The body.
        levels: The numbers of the levels to make, from fine to coarse.
        channels: The channels of each level.
        top_block: Adds coarser levels, as in an FPN.
    """

    def __init__(self, bottom_up: Body, levels: Sequence[int], channels: int, top_block: Any) -> None:
        super().__init__()
        self.bottom_up = bottom_up
        self.top_block = top_block
        (shape,) = bottom_up.output_shape().values()
        self.levels = nn.ModuleList()
        for level in levels:
            layers: list[nn.Module] = []
            if 2**level > shape.stride:
                layers.append(nn.AvgPool2d(2**level // shape.stride))
            width = shape.channels
            for _ in range(level_of(shape.stride) - level):
                layers += [nn.ConvTranspose2d(width, width // 2, 2, stride=2), nn.GELU()]
                width //= 2
            layers += [_conv(width, channels, 1), nn.GroupNorm(1, channels), _conv(channels, channels, 3)]
            self.levels.append(nn.Sequential(*layers))
        top_levels = range(levels[-1] + 1, levels[-1] + 1 + top_block.num_levels)
        self._declare_levels([*levels, *top_levels], channels)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Returns the pyramid, from whatever the body takes."""
        (tokens,) = self.bottom_up(x).values()
        pyramid = [make_level(tokens) for make_level in self.levels]
        pyramid += self.top_block(pyramid[-1])
        return dict(zip(self._out_features, pyramid, strict=True))


class HRFPN(Neck):
    """HRNet's neck: the body's maps are enlarged to the finest one's size, reduced to one, and pooled to five levels.

    Args:
        bottom_up: The body.
        in_features: The names of those of its outputs that are read, from fine to coarse.
        channels: The channels of each level.
        rounds_up: Whether an odd map's last row or column is kept when it is pooled. mmdetection drops it.
    """

    def __init__(self, bottom_up: Body, in_features: Sequence[str], channels: int, *, rounds_up: bool = True) -> None:
        super().__init__()
        self.rounds_up = rounds_up
        self.bottom_up = bottom_up
        self.in_features = list(in_features)
        shapes = [bottom_up.output_shape()[name] for name in in_features]
        self._zooms = [shape.stride // shapes[0].stride for shape in shapes]
        self.reduce = _conv(sum(shape.channels for shape in shapes), channels, 1)
        self.outputs = nn.ModuleList(_conv(channels, channels, 3) for _ in range(_HRFPN_LEVELS))
        finest_level = level_of(shapes[0].stride)
        self._declare_levels(range(finest_level, finest_level + _HRFPN_LEVELS), channels)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Returns the pyramid, from whatever the body takes."""
        maps = self.bottom_up(x)
        enlarged = [
            F.interpolate(maps[name], scale_factor=zoom, mode="bilinear") if zoom > 1 else maps[name]
            for name, zoom in zip(self.in_features, self._zooms, strict=True)
        ]
        level = self.reduce(torch.cat(enlarged, dim=1))
        pyramid: dict[str, Tensor] = {}
        for name, output_conv in zip(self._out_features, self.outputs, strict=True):
            if pyramid:
                level = self._halve(level)
            pyramid[name] = output_conv(level)
        return pyramid

    def _halve(self, level: Tensor) -> Tensor:
        """Pools an (N, C, H, W) map to half its size, but to at least one cell."""
        pooled = F.avg_pool2d(level, 2, ceil_mode=True)
        if self.rounds_up:
            return pooled
        height, width = (side // 2 + (side == 1) for side in level.shape[2:])  # a trace would freeze `max`
        return pooled[:, :, :height, :width]


def level_of(stride: int) -> int:
    """Returns the number of the level whose stride is nearest to `stride`, such as 4 for both 14 and 16."""
    return round(math.log2(stride))


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> Conv2d:
    """Returns a convolution that is initialised as those of Detectron2's FPN are."""
    conv = Conv2d(inputs, outputs, kernel, stride, kernel // 2)
    c2_xavier_fill(conv)
    return conv
