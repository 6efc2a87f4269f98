"""Contact sheets of the suggested images."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageDraw

from cst_d2.inference.drawing import draw, font_for, one_line
from cst_d2.inference.prediction import Prediction, Write

_CELL, _GAP, _TEXT, _PER_SHEET = 320, 8, 14, 48


@contextmanager
def contact_sheets(out: Path, classes: list[str]) -> Iterator[Write]:
    """A writer of contact_sheet.jpg, contact_sheet_2.jpg and so on: each image with its rank, name and boxes."""
    cells: list[tuple[Image.Image, str]] = []
    written = 0

    def write(image: Prediction) -> None:
        nonlocal written
        captions = [
            classes[each] * (each not in image.found.classes[:at]) for at, each in enumerate(image.found.classes)
        ]
        name = image.name.name if len(image.name.name) <= 32 else f"{image.name.name[:15]}…{image.name.name[-16:]}"
        written += 1
        cells.append((draw(image.pixels, image.found, captions, long_side=_CELL), one_line(f"{written}  {name}")))
        if len(cells) == _PER_SHEET:
            save()

    def save() -> None:
        number = math.ceil(written / _PER_SHEET)
        _sheet(cells).save(out / f"contact_sheet{f'_{number}' * (number > 1)}.jpg", quality=90)
        cells.clear()

    yield write
    if cells:
        save()


def _sheet(cells: list[tuple[Image.Image, str]]) -> Image.Image:
    columns = min(6, math.ceil(math.sqrt(len(cells))))
    width, height = _CELL + _GAP, max(picture.height for picture, _ in cells) + _TEXT + 2 * _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(len(cells) / columns) * height + _GAP), "white")
    for position, (picture, caption) in enumerate(cells):
        left, top = position % columns * width + _GAP, position // columns * height + _GAP
        ImageDraw.Draw(sheet).text((left, top), caption, "black", font_for(caption, _TEXT))
        sheet.paste(picture, (left, top + _TEXT + _GAP // 2))
    return sheet
