"""Which images two data sets have in common."""

from collections import defaultdict
from functools import cache
from pathlib import Path

from cst_d2.structures.dataset import Dataset
from cst_d2.utils.digests import file_digest


def shared_images(first: Dataset, second: Dataset) -> list[tuple[str, str]]:
    """Each image of `second` that is also in `first`, by path or byte for byte, as (first's file, second's file)."""

    @cache
    def by_content(size: int) -> dict[str, str]:
        return {file_digest(file): file for file in reversed(by_size[size])}

    files = dict.fromkeys(sample.file for sample in first.samples)
    by_size = defaultdict(list)
    for file in files:
        by_size[Path(file).stat().st_size].append(file)
    pairs = []
    for file in dict.fromkeys(sample.file for sample in second.samples):
        if file in files:
            pairs.append((file, file))
        elif (size := Path(file).stat().st_size) in by_size and (twin := by_content(size).get(file_digest(file))):
            pairs.append((twin, file))
    return pairs
