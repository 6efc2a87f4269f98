"""The strong augmentation: Unbiased Teacher's, written with OpenCV, which is faster than Pillow and torchvision.

Every image is an (H, W, 3) array of 8-bit RGB. Every random draw comes from the generator that is passed in.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from detectron2.config import CfgNode

_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)  # the shares of red, green and blue in grey
_HUE_LEVELS = 180  # in a full turn, as OpenCV counts
_ERASING_ATTEMPTS = 10  # as in torchvision


@dataclass(frozen=True, kw_only=True)
class StrongAugmentation:
    """Colour jitter, conversion to grey, blur and erasing. Nothing moves, so the weak view's boxes still hold.

    Attributes:
        jitter: The largest change of brightness, contrast, saturation and hue.
        blur_sigma: The least and the most standard deviation of the Gaussian blur, in pixels.
        erasings: For each rectangle that may be erased, its probability, its least and most share of the image's area,
            and its least and most aspect ratio.
        jitter_prob, gray_prob, blur_prob, motion_blur_prob, median_blur_prob: The probability of each step.
        uniform_ratios: Whether those aspect ratios are drawn uniformly, and not log-uniformly.
        swap_red_and_blue: Whether the colour changes take red for blue, as Unbiased Teacher's do with its BGR pixels.
    """

    jitter: Sequence[float]
    jitter_prob: float
    gray_prob: float
    blur_sigma: Sequence[float]
    blur_prob: float
    motion_blur_prob: float = 0.0
    median_blur_prob: float = 0.0
    erasings: Sequence[Sequence[float]]
    uniform_ratios: bool = False
    swap_red_and_blue: bool = False

    @classmethod
    def from_config(cls, cfg: CfgNode) -> StrongAugmentation:
        """Builds the augmentation that the keys under INPUT.STRONG describe."""
        return cls(**{key.lower(): value for key, value in cfg.INPUT.STRONG.items()})

    def __call__(self, weak: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the strong view of an image as a new array, and leaves the image as it is."""
        if self.swap_red_and_blue:
            swapped = cv2.cvtColor(weak, cv2.COLOR_RGB2BGR)
            image = cv2.cvtColor(self._change_colours(swapped, rng), cv2.COLOR_BGR2RGB)
        else:
            image = self._change_colours(weak, rng)
        image = self._blur(image, rng)
        if image is weak:
            image = weak.copy()  # erasing works in place
        for probability, *limits in self.erasings:
            if rng.random() < probability:
                erase(image, area=limits[:2], ratio=limits[2:], rng=rng, uniform_ratio=self.uniform_ratios)
        return image

    def _change_colours(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < self.jitter_prob:
            image = self._jitter_colours(image, rng)
        if rng.random() < self.gray_prob:
            image = to_gray(image)
        return image

    def _jitter_colours(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Changes brightness, contrast, saturation and hue, in a random order."""
        # Each function comes with the argument at which it changes nothing.
        steps = [(adjust_brightness, 1), (adjust_contrast, 1), (adjust_saturation, 1), (adjust_hue, 0)]
        for index in rng.permutation(len(steps)):
            adjust, neutral = steps[index]
            if self.jitter[index]:
                image = adjust(image, neutral + rng.uniform(-1, 1) * self.jitter[index])
        return image

    def _blur(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < self.blur_prob:
            sigma = rng.uniform(self.blur_sigma[0], self.blur_sigma[1])
            image = cv2.GaussianBlur(image, (0, 0), sigma, borderType=cv2.BORDER_REPLICATE)
        if self.motion_blur_prob and rng.random() < self.motion_blur_prob:
            image = motion_blur(image, length=int(rng.choice([3, 5, 7])), angle=rng.uniform(0, math.pi))
        if self.median_blur_prob and rng.random() < self.median_blur_prob:
            image = cv2.medianBlur(image, int(rng.choice([3, 5])))
        return image


def adjust_brightness(image: np.ndarray, factor: float) -> np.ndarray:
    """Multiplies every value by `factor`."""
    return cv2.addWeighted(image, factor, image, 0.0, 0.0)


def adjust_contrast(image: np.ndarray, factor: float) -> np.ndarray:
    """Multiplies every value's distance from the image's mean grey by `factor`."""
    mean_gray = float(_LUMA @ cv2.mean(image)[:3])
    return cv2.addWeighted(image, factor, image, 0.0, (1 - factor) * mean_gray)


def adjust_saturation(image: np.ndarray, factor: float) -> np.ndarray:
    """Multiplies every pixel's distance from its own grey by `factor`."""
    return cv2.addWeighted(image, factor, to_gray(image), 1 - factor, 0.0)


def adjust_hue(image: np.ndarray, turns: float) -> np.ndarray:
    """Rotates every pixel's hue by `turns` of the colour wheel."""
    levels = np.arange(256)
    hues = (levels + round(turns * _HUE_LEVELS)) % _HUE_LEVELS
    table = np.stack([hues, levels, levels], axis=1).astype(np.uint8)
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    return cv2.cvtColor(cv2.LUT(hsv, table[None]), cv2.COLOR_HSV2RGB)


def to_gray(image: np.ndarray) -> np.ndarray:
    """Returns the image in grey, still with three channels."""
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def motion_blur(image: np.ndarray, length: int, angle: float) -> np.ndarray:
    """Averages each pixel along a line of `length` pixels at `angle` radians. The line is centred, so nothing moves."""
    radius = length // 2
    offsets = np.linspace(-1, 1, 4 * length) * radius
    rows = (offsets * math.sin(angle)).round().astype(int) + radius
    columns = (offsets * math.cos(angle)).round().astype(int) + radius
    kernel = np.zeros((length, length), np.float32)
    kernel[rows, columns] = 1
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def erase(
    image: np.ndarray,
    area: Sequence[float],
    ratio: Sequence[float],
    rng: np.random.Generator,
    *,
    uniform_ratio: bool = False,
) -> None:
    """Fills one random rectangle with noise, in place. It gives up if ten rectangles in a row do not fit.

    Args:
        image: (H, W, 3).
        area: The rectangle's least and most share of the image's area.
        ratio: Its least and most height over width.
        rng: The source of every random draw.
        uniform_ratio: Whether the ratio is drawn uniformly, which makes most rectangles tall, and not log-uniformly.
    """
    image_height, image_width = image.shape[:2]
    for _ in range(_ERASING_ATTEMPTS):
        pixels = image_height * image_width * rng.uniform(area[0], area[1])
        if uniform_ratio:
            aspect = rng.uniform(ratio[0], ratio[1])
        else:
            aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        height, width = round(math.sqrt(pixels * aspect)), round(math.sqrt(pixels / aspect))
        if height < image_height and width < image_width:
            top = rng.integers(image_height - height + 1)
            left = rng.integers(image_width - width + 1)
            noise = np.frombuffer(rng.bytes(height * width * 3), np.uint8)
            image[top : top + height, left : left + width] = noise.reshape(height, width, 3)
            return
