"""Cuts a backbone in two where its frozen stages end, so that several networks can share the first part."""

from collections.abc import Iterator

from detectron2.modeling import FPN, Backbone, ResNet
from torch import Tensor, nn

from cst_d2.modeling.backbone.pyramid import HRFPN

_LAST = "last"  # the map that the next stage reads


class _ResumableResNet(ResNet):
    """A stock ResNet that can start from the maps of its first stages."""

    def named_stages(self) -> list[tuple[str, nn.Module]]:
        return [("stem", self.stem), *zip(self.stage_names, self.stages, strict=True)]

    def run(self, maps: dict[str, Tensor], stages: list[tuple[str, nn.Module]]) -> dict[str, Tensor]:
        maps = dict(maps)
        for name, stage in stages:
            maps[_LAST] = stage(maps[_LAST])
            if name in self._out_features:
                maps[name] = maps[_LAST]
        return maps

    def forward(self, x: Tensor | tuple[dict[str, Tensor], int]) -> dict[str, Tensor]:
        if isinstance(x, Tensor):
            return super().forward(x)
        maps, done = x
        return self.run(maps, self.named_stages()[done:])


class FrozenStages:
    """The first `count` stages of a ResNet; or none, and the backbone then starts from the image."""

    def __init__(self, resnet: _ResumableResNet | None = None, count: int = 0) -> None:
        self._resnet = resnet
        self._stages = resnet.named_stages()[:count] if resnet else []

    def tensors(self) -> Iterator[Tensor]:
        for _, stage in self._stages:
            yield from stage.parameters()
            yield from stage.buffers()

    def run(self, images: Tensor) -> dict[str, Tensor]:
        return self._resnet.run({_LAST: images}, self._stages) if self._resnet else {_LAST: images}

    def backbone_input(self, maps: dict[str, Tensor]) -> Tensor | tuple[dict[str, Tensor], int]:
        return (maps, len(self._stages)) if self._resnet else maps[_LAST]


def split_backbone(backbone: Backbone, freeze_at: int) -> FrozenStages:
    if not (isinstance(backbone, FPN | HRFPN) and type(backbone.bottom_up) is ResNet):
        return FrozenStages()
    backbone.bottom_up.__class__ = _ResumableResNet  # other code, the same weights under the same names
    return FrozenStages(backbone.bottom_up, freeze_at)
