"""The ranges within which each preset of `cst-d2 train` plans. Its other settings are in configs/custom."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    """The limits of one preset's image size and schedule.

    Attributes:
        long_side: The least and the most pixels on an image's long side.
        object_side: The size in pixels that all but the smallest tenth of the objects should have.
        steps: The least and the most steps.
        pixel_steps: The most steps times the pixels of an image, which bounds the time.
        enlargement: The most that an image file is enlarged, unless the least long side asks for more.
        epochs: The epochs of the labelled images, in which a mosaic counts as one image.
    """

    long_side: tuple[int, int]
    object_side: int
    steps: tuple[int, int]
    pixel_steps: float = math.inf
    enlargement: float = 1.0
    epochs: int = 30


PRESETS = {  # by the name of their file in configs/custom
    "vit_small": Preset(long_side=(128, 512), object_side=32, steps=(1000, 4500), enlargement=1.75, epochs=70),
    "vit_medium": Preset(long_side=(256, 896), object_side=40, steps=(2000, 30_000), enlargement=3, epochs=100),
    "vit_large": Preset(long_side=(256, 1024), object_side=40, steps=(2000, 60_000), enlargement=3, epochs=100),
    "vit_accurate": Preset(long_side=(192, 768), object_side=48, steps=(1000, 4500), enlargement=2.5, epochs=70),
    "small": Preset(long_side=(160, 320), object_side=16, steps=(1200, 1200), pixel_steps=2.2e7),
    "medium": Preset(long_side=(384, 1024), object_side=32, steps=(3000, 30_000)),
    "paper": Preset(long_side=(800, 1344), object_side=32, steps=(6000, 90_000)),
}
