"""Feature maps of a batch of images."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Features:
    """What the frozen part, or the whole backbone, made of a batch of N images."""

    maps: dict[str, Tensor]  # each (N, C, H, W)
    image_sizes: list[tuple[int, int]]  # height and width, before padding
    memo: dict[str, Any] = field(default_factory=dict)  # a cache for what the heads compute from `maps`
