"""Draws boxes on pictures."""

import colorsys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cst_d2.inference.detections import Detections


def class_colour(index: int) -> tuple[int, int, int]:
    """Steps round the colour wheel by the golden angle, so that neighbouring classes differ most."""
    red, green, blue = colorsys.hsv_to_rgb((0.14 + 0.618034 * index) % 1, 0.65, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def draw(image: np.ndarray, found: Detections, captions: Sequence[str], *, long_side: int | None = None) -> Image.Image:
    """The RGB `image`, scaled to `long_side` if given, with each box in its class's colour under its caption."""
    picture = Image.fromarray(image)
    scale = long_side / max(picture.size) if long_side else 1.0
    picture = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))))
    pen, font = ImageDraw.Draw(picture), _font(max(11, max(picture.size) // 50))
    boxes = list(zip(found.boxes * scale, map(class_colour, found.classes), captions, strict=True))[::-1]
    for box, colour, _ in boxes:
        pen.rectangle(box.tolist(), outline=colour, width=max(2, max(picture.size) // 400))
    for box, colour, caption in boxes:
        if caption:
            width, height = pen.textbbox((0, 0), caption, font=font)[2] + 4, font.size + 3
            left, top = max(0, min(box[0], picture.width - width)), max(0, box[1] - height)
            pen.rectangle((left, top, left + width, top + height), fill=colour)
            pen.text((left + 2, top), caption, fill="black", font=font)
    return picture


def score_captions(found: Detections, classes: Sequence[str]) -> list[str]:
    return [f"{classes[index]} {score:.2f}" for index, score in zip(found.classes, found.scores, strict=True)]
