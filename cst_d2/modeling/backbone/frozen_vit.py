"""A whole frozen ViT for what objects are, beside a convolutional path for their edges and textures.

That path starts with the frozen first two stages of a ResNet-18. All that follows either is trained.
"""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.utils.errors import UserError

DETAIL = "backbone.detail."  # the prefix of the ResNet's keys
_IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_BLOCKS = 4  # evenly spaced blocks of the ViT, whose tokens are joined
_PROBE_GAIN = 0.15  # in effect, a factor on its learning rate
_TOKEN_DROPOUT = 0.15  # of the tokens' channels, the same ones for a whole micro-batch


class ChannelNorm(nn.LayerNorm):
    """Over the channels of each cell. With statistics over the map, all scores would sink as an image fills up."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # CUDA's would widen it to fp32
            weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
            return F.layer_norm(x.permute(0, 2, 3, 1), self.normalized_shape, weight, bias).permute(0, 3, 1, 2)


def conv_block(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2), ChannelNorm(outputs), nn.SiLU())


def _round_to_half(encoder: nn.Module, _: Any = None) -> None:
    """DINOv2 was trained in fp16, and a checkpoint stores such weights in half the space."""
    for weight in encoder.parameters():
        if weight.dim() > 1:
            weight.data.copy_(weight.half())


class _Detail(nn.Module):
    """Gives ResNet-18's res2 and res3 from images that are normalised for the ViT."""

    scale: Tensor
    shift: Tensor

    def __init__(self, resnet: nn.Module, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.model = resnet
        own_mean, own_std = torch.tensor(_IMAGENET)
        self.register_buffer("scale", (std / own_std).view(3, 1, 1), persistent=False)
        self.register_buffer("shift", ((mean - own_mean) / own_std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.model(images * self.scale + self.shift)


class FrozenViTPyramid(Backbone):
    """A `SplitBackbone` with the outputs p3, p4 and p5.

    Each has `width` channels, and then one for each class: a linear probe of the tokens, to be added to the class
    logits. From few labels it learns the classes far better than the layers behind the projection do.
    For a `BoxRefiner` it also gives `pixels`, `res2` and the projected `tokens`, of `fine_channels`.
    """

    def __init__(self, encoder: Any, detail: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.bottom_up, self.detail = encoder, detail
        _round_to_half(encoder)
        encoder.register_load_state_dict_post_hook(_round_to_half)
        (shape,) = encoder.output_shape().values()
        self.project = nn.Linear(_BLOCKS * shape.channels, 2 * width, bias=False)
        self.class_probe = nn.Linear(self.project.in_features, classes, bias=False)
        nn.init.zeros_(self.class_probe.weight)
        self.project_norm = nn.Sequential(ChannelNorm(2 * width), nn.SiLU())
        self.tokens_p3, self.tokens_p4 = nn.Conv2d(2 * width, 4 * width, 1), conv_block(2 * width, width)
        self.from_res2, self.from_res3 = conv_block(64, width, 2), conv_block(128, width, kernel=1)
        self.detail_p4 = conv_block(width, width, 2)
        self.p3, self.p4 = conv_block(width, width), conv_block(width, width)
        self.p5 = nn.Sequential(conv_block(width, width, 2), conv_block(width, width))
        self._out_feature_strides = {"p3": 8, "p4": 16, "p5": 32}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, width + classes)
        self.fine_channels = {"pixels": 3, "res2": 64, "tokens": 2 * width}

    @property
    def size_divisibility(self) -> int:
        return 32

    def frozen_modules(self) -> list[nn.Module]:
        return [self.bottom_up, self.detail]

    def forward_frozen(self, images: Tensor) -> dict[str, Tensor]:
        """`tokens` at the stride 16, `res3` at 8, `res2` at 4, and the `pixels` themselves."""
        res2, res3 = self.detail(images)
        return {"tokens": self.bottom_up.block_maps(images, _BLOCKS), "res3": res3, "res2": res2, "pixels": images}

    def forward_trained(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        weight = torch.cat([self.project.weight, _PROBE_GAIN * self.class_probe.weight])
        if self.training:  # dropping columns of the weight costs far less than dropping channels of the tokens
            weight = weight * F.dropout(torch.ones_like(weight[0]), _TOKEN_DROPOUT)
        projected = F.linear(maps["tokens"].permute(0, 2, 3, 1), weight).permute(0, 3, 1, 2)
        tokens, probe = projected.split([self.project.out_features, self.class_probe.out_features], dim=1)
        tokens, probe = self.project_norm(tokens), probe.contiguous(memory_format=torch.channels_last)
        detail = self.from_res2(maps["res2"]) + self.from_res3(maps["res3"])
        p4 = self.p4(self.tokens_p4(tokens) + self.detail_p4(detail))
        p5 = self.p5(p4)
        p4 = p4 + F.interpolate(p5, scale_factor=2.0)
        p3 = self.p3(detail + F.interpolate(p4, scale_factor=2.0) + F.pixel_shuffle(self.tokens_p3(tokens), 2))
        probes = F.interpolate(probe, scale_factor=2.0, mode="bilinear"), probe, F.avg_pool2d(probe, 2)
        levels = zip(self._out_features, (p3, p4, p5), probes, strict=True)
        pyramid = {name: torch.cat([level, own.to(level.dtype)], dim=1) for name, level, own in levels}
        return pyramid | {"pixels": maps["pixels"], "res2": maps["res2"], "tokens": tokens}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.forward_trained(self.forward_frozen(images))


@BACKBONE_REGISTRY.register()
def build_frozen_vit(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    import timm  # which takes seconds

    from cst_d2.modeling.backbone.timm_body import ALL, build_timm_body, is_vit

    name = cfg.MODEL.BACKBONE.BODY
    if not is_vit(name):
        raise UserError(f"MODEL.BACKBONE.BODY must name one of timm's ViTs for this backbone, not {name}.")
    with torch.random.fork_rng(devices=[]):  # one encoder for all networks, even without pretrained weights
        torch.default_generator.manual_seed(0)
        encoder = build_timm_body(name, ALL)
        resnet = timm.create_model("resnet18", features_only=True, out_indices=(1, 2))
    if [shape.stride for shape in encoder.output_shape().values()] != [16]:
        raise UserError(f"MODEL.BACKBONE.BODY must have patches of 14 or 16 pixels for this backbone, unlike {name}.")
    detail = _Detail(resnet, *torch.tensor([cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD]))
    return FrozenViTPyramid(encoder, detail, cfg.MODEL.FPN.OUT_CHANNELS, cfg.MODEL.ROI_HEADS.NUM_CLASSES)
