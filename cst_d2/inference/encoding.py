"""Runs the frozen part of detectors for inference and for cached views, where most of the time goes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from cst_d2.modeling.detector import Detector, Features
from cst_d2.modeling.kernels.eight_bits import EightBitLinears
from cst_d2.modeling.kernels.transformer import OneDnnKernels
from cst_d2.modeling.precision import reduced_dtype


class Encoder:
    """Runs a detector's frozen part with the quickest kernels that a device has.

    Args:
        device: Where the detectors are.
        amp: Whether matrix products may be in 16 bits, if the device has them. The output is always float32.
        eight_bits: Whether an x86 CPU that lacks those 16 bits takes a transformer's products in 8.
    """

    def __init__(self, device: torch.device, *, amp: bool, eight_bits: bool = False) -> None:
        dtype = reduced_dtype(device) if amp else None
        self.kernels: AbstractContextManager[object]
        has_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
        instructions = torch.backends.cpu.get_cpu_capability() if has_onednn else None
        if amp and eight_bits and dtype is None and instructions in ("AVX2", "AVX512"):
            self.kernels = EightBitLinears()
        elif instructions == "AVX512":  # with AVX2 alone, PyTorch's own linear layers and attention are quicker
            self.kernels = OneDnnKernels(dtype or torch.float32)
        else:
            self.kernels = torch.autocast(device.type, dtype, enabled=dtype is not None)

    def __call__(self, detector: Detector, images: Sequence[Tensor]) -> Features:
        """Returns what `detector.stem` gives for (3, H, W) images. A single image may come from the stem's cache."""

        def encode() -> Features:
            with self.kernels:
                stem = detector.run_stem(images)
            float_maps = {name: feature_map.float() for name, feature_map in stem.maps.items()}
            return Features(float_maps, stem.image_sizes)

        if detector.stem_cache and len(images) == 1:
            return detector.stem_cache(encode, images[0])
        return encode()
