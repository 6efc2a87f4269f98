"""Copies tensors to a device."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Returns a CPU tensor on `device`, and does not wait for the copy if that is a CUDA device.

    Only CUDA holds on to the source until it is copied. On `mps`, a source that is freed too early arrives as garbage.
    """
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")
