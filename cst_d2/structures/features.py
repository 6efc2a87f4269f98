"""Feature maps of a batch of images."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Features:
    """What a detector's frozen part, or its whole backbone, made of a batch of N images.

    Attributes:
        maps: Each (N, C, H, W) feature map, by its name.
        image_sizes: Each image's height and width before padding.
        memo: What the heads have computed from `maps`, so that they need not compute it twice.
    """

    maps: dict[str, Tensor]
    image_sizes: list[tuple[int, int]]
    memo: dict[str, Any] = field(default_factory=dict)
