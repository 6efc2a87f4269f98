"""Moved to `cst_d2.media.fonts`."""

from cst_d2.media.fonts import font_for, one_line

__all__ = ["font_for", "one_line"]
