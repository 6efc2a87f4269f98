"""Hands images to a detector a few at a time, in bounded memory, and reads the next ones meanwhile."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cst_d2.media.images import read_header, read_image
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import usable_cores

logger = logging.getLogger(__name__)
_MOST_IMAGES = 16  # in a batch
_MOST_PIXELS = 50_000_000  # in a batch
_MOST_THREADS = 8


def batched[Item](
    items: Iterable[Item], pixels: Callable[[Item], int], most_pixels: int = _MOST_PIXELS
) -> Iterator[list[Item]]:
    """Groups consecutive items into batches of at most 16.

    Args:
        items: Images, or anything that stands for them.
        pixels: Gives the number of pixels of an item.
        most_pixels: The limit for a batch. A larger item is alone in its batch.

    Yields:
        The batches, in order. Items are taken only as they are needed.
    """
    batch: list[Item] = []
    batch_pixels = 0
    for item in items:
        item_pixels = pixels(item)
        if batch and batch_pixels + item_pixels > most_pixels:
            yield batch
            batch, batch_pixels = [], 0
        batch.append(item)
        batch_pixels += item_pixels
        if len(batch) == _MOST_IMAGES or batch_pixels >= most_pixels:
            yield batch
            batch, batch_pixels = [], 0
    if batch:
        yield batch


def area(image: np.ndarray) -> int:
    """Returns the number of pixels of an (H, W, 3) image."""
    return image.shape[0] * image.shape[1]


def read_batches(files: Sequence[str | Path], at_least: int | None = None) -> Iterator[dict[int, np.ndarray]]:
    """Reads image files in batches. Threads decode the next batch while the caller works on the present one.

    Args:
        files: The image files. One that cannot be read is named in the log and left out.
        at_least: Lets JPEG files be decoded at a reduced size, as in `read_image`.

    Yields:
        (H, W, 3) RGB images by their positions in `files`, in order.
    """
    sized_positions = ((position, _pixel_count(file)) for position, file in enumerate(files))
    reading: dict[int, Future[np.ndarray]] = {}
    # `read_image` changes the warning filters for a moment, and threads could leave them changed.
    with warnings.catch_warnings(), ThreadPoolExecutor(min(_MOST_THREADS, usable_cores())) as pool:
        for batch in batched(sized_positions, lambda sized_position: sized_position[1]):
            _, first_pixels = batch[0]
            if reading and first_pixels > _MOST_PIXELS:  # too large to be read ahead
                yield _take_images(reading)
            earlier = reading
            reading = {position: pool.submit(read_image, files[position], at_least=at_least) for position, _ in batch}
            if earlier:
                yield _take_images(earlier)
        yield _take_images(reading)


def _pixel_count(file: str | Path) -> int:
    try:
        header = read_header(file)
    except UserError:  # reading the pixels will report it
        return 0
    return header.width * header.height


def _take_images(reading: dict[int, Future[np.ndarray]]) -> dict[int, np.ndarray]:
    """Waits for the images, and empties `reading` so that it does not keep them in memory."""
    images = {}
    for position in list(reading):
        try:
            images[position] = reading.pop(position).result()
        except UserError as error:
            logger.warning("Left out: %s", error)
    return images
