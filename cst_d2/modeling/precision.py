"""Chooses the type for mixed precision, where the hardware has one."""

import torch


def reduced_dtype(device: torch.device) -> torch.dtype | None:
    """Returns the 16-bit type in which `device` computes natively, or None if it should stay in fp32.

    Emulating a type is slower than fp32. Apple's GPUs (`mps`) stay in fp32 too, because which 16-bit operators they
    have depends on the chip and on the version of macOS.
    """
    if device.type == "cuda":
        major_version = torch.cuda.get_device_capability(device)[0]
        if major_version >= 8:  # Ampere and later
            return torch.bfloat16
        if major_version == 7:  # Volta and Turing
            return torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return None
