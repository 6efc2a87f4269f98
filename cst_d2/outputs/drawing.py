"""Moved to `cst_d2.media.drawing`."""

from cst_d2.media.drawing import annotated, class_captions, class_colour, draw

__all__ = ["annotated", "class_captions", "class_colour", "draw"]
