"""The precision in which a training step computes."""

from dataclasses import dataclass

import torch
from detectron2.config import CfgNode

from cst_d2.modeling.precision import reduced_dtype


@dataclass(frozen=True)
class Precision:
    """The `dtype` in which the networks compute on `device`. Their weights stay in fp32."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Precision:
        """Chooses 16 bits if SOLVER.AMP.ENABLED is set and the device has such arithmetic, and otherwise fp32."""
        device = torch.device(cfg.MODEL.DEVICE)
        reduced = reduced_dtype(device) if cfg.SOLVER.AMP.ENABLED else None
        return cls(device, reduced or torch.float32)

    def autocast(self) -> torch.autocast:
        """Returns the context in which the networks compute in this precision."""
        is_reduced = self.dtype is not torch.float32
        dtype = self.dtype if is_reduced else None
        # Its cache would hand a weight that was first cast without a gradient to a call that needs one.
        return torch.autocast(self.device.type, dtype, enabled=is_reduced, cache_enabled=False)
