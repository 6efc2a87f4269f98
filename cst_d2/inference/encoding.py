"""Runs the frozen part of detectors for inference and for cached views, where most of the time goes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from cst_d2.modeling.detector import Detector, Features
from cst_d2.modeling.kernels.transformer import OneDnnKernels
from cst_d2.modeling.precision import reduced_dtype


class Encoder:
    """With `amp`, matrix products are in 16 bits where `device` has them. The output, and all that follows, is fp32."""

    def __init__(self, device: torch.device, *, amp: bool) -> None:
        dtype = reduced_dtype(device) if amp else None
        self.kernels: AbstractContextManager[object]
        if device.type == "cpu" and torch.backends.mkldnn.is_available():
            self.kernels = OneDnnKernels(dtype or torch.float32)
        else:
            self.kernels = torch.autocast(device.type, dtype, enabled=dtype is not None)

    def __call__(self, detector: Detector, images: Sequence[Tensor]) -> Features:
        """As `detector.stem(images)`."""

        def encode() -> Features:
            with self.kernels:
                stem = detector.run_stem(images)
            return Features({name: each.float() for name, each in stem.maps.items()}, stem.image_sizes)

        return detector.stem_cache(encode, images[0]) if detector.stem_cache and len(images) == 1 else encode()
