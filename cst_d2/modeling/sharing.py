"""Holds and runs the frozen part of a backbone, the stem, once for all networks that have the same weights in it."""

import hashlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cst_d2.modeling.detector import Detector
from cst_d2.structures.features import Features

View = Callable[[Detector], Features]
"""One batch of images. Called with a network, it returns that network's features of them."""


class SharedStem:
    """The frozen part of several `networks`, which is held once and run once for a batch where theirs are equal."""

    def __init__(self, networks: Sequence[Detector]) -> None:
        self._networks = list(networks)
        self.share()

    def share(self) -> None:
        """Shares the frozen tensors anew, which is needed after weights have been loaded or moved to a device."""
        share_frozen(self._networks)

    def is_shared(self) -> bool:
        """Says whether all the networks hold the same frozen tensors."""
        return len({_stem_identity(network) for network in self._networks}) == 1

    def keep_outputs(self, megabytes: float) -> None:
        """Gives the networks one `StemCache` of this size, if they share a stem. Its weights must not change again."""
        cache = StemCache(megabytes) if megabytes and self.is_shared() else None
        for network in self._networks:
            network.stem_cache = cache

    def view(
        self,
        images: Sequence[Tensor] | Features,
        encode: Callable[[Detector, Sequence[Tensor]], Features] | None = None,
    ) -> View:
        """Returns a function that gives any network's features of a batch, and that runs each distinct stem once.

        Args:
            images: Each (3, H, W). If the stem `is_shared`, this may also be what `Detector.stem` has made of them.
            encode: Runs a network's stem, in place of `Detector.stem`.
        """
        if isinstance(images, Features):
            if not self.is_shared():
                raise ValueError("The networks have different frozen weights, so one stem output cannot serve all.")
            return lambda network: network.features(images)
        stem_outputs: dict[tuple[int, ...], Features] = {}

        def features(network: Detector) -> Features:
            identity = _stem_identity(network)
            if identity not in stem_outputs:
                stem_outputs[identity] = encode(network, images) if encode else network.stem(images)
            return network.features(stem_outputs[identity])

        return features


class StemCache:
    """Keeps the stem's output for the first images that fit in `megabytes`, so that evaluations encode them once."""

    def __init__(self, megabytes: float) -> None:
        self._free_bytes = 1e6 * megabytes
        self._kept: dict[tuple[torch.Size, bytes], Features] = {}

    def __call__(self, encode: Callable[[], Features], image: Tensor) -> Features:
        """Returns the kept output for a (3, H, W) image with exactly these pixels, or else the result of `encode`."""
        pixels = image.permute(1, 2, 0).cpu().numpy().tobytes()
        key = image.shape, hashlib.sha256(pixels).digest()
        if key in self._kept:
            return self._kept[key]
        features = encode()
        size = sum(feature_map.nbytes for feature_map in features.maps.values())
        if size <= self._free_bytes:
            self._kept[key] = features
            self._free_bytes -= size
        return features


def share_frozen(networks: Sequence[Detector]) -> None:
    """Makes the networks whose frozen weights are equal hold the same tensors, which `torch.save` then stores once.

    Networks that differ there, as two students from random weights do, keep their own. `Detector.load_state_dict` ends
    a network's sharing, so call this again afterwards. Any other write to a shared tensor reaches every network.
    """
    distinct_stems: list[list[Tensor]] = []
    for network in networks:
        tensors = network.frozen_tensors()
        for stem in distinct_stems:
            if _all_equal(stem, tensors):
                network.set_frozen_tensors(stem)
                break
        else:
            distinct_stems.append(tensors)


def _all_equal(firsts: list[Tensor], seconds: list[Tensor]) -> bool:
    return len(firsts) == len(seconds) and all(
        first is second or (first.dtype == second.dtype and torch.equal(first, second))
        for first, second in zip(firsts, seconds, strict=True)
    )


def _stem_identity(network: Detector) -> tuple[int, ...]:
    """Returns a value that is equal for two networks exactly if they hold the same frozen tensors."""
    return tuple(map(id, network.frozen_tensors()))
