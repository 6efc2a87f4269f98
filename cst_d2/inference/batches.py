"""Hands images to a detector a few at a time, in bounded memory, and reads the next ones meanwhile."""

import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from cst_d2.media.images import read_header, read_image
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import usable_cores

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
_MOST_IMAGES, _MOST_PIXELS = 16, 50_000_000


def batched[Item](
    items: Iterable[Item], pixels: Callable[[Item], int], most_pixels: int = _MOST_PIXELS
) -> Iterator[list[Item]]:
    """Lists of consecutive `items` within `most_pixels`. A larger item is alone in its list."""
    batch: list[Item] = []
    total = 0
    for item in items:
        total += (size := pixels(item))
        if batch and total > most_pixels:
            yield batch
            batch, total = [], size
        batch.append(item)
        if len(batch) == _MOST_IMAGES or total >= most_pixels:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def area(image: np.ndarray) -> int:
    return image.shape[0] * image.shape[1]


def read_batches(files: Sequence[str | Path], at_least: int | None = None) -> Iterator[dict[int, np.ndarray]]:
    """(H, W, 3) RGB images by their positions in `files`, in order. An unreadable file is named in the log.

    `at_least` is as for `read_image`.
    """
    read = partial(read_image, at_least=at_least)
    sizes = ((position, _pixel_count(file)) for position, file in enumerate(files))
    pending: dict[int, Future[np.ndarray]] = {}
    with warnings.catch_warnings(), ThreadPoolExecutor(min(8, usable_cores())) as pool:  # threads can mix up filters
        for batch in batched(sizes, lambda each: each[1]):
            if pending and batch[0][1] > _MOST_PIXELS:  # too large to be read ahead
                yield _collected(pending)
            ready, pending = pending, {position: pool.submit(read, files[position]) for position, _ in batch}
            if ready:
                yield _collected(ready)
        yield _collected(pending)


def _pixel_count(file: str | Path) -> int:
    with suppress(UserError):
        return math.prod(read_header(file)[:2])
    return 0


def _collected(pending: dict[int, Future[np.ndarray]]) -> dict[int, np.ndarray]:
    """Empties `pending`, so that it holds no image any longer."""
    images = {}
    for position in list(pending):
        try:
            images[position] = pending.pop(position).result()
        except UserError as error:
            logger.warning("Left out: %s", error)
    return images
