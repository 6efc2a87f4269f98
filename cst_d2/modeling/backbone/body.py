"""The body of a backbone: the pretrained network under the neck, cut in two where its frozen layers end."""

from collections.abc import Mapping, Sequence

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone, build_resnet_backbone
from torch import Tensor, nn

from cst_d2.modeling.kernels.folding import folding

BODY_PREFIX = "backbone.bottom_up."
LAST = "last"  # the entry of the maps that the next layer reads


class Body(Backbone):
    """Layers that run one after another.

    Args:
        layers: in the order in which they run. Their names are the first part of the state dict's keys.
        outputs: the name of the output that a layer produces, for the layers that produce one.
        shapes: the channels and stride of each output.
        frozen: how many of the first layers are frozen.
    """

    def __init__(
        self, layers: Mapping[str, nn.Module], outputs: Mapping[str, str], shapes: Mapping[str, ShapeSpec], frozen: int
    ) -> None:
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)
        self._frozen, self._trained = list(layers)[:frozen], list(layers)[frozen:]
        self._outputs, self._shapes = dict(outputs), dict(shapes)

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self._shapes

    def run(self, names: Sequence[str], maps: dict[str, Tensor]) -> dict[str, Tensor]:
        """A copy of `maps` after the layers `names` have run on its entry LAST."""
        maps, layers = dict(maps), [self.get_submodule(name) for name in names]
        if not layers:
            return maps
        with folding(layers, maps[LAST].device):
            for name, layer in zip(names, layers, strict=True):
                maps[LAST] = layer(maps[LAST])
                if name in self._outputs:
                    maps[self._outputs[name]] = maps[LAST]
        return maps

    def frozen_modules(self) -> list[nn.Module]:
        return [self.get_submodule(name) for name in self._frozen]

    def forward_frozen(self, images: Tensor) -> dict[str, Tensor]:
        return self.run(self._frozen, {LAST: images})

    def forward(self, x: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
        """The outputs, from (N, 3, H, W) images or from what `forward_frozen` made of them."""
        maps = self.run(self._trained, self.forward_frozen(x) if isinstance(x, Tensor) else x)
        return {name: maps[name] for name in self._shapes}


def build_resnet_body(cfg: CfgNode, input_shape: ShapeSpec) -> Body:
    """Detectron2's ResNet, with its state dict keys."""
    resnet = build_resnet_backbone(cfg, input_shape)
    shapes = resnet.output_shape()
    return Body(dict(resnet.named_children()), {name: name for name in shapes}, shapes, cfg.MODEL.BACKBONE.FREEZE_AT)
