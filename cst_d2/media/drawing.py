"""Draws boxes, masks and captions on pictures."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from cst_d2.media.fonts import font_for, one_line
from cst_d2.structures.boxes import areas
from cst_d2.structures.detections import Detections
from cst_d2.structures.mask_grids import under_box

# The long side of an annotated picture, in pixels.
_LEAST_SIDE = 640
_USUAL_MOST_SIDE = 1920
_MOST_SIDE = 8000  # if the boxes are small

_VISIBLE_BOX_SIDE = 32  # in pixels, of the median box
_LEAST_TEXT_SIZE = 11
_LETTER_WIDTH = 0.7  # as a share of the text's size
_MOST_COVERED = 0.2  # the share of a picture that captions may hide
_MASK_OPACITY = 0.4


def class_colour(index: int) -> tuple[int, int, int]:
    """Returns the RGB colour of a class. Hues step by the golden angle, so that neighbouring classes differ most."""
    hue = (0.14 + 0.618034 * index) % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.65, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw(
    image: np.ndarray,
    detections: Detections,
    captions: Sequence[str],
    *,
    long_side: int | None = None,
    text_size: int | None = None,
) -> Image.Image:
    """Draws each detection in the colour of its class, under its caption.

    Args:
        image: (H, W, 3) RGB. It is not changed.
        detections: Those in `image`. The first is drawn on top.
        captions: One for each detection. An empty one is left out.
        long_side: The picture is scaled to this, in pixels.
        text_size: In pixels. By default it follows the picture's size.
    """
    picture = Image.fromarray(image)
    scale = long_side / max(picture.size) if long_side else 1.0
    picture = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))))
    boxes = detections.boxes * scale
    colours = [class_colour(category) for category in detections.classes]
    if detections.masks is not None:
        picture = _with_masks(picture, detections.masks, boxes, colours)

    pen = ImageDraw.Draw(picture)
    text_size = text_size or max(_LEAST_TEXT_SIZE, max(picture.size) // 50)
    last_first = list(zip(boxes, colours, captions, strict=True))[::-1]
    for box, colour, _ in last_first:
        pen.rectangle(box.tolist(), outline=colour, width=max(2, text_size // 8))
    for box, colour, caption in last_first:
        if not caption:
            continue
        text = one_line(caption)
        font = font_for(text, text_size)
        width = pen.textlength(text, font=font) + 4
        height = text_size + 3
        left = max(0, min(box[0], picture.width - width))
        top = max(0, box[1] - height)
        pen.rectangle((left, top, left + width, top + height), fill=colour)
        pen.text((left + 2, top + text_size), text, fill="black", font=font, anchor="ls")
    return picture


def annotated(
    image: np.ndarray, detections: Detections, classes: Sequence[str], *, steady: bool = False
) -> Image.Image:
    """Draws detections with their names and scores, at a size at which they can be seen.

    Args:
        image: (H, W, 3) RGB. It is not changed.
        detections: Those in `image`.
        classes: The name of each class.
        steady: Whether the size must not depend on the boxes, as for the frames of a video.
    """
    original_side = max(image.shape[:2])
    long_side = min(max(_LEAST_SIDE, original_side), _USUAL_MOST_SIDE)
    text_size = long_side // 60
    if len(detections) and not steady:
        box_share = max(1.0, np.median(np.sqrt(areas(detections.boxes)))) / original_side
        long_side = max(long_side, min(round(_VISIBLE_BOX_SIDE / box_share), original_side, _MOST_SIDE))
        text_size = min(long_side // 50, round(box_share * long_side / 3))
    text_size = max(_LEAST_TEXT_SIZE, text_size)

    captions = score_captions(detections, classes)
    caption_area = _LETTER_WIDTH * text_size**2 * sum(map(len, captions))
    picture_area = long_side**2 * min(image.shape[:2]) / original_side
    if caption_area > _MOST_COVERED * picture_area:
        captions = class_captions(detections, classes)
    return draw(image, detections, captions, long_side=long_side, text_size=text_size)


def score_captions(detections: Detections, classes: Sequence[str]) -> list[str]:
    """Captions each detection with the name of its class and its score."""
    pairs = zip(detections.classes, detections.scores, strict=True)
    return [f"{classes[category]} {score:.2f}" for category, score in pairs]


def class_captions(detections: Detections, classes: Sequence[str]) -> list[str]:
    """Captions only the first detection of each class, for a picture that more captions would hide."""
    captions = [""] * len(detections)
    for category, first in zip(*np.unique(detections.classes, return_index=True), strict=True):
        captions[first] = classes[category]
    return captions


def _with_masks(
    picture: Image.Image, masks: np.ndarray, boxes: np.ndarray, colours: Sequence[tuple[int, int, int]]
) -> Image.Image:
    pixels = np.array(picture)
    for mask, box, colour in zip(masks, boxes, colours, strict=True):
        window, inside = under_box(mask, box, picture.height, picture.width)
        pixels[window][inside] = (1 - _MASK_OPACITY) * pixels[window][inside] + _MASK_OPACITY * np.array(colour)
    return Image.fromarray(pixels)
