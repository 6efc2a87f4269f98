"""Contact sheets of the suggested images."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from PIL import Image, ImageDraw

from cst_d2.outputs.drawing import class_captions, draw, font_for, one_line
from cst_d2.outputs.prediction import Prediction, Write

FIRST_SHEET = "contact_sheet.jpg"
_CELL, _GAP, _TEXT = 320, 8, 14  # pixels
_COLUMNS, _PER_SHEET = 6, 48


@contextmanager
def contact_sheets(out: Path, classes: list[str]) -> Iterator[Write]:
    """A writer of each image with its rank, name and boxes. Further sheets are contact_sheet_2.jpg and so on."""
    cells: list[tuple[Image.Image, str]] = []
    ranks, sheets = count(1), count(1)

    def write(image: Prediction) -> None:
        captions = class_captions(image.found, classes)
        name = image.name.name if len(image.name.name) <= 32 else f"{image.name.name[:15]}…{image.name.name[-16:]}"
        cells.append((draw(image.pixels, image.found, captions, long_side=_CELL), one_line(f"{next(ranks)}  {name}")))
        if len(cells) == _PER_SHEET:
            save()

    def save() -> None:
        number = next(sheets)
        _sheet(cells).save(out / (f"contact_sheet_{number}.jpg" if number > 1 else FIRST_SHEET), quality=90)
        cells.clear()

    yield write
    if cells:
        save()


def _sheet(cells: list[tuple[Image.Image, str]]) -> Image.Image:
    columns = min(_COLUMNS, math.ceil(math.sqrt(len(cells))))
    width, height = _CELL + _GAP, max(picture.height for picture, _ in cells) + _TEXT + 2 * _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(len(cells) / columns) * height + _GAP), "white")
    for position, (picture, caption) in enumerate(cells):
        left, top = position % columns * width + _GAP, position // columns * height + _GAP
        ImageDraw.Draw(sheet).text((left, top), caption, "black", font_for(caption, _TEXT))
        sheet.paste(picture, (left, top + _TEXT + _GAP // 2))
    return sheet
