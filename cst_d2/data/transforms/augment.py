"""The strong augmentation, on 8-bit RGB arrays. Every draw comes from the generator passed in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from detectron2.config import CfgNode

_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
_LEVELS = np.arange(256)


def _through_line(image: np.ndarray, slope: float, offset: float) -> np.ndarray:
    return cv2.addWeighted(image, slope, image, 0.0, offset)


def adjust_brightness(image: np.ndarray, factor: float) -> np.ndarray:
    return _through_line(image, factor, 0.0)


def adjust_contrast(image: np.ndarray, factor: float) -> np.ndarray:
    return _through_line(image, factor, (1 - factor) * float(_LUMA @ cv2.mean(image)[:3]))


def adjust_saturation(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.addWeighted(image, factor, to_gray(image), 1 - factor, 0.0)


def adjust_hue(image: np.ndarray, turns: float) -> np.ndarray:
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)  # a full turn is 180 levels
    table = np.stack([(_LEVELS + round(turns * 180)) % 180, _LEVELS, _LEVELS], axis=1).astype(np.uint8)
    return cv2.cvtColor(cv2.LUT(hsv, table[None]), cv2.COLOR_HSV2RGB)


def to_gray(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def motion_blur(image: np.ndarray, length: int, angle: float) -> np.ndarray:
    """The mean along a line through each pixel. It is centred, so that no object moves."""
    offsets = np.linspace(-1, 1, 4 * length) * (length // 2)
    rows, columns = ((offsets * part).round().astype(int) + length // 2 for part in (math.sin(angle), math.cos(angle)))
    kernel = np.zeros((length, length), np.float32)
    kernel[rows, columns] = 1
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def erase(image: np.ndarray, area: Sequence[float], ratio: Sequence[float], rng: np.random.Generator) -> None:
    """Fill one random rectangle with noise, in place. Like torchvision, give up after ten that do not fit."""
    height, width = image.shape[:2]
    for _ in range(10):
        pixels = height * width * rng.uniform(area[0], area[1])
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        h, w = round(math.sqrt(pixels * aspect)), round(math.sqrt(pixels / aspect))
        if h < height and w < width:
            top, left = rng.integers(height - h + 1), rng.integers(width - w + 1)
            image[top : top + h, left : left + w] = np.frombuffer(rng.bytes(h * w * 3), np.uint8).reshape(h, w, 3)
            return


@dataclass(frozen=True, kw_only=True)
class StrongAugmentation:
    """Colour jitter, grey, blur and erasing. Nothing moves, so the weak view's boxes hold."""

    jitter: Sequence[float]
    jitter_prob: float
    gray_prob: float
    blur_sigma: Sequence[float]
    blur_prob: float
    motion_blur_prob: float = 0.0
    median_blur_prob: float = 0.0
    erasings: Sequence[Sequence[float]]

    @classmethod
    def from_config(cls, cfg: CfgNode) -> StrongAugmentation:
        return cls(**{key.lower(): value for key, value in cfg.INPUT.STRONG.items()})

    def __call__(self, weak: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        image = weak
        if rng.random() < self.jitter_prob:
            steps = [(adjust_brightness, 1), (adjust_contrast, 1), (adjust_saturation, 1), (adjust_hue, 0)]
            for index in rng.permutation(4):
                adjust, neutral = steps[index]
                if self.jitter[index]:
                    image = adjust(image, neutral + rng.uniform(-1, 1) * self.jitter[index])
        if rng.random() < self.gray_prob:
            image = to_gray(image)
        if rng.random() < self.blur_prob:
            sigma = rng.uniform(self.blur_sigma[0], self.blur_sigma[1])
            image = cv2.GaussianBlur(image, (0, 0), sigma, borderType=cv2.BORDER_REPLICATE)
        if self.motion_blur_prob and rng.random() < self.motion_blur_prob:
            image = motion_blur(image, int(rng.choice([3, 5, 7])), rng.uniform(0, math.pi))
        if self.median_blur_prob and rng.random() < self.median_blur_prob:
            image = cv2.medianBlur(image, int(rng.choice([3, 5])))
        if image is weak:
            image = weak.copy()
        for probability, *limits in self.erasings:
            if rng.random() < probability:
                erase(image, limits[:2], limits[2:], rng)
        return image
