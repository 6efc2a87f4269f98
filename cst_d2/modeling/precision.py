"""Mixed precision, where the hardware has it."""

import torch


def reduced_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that `device` computes in natively. Emulating one is slower than fp32."""
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else None
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else None
