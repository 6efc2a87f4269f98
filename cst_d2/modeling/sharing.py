"""Runs the frozen stages once for all networks that have the same."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from cst_d2.modeling.detector import Detector, Features

View = Callable[[Detector], Features]
"""A batch of images, from which any of the networks takes its features."""


class SharedStem:
    def __init__(self, networks: Sequence[Detector]) -> None:
        self._networks = list(networks)
        self._checked: list[tuple[int, int]] = []
        self._same = False

    def is_shared(self) -> bool:
        """Whether all networks have the same frozen weights. Compares them anew only after one was written to."""
        first, *others = tensors = [network.frozen_tensors() for network in self._networks]
        versions = [(tensor.data_ptr(), tensor._version) for group in tensors for tensor in group]
        if versions != self._checked:
            self._checked = versions
            self._same = all(len(other) == len(first) and all(map(torch.equal, first, other)) for other in others)
        return self._same

    def view(self, images: Sequence[Tensor]) -> View:
        if not self.is_shared():
            return lambda network: network.features(network.stem(images))
        stem = cache(lambda: self._networks[0].stem(images))
        return lambda network: network.features(stem())
