"""The protocol by which a backbone declares its frozen part."""

from typing import Protocol, runtime_checkable

from torch import Tensor, nn


@runtime_checkable
class SplitBackbone(Protocol):
    """A Detectron2 `Backbone` whose `forward(images)` equals `forward_trained(forward_frozen(images))`.

    The frozen part is held, saved and run once for all networks that have the same weights in it. A backbone without
    these methods works too, but every network then holds and runs all of it.
    """

    def frozen_modules(self) -> list[nn.Module]:
        """Returns every module that `forward_frozen` uses. They get no gradients, and stay in evaluation mode."""

    def forward_frozen(self, images: Tensor) -> dict[str, Tensor]:
        """Turns normalised (N, 3, H, W) images into named tensors, each with N as its first dimension."""

    def forward_trained(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turns those into the maps of `output_shape()`. Other networks read `maps` too, so it must not change them."""
