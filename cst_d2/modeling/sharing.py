"""Holds and runs the frozen part once for all networks that have the same weights in it."""

import hashlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cst_d2.modeling.detector import Detector, Features

View = Callable[[Detector], Features]
"""One batch of images. Called with a network, it returns that network's features of them."""


def _equal(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.dtype == second.dtype and torch.equal(first, second))


def share_frozen(networks: Sequence[Detector]) -> None:
    """Makes the networks whose frozen weights are equal hold the same tensors, which `torch.save` then stores once.

    Networks that differ there, as two students from random weights do, keep their own. `Detector.load_state_dict` ends
    a network's sharing, so call this again afterwards. Any other write to a shared tensor reaches every network.
    """
    held: list[list[Tensor]] = []
    for network in networks:
        own = network.frozen_tensors()
        if same := next(
            (each for each in held if len(each) == len(own) and all(map(_equal, each, own, strict=False))), None
        ):
            network.set_frozen_tensors(same)
        else:
            held.append(own)


def _identity(network: Detector) -> tuple[int, ...]:
    return tuple(map(id, network.frozen_tensors()))


class StemCache:
    """Keeps the frozen part's output for the first images that fit, so that evaluations encode them only once."""

    def __init__(self, megabytes: float) -> None:
        self._room = 1e6 * megabytes
        self._kept: dict[tuple[torch.Size, bytes], Features] = {}

    def __call__(self, encode: Callable[[], Features], image: Tensor) -> Features:
        key = image.shape, hashlib.sha256(image.permute(1, 2, 0).cpu().numpy().tobytes()).digest()
        if key in self._kept:
            return self._kept[key]
        features = encode()
        if (size := sum(each.nbytes for each in features.maps.values())) <= self._room:
            self._kept[key], self._room = features, self._room - size
        return features


class SharedStem:
    """Runs the frozen part (the stem) of `networks` once for each batch of images."""

    def __init__(self, networks: Sequence[Detector]) -> None:
        self._networks = list(networks)
        self.share()

    def share(self) -> None:
        share_frozen(self._networks)

    def is_shared(self) -> bool:
        """Whether all the networks hold one frozen part."""
        return len(set(map(_identity, self._networks))) == 1

    def keep_outputs(self, megabytes: float) -> None:
        """From now on, keep what the stem makes of single images in fp32. Its weights must not change any more."""
        cache = StemCache(megabytes) if megabytes and self.is_shared() else None
        for network in self._networks:
            network.stem_cache = cache

    def view(
        self,
        images: Sequence[Tensor] | Features,
        encode: Callable[[Detector, Sequence[Tensor]], Features] | None = None,
    ) -> View:
        """`images` are (3, H, W) each; or what `Detector.stem` made of them, provided that the stem `is_shared`.

        `encode` takes the place of `Detector.stem`.
        """
        if isinstance(images, Features):
            if not self.is_shared():
                raise ValueError(
                    "The networks have different frozen weights, so one stem output cannot serve them all."
                )
            return lambda network: network.features(images)
        stems: dict[tuple[int, ...], Features] = {}

        def features(network: Detector) -> Features:
            if (key := _identity(network)) not in stems:
                stems[key] = encode(network, images) if encode else network.stem(images)
            return network.features(stems[key])

        return features
