"""Draws boxes and masks on pictures."""

import colorsys
import itertools
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from cst_d2.structures.detections import Detections
from cst_d2.structures.mask_grids import under_box

_LONGEST = 60  # letters in a caption
_SIDES = (640, 1920, 8000)  # of a picture: the least, the usual most, and the most if the boxes are small
_COVERED = 0.2  # the share of a picture that captions may hide
_VISIBLE = 32  # pixels of the median box


def class_colour(index: int) -> tuple[int, int, int]:
    """Steps round the colour wheel by the golden angle, so that neighbouring classes differ most."""
    red, green, blue = colorsys.hsv_to_rgb((0.14 + 0.618034 * index) % 1, 0.65, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


@cache
def _font_file(letters: frozenset[str]) -> str:
    """matplotlib's DejaVu Sans, unless it lacks one of the `letters` and an installed font has them all."""
    default = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    for file in itertools.chain([default], _installed_fonts()):
        with suppress(OSError, RuntimeError):  # a broken font, or one that comes in fixed sizes
            font = FT2Font(file)
            if font.scalable and all(font.get_char_index(ord(letter)) for letter in letters):
                return file
    return default


def _installed_fonts() -> Iterator[str]:
    from matplotlib import font_manager  # the first import on a machine is slow, and few captions need it

    yield from sorted(font_manager.findSystemFonts(), key=lambda file: ("Regular" not in file, len(file), file))


_font = lru_cache(maxsize=32)(ImageFont.truetype)


def font_for(text: str, size: int) -> ImageFont.FreeTypeFont:
    return _font(_font_file(frozenset(text).union(string.digits)), size)


def one_line(caption: str) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in caption)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 11]}…{text[-10:]}"  # a score is at the end


def draw(
    image: np.ndarray,
    found: Detections,
    captions: Sequence[str],
    *,
    long_side: int | None = None,
    text_size: int | None = None,
) -> Image.Image:
    """The RGB `image`, scaled to `long_side` if given, with each box in its class's colour under its caption."""
    picture = Image.fromarray(image)
    scale = long_side / max(picture.size) if long_side else 1.0
    picture = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))))
    if found.masks is not None:
        pixels = np.array(picture)
        for mask, box, category in zip(found.masks, found.boxes * scale, found.classes, strict=True):
            window, inside = under_box(mask, box, picture.height, picture.width)
            pixels[window][inside] = 0.6 * pixels[window][inside] + 0.4 * np.array(class_colour(category))
        picture = Image.fromarray(pixels)
    pen, text_size = ImageDraw.Draw(picture), text_size or max(11, max(picture.size) // 50)
    boxes = list(zip(found.boxes * scale, map(class_colour, found.classes), map(one_line, captions), strict=True))
    for box, colour, _ in reversed(boxes):
        pen.rectangle(box.tolist(), outline=colour, width=max(2, text_size // 8))
    for box, colour, caption in reversed(boxes):
        if caption:
            font = font_for(caption, text_size)
            width, height = pen.textlength(caption, font=font) + 4, text_size + 3
            left, top = max(0, min(box[0], picture.width - width)), max(0, box[1] - height)
            pen.rectangle((left, top, left + width, top + height), fill=colour)
            pen.text((left + 2, top + text_size), caption, fill="black", font=font, anchor="ls")
    return picture


def annotated(image: np.ndarray, found: Detections, classes: Sequence[str], *, steady: bool = False) -> Image.Image:
    """`image` with captioned boxes, at a size at which they can be seen. If `steady`, no size depends on the boxes."""
    own = max(image.shape[:2])
    side = min(max(_SIDES[0], own), _SIDES[1])
    text_size = side // 60
    if len(found) and not steady:
        box = max(1.0, np.median(np.sqrt((found.boxes[:, 2:] - found.boxes[:, :2]).prod(axis=1)))) / own
        side = max(side, min(round(_VISIBLE / box), own, _SIDES[2]))
        text_size = min(side // 50, round(box * side / 3))
    captions, text_size = score_captions(found, classes), max(11, text_size)
    if 0.7 * text_size**2 * sum(map(len, captions)) > _COVERED * side**2 * min(image.shape[:2]) / own:
        captions = class_captions(found, classes)
    return draw(image, found, captions, long_side=side, text_size=text_size)


def class_captions(found: Detections, classes: Sequence[str]) -> list[str]:
    """A name on the first box of each class alone, where more captions would hide the picture."""
    named = np.unique(found.classes, return_index=True)[1]
    return [classes[each] * (at in named) for at, each in enumerate(found.classes)]


def score_captions(found: Detections, classes: Sequence[str]) -> list[str]:
    return [f"{classes[index]} {score:.2f}" for index, score in zip(found.classes, found.scores, strict=True)]
