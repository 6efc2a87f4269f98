"""Picks a few samples for a measurement, and reads their images."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from cst_d2.media.images import read_image
from cst_d2.structures.dataset import Sample
from cst_d2.utils.errors import UserError


def spread(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Returns at most `count` evenly spaced samples, which are thus the same in every run on these images."""
    positions = np.linspace(0, len(samples) - 1, min(count, len(samples)))
    return [samples[position] for position in positions.round().astype(int)]


def readable(samples: Sequence[Sample]) -> Iterator[tuple[Sample, np.ndarray]]:
    """Yields each sample whose image can be read, together with its (H, W, 3) RGB pixels."""
    for sample in samples:
        with suppress(UserError):  # training and evaluation name such a file
            yield sample, read_image(sample.file)
