"""Fonts and text for captions, in whatever script the user's classes and files are named."""

import string
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

_load_font = lru_cache(maxsize=32)(ImageFont.truetype)


def font_for(text: str, size: int) -> ImageFont.FreeTypeFont:
    """Returns a font of `size` pixels that has all letters of `text`, if this machine has one."""
    return _load_font(_font_file(frozenset(text + string.digits)), size)


def one_line(text: str, longest: int = 60) -> str:
    """Makes `text` printable on one line of at most `longest` letters. It is cut in the middle, if at all."""
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(line) <= longest:
        return line
    tail_length = longest // 2
    return f"{line[: longest - tail_length - 1]}…{line[-tail_length:]}"


@cache
def _font_file(letters: frozenset[str]) -> str:
    """Returns matplotlib's DejaVu Sans, unless it lacks one of the `letters` and an installed font has them all."""
    default = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    if _has_letters(default, letters):
        return default
    from matplotlib import font_manager  # the first import on a machine is slow, and few captions need it

    plainest_first = sorted(font_manager.findSystemFonts(), key=lambda file: ("Regular" not in file, len(file), file))
    return next((file for file in plainest_first if _has_letters(file, letters)), default)


def _has_letters(file: str, letters: frozenset[str]) -> bool:
    with suppress(OSError, RuntimeError):  # a broken font
        font = FT2Font(file)
        return font.scalable and all(font.get_char_index(ord(letter)) for letter in letters)
    return False
