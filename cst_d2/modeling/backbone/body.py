"""The body of a backbone: the pretrained network under the neck, cut in two where its frozen layers end."""

import re
from collections.abc import Mapping, Sequence

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone, build_resnet_backbone
from torch import Tensor, nn

from cst_d2.modeling.kernels.folding import folding

BODY_PREFIX = "backbone.bottom_up."  # of the body's keys in a detector's state dict
LAST = "last"  # the name of the map that the last layer has made, and that the next one reads


class Body(Backbone):
    """A network whose layers run one after another, and whose first layers may be frozen.

    Args:
        layers: By name, in the order in which they run. The names are the first part of the state dict's keys.
        outputs: For each layer whose result is an output, the name of that output.
        shapes: The channels and stride of each output.
        frozen: How many of the first layers are frozen.
    """

    def __init__(
        self, layers: Mapping[str, nn.Module], outputs: Mapping[str, str], shapes: Mapping[str, ShapeSpec], frozen: int
    ) -> None:
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)
        self._frozen_names = list(layers)[:frozen]
        self._trained_names = list(layers)[frozen:]
        self._outputs = dict(outputs)
        self._shapes = dict(shapes)

    def output_shape(self) -> dict[str, ShapeSpec]:
        """Returns the channels and stride of each output."""
        return self._shapes

    def frozen_modules(self) -> list[nn.Module]:
        """Returns the frozen layers."""
        return [self.get_submodule(name) for name in self._frozen_names]

    def forward_frozen(self, images: Tensor) -> dict[str, Tensor]:
        """Runs the frozen layers on (N, 3, H, W) images. Returns their outputs, and what the next layer reads."""
        return self.run(self._frozen_names, {LAST: images})

    def forward(self, x: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns all outputs, from (N, 3, H, W) images or from what `forward_frozen` has made of them."""
        maps = self.forward_frozen(x) if isinstance(x, Tensor) else x
        maps = self.run(self._trained_names, maps)
        return {name: maps[name] for name in self._shapes}

    def run(self, layer_names: Sequence[str], maps: dict[str, Tensor]) -> dict[str, Tensor]:
        """Runs some layers on the entry `LAST` of `maps`, and returns a copy of `maps` that also has their outputs."""
        maps = dict(maps)
        layers = [self.get_submodule(name) for name in layer_names]
        if not layers:
            return maps
        with folding(layers, maps[LAST].device):
            for name, layer in zip(layer_names, layers, strict=True):
                maps[LAST] = layer(maps[LAST])
                if name in self._outputs:
                    maps[self._outputs[name]] = maps[LAST]
        return maps


def build_resnet_body(cfg: CfgNode, input_shape: ShapeSpec) -> Body:
    """Builds Detectron2's ResNet as a `Body`, with the same keys in its state dict."""
    resnet = build_resnet_backbone(cfg, input_shape)
    shapes = resnet.output_shape()
    outputs = {stage: stage for stage in shapes}
    return Body(dict(resnet.named_children()), outputs, shapes, frozen=cfg.MODEL.BACKBONE.FREEZE_AT)


def detectron2_resnet_key(torchvision_key: str) -> str:
    """Returns the key in Detectron2's ResNet for one in torchvision's, whose names timm and mmdetection share."""
    key = re.sub(r"^(conv1|bn1)", r"stem.\1", torchvision_key)
    key = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", key)
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    return key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
