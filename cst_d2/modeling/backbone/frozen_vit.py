"""The default detector's backbone: a frozen ViT for what objects are, and a convolutional path for their edges.

That path starts with the first two stages of a ResNet-18, which are frozen too. All that follows either is trained.
"""

from typing import Any

import torch
from detectron2.layers import Conv2d
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.kernels.folding import folding
from cst_d2.modeling.layers import ChannelNorm, conv_block, doubled

DETAIL = "backbone.detail."  # the prefix of the ResNet's keys in a detector's state dict
_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_RES2_CHANNELS, _RES3_CHANNELS = 64, 128  # of a ResNet-18
_VIT_BLOCKS = 4  # the tokens after so many evenly spaced blocks of the ViT are joined
_PROBE_GAIN = 0.15  # a factor on the class probe's weights, and so in effect on its learning rate
_TOKEN_DROPOUT = 0.15  # the share of the tokens' channels that is dropped, the same ones for a whole micro-batch


class DetailEncoder(nn.Module):
    """Runs the first two stages of a ResNet-18 on images that are normalised for the ViT.

    Args:
        resnet: timm's feature extractor for those stages.
        mean: (3,), the mean that has been subtracted from the images.
        std: (3,), the standard deviation by which they have been divided.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, resnet: nn.Module, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.model = resnet
        resnet_mean, resnet_std = torch.tensor(_IMAGENET_MEAN), torch.tensor(_IMAGENET_STD)
        self.register_buffer("scale", (std / resnet_std).view(3, 1, 1), persistent=False)
        self.register_buffer("shift", ((mean - resnet_mean) / resnet_std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Returns res2 and res3, at the strides 4 and 8, for (N, 3, H, W) images."""
        return self.model(images * self.scale + self.shift)


class FrozenViTPyramid(Backbone):
    """A `SplitBackbone` that joins a frozen ViT's tokens with a frozen ResNet's details, into the levels p3 to p5.

    Each level has `width` channels, and then one for each class. Those are a linear probe of the tokens, which the head
    adds to its class logits: from few labels, it learns the classes far better than deeper layers do.

    Args:
        vit: A frozen body from `build_timm_body`, with the stride 16.
        detail: A `DetailEncoder`.
        width: The channels of the trained layers.
        classes: K.

    Attributes:
        fine_channels: The channels of three further outputs, which a `BoxRefiner` reads.
    """

    def __init__(self, vit: Any, detail: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.bottom_up = vit
        self.detail = detail
        _round_to_half(vit)
        vit.register_load_state_dict_post_hook(_round_to_half)
        (token_shape,) = vit.output_shape().values()

        self.project = nn.Linear(_VIT_BLOCKS * token_shape.channels, 2 * width, bias=False)
        self.class_probe = nn.Linear(self.project.in_features, classes, bias=False)
        nn.init.zeros_(self.class_probe.weight)
        self.project_norm = nn.Sequential(ChannelNorm(2 * width), nn.SiLU())
        self.tokens_p3 = Conv2d(2 * width, 4 * width, 1)
        self.tokens_p4 = conv_block(2 * width, width)
        self.from_res2 = conv_block(_RES2_CHANNELS, width, stride=2)
        self.from_res3 = conv_block(_RES3_CHANNELS, width, kernel=1)
        self.detail_p4 = conv_block(width, width, stride=2)
        self.p3 = conv_block(width, width)
        self.p4 = conv_block(width, width)
        self.p5 = nn.Sequential(conv_block(width, width, stride=2), conv_block(width, width))

        self._out_feature_strides = {"p3": 8, "p4": 16, "p5": 32}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, width + classes)
        self.fine_channels = {"pixels": 3, "res2": _RES2_CHANNELS, "tokens": 2 * width}

    @property
    def size_divisibility(self) -> int:
        """The number of which an input's height and width must be multiples."""
        return 32

    def frozen_modules(self) -> list[nn.Module]:
        """Returns the ViT and the ResNet."""
        return [self.bottom_up, self.detail]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Returns p3, p4, p5 and the maps of `fine_channels` for (N, 3, H, W) images."""
        return self.forward_trained(self.forward_frozen(images))

    def forward_frozen(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the maps `tokens` at the stride 16, `res3` at 8, `res2` at 4, and the `pixels` themselves."""
        res2, res3 = self.detail(images)
        tokens = self.bottom_up.block_maps(images, _VIT_BLOCKS)
        return {"tokens": tokens, "res3": res3, "res2": res2, "pixels": images}

    def forward_trained(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns p3, p4, p5 and the maps of `fine_channels`, from the result of `forward_frozen`."""
        trained_layers = [layer for layer in self.children() if layer not in self.frozen_modules()]
        with folding(trained_layers, maps["tokens"].device):
            tokens, probe = self._project(maps["tokens"])
            detail = self.from_res2(maps["res2"]) + self.from_res3(maps["res3"])
            p4 = self.p4(self.tokens_p4(tokens) + self.detail_p4(detail))
            p5 = self.p5(p4)
            p4 = p4 + doubled(p5)
            p3 = self.p3(detail + doubled(p4) + F.pixel_shuffle(self.tokens_p3(tokens), 2))

        probe_p3 = doubled(probe, "bilinear")
        probe_p5 = F.avg_pool2d(probe, 2)
        return {
            "p3": torch.cat([p3, probe_p3.to(p3.dtype)], dim=1),
            "p4": torch.cat([p4, probe.to(p4.dtype)], dim=1),
            "p5": torch.cat([p5, probe_p5.to(p5.dtype)], dim=1),
            "pixels": maps["pixels"],
            "res2": maps["res2"],
            "tokens": tokens,
        }

    def _project(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the narrowed tokens, (N, 2 · width, h, w), and the class probe, (N, K, h, w), from one product."""
        widths = [self.project.out_features, self.class_probe.out_features]
        # PyTorch's product is up to a third slower unless its width is a multiple of 8. An export needs no filler.
        widths.append(0 if torch.jit.is_tracing() else -sum(widths) % 8)
        filler = self.project.weight.new_zeros(widths[2], self.project.in_features)
        weight = torch.cat([self.project.weight, _PROBE_GAIN * self.class_probe.weight, filler])
        if self.training:  # dropping columns of the weight costs far less than dropping channels of the tokens
            weight = weight * F.dropout(torch.ones_like(weight[0]), _TOKEN_DROPOUT)
        projected = F.linear(tokens.permute(0, 2, 3, 1), weight)
        narrowed, probe, _ = (part.permute(0, 3, 1, 2) for part in projected.split(widths, dim=3))
        return self.project_norm(narrowed), probe.contiguous(memory_format=torch.channels_last)


def _round_to_half(vit: nn.Module, _incompatible_keys: Any = None) -> None:
    """Rounds the ViT's matrices to fp16, in which DINOv2 was trained, so that a checkpoint can store them in that."""
    for weight in vit.parameters():
        if weight.dim() > 1:
            weight.data.copy_(weight.half())
