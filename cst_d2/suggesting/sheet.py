"""Contact sheets of the suggested images."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from cst_d2.media.drawing import class_captions, draw
from cst_d2.media.fonts import font_for, one_line
from cst_d2.outputs.labelling_tools import one_box_per_object
from cst_d2.outputs.prediction import Prediction, Write

FIRST_SHEET = "contact_sheet.jpg"
_PER_SHEET = 48
_MOST_COLUMNS = 6
_LONGEST_NAME = 32  # in letters
# In pixels.
_CELL_SIDE = 320
_GAP = 8
_TEXT_SIZE = 14


class _Cell(NamedTuple):
    picture: Image.Image
    heading: str


@contextmanager
def contact_sheets(out: Path, classes: list[str]) -> Iterator[Write]:
    """Writes each image with its rank, name and boxes onto sheets in `out`, as a writer of `WRITERS` does.

    After `contact_sheet.jpg` come `contact_sheet_2.jpg` and so on.
    """
    cells: list[_Cell] = []
    ranks = count(1)
    sheet_numbers = count(1)

    def save_sheet() -> None:
        number = next(sheet_numbers)
        name = FIRST_SHEET if number == 1 else f"contact_sheet_{number}.jpg"
        _arrange(cells).save(out / name, quality=90)
        cells.clear()

    def write(image: Prediction) -> None:
        detections = one_box_per_object(image.detections)
        picture = draw(image.pixels, detections, class_captions(detections, classes), long_side=_CELL_SIDE)
        cells.append(_Cell(picture, f"{next(ranks)}  {one_line(image.name.name, _LONGEST_NAME)}"))
        if len(cells) == _PER_SHEET:
            save_sheet()

    yield write
    if cells:
        save_sheet()


def _arrange(cells: list[_Cell]) -> Image.Image:
    column_count = min(_MOST_COLUMNS, math.ceil(math.sqrt(len(cells))))
    row_count = math.ceil(len(cells) / column_count)
    column_width = _CELL_SIDE + _GAP
    row_height = max(cell.picture.height for cell in cells) + _TEXT_SIZE + 2 * _GAP
    sheet = Image.new("RGB", (column_count * column_width + _GAP, row_count * row_height + _GAP), "white")
    pen = ImageDraw.Draw(sheet)
    for position, cell in enumerate(cells):
        row, column = divmod(position, column_count)
        left = column * column_width + _GAP
        top = row * row_height + _GAP
        pen.text((left, top), cell.heading, "black", font_for(cell.heading, _TEXT_SIZE))
        sheet.paste(cell.picture, (left, top + _TEXT_SIZE + _GAP // 2))
    return sheet
