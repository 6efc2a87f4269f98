"""When two files are the same image: by their bytes, by what they show, or by the source that their names give.

No hashing library is used. A 64-bit perceptual hash keeps only the layout, which distinct circuit boards share.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from cst_d2.data.images import UnreadableImage, read_image
from cst_d2.data.sources import sources
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.digests import file_digest
from cst_d2.utils.hardware import usable_cores

_SIDE = 16  # of a thumbnail
_DETAIL = 128  # the most cells a side when two files are compared closely
_CANDIDATES = 8  # the nearest thumbnails that are tried for each image
_BLOCK = 128  # images that are searched for at once
_CACHED = 2**18  # images


class Identity(NamedTuple):
    file: str  # where the image lay when it was read
    size: int = 0  # in bytes
    checksum: str = ""  # SHA-256. Without it, the file's name and size stand in
    thumbnail: bytes = b""  # 16 × 16 grey levels of the upright picture; empty if it was not decoded


class Copy(NamedTuple):
    original: Identity
    turned: bool  # mirrored, or rotated by quarter turns


def checksum(file: str) -> str:
    """SHA-256 of an image file, which is read once for as long as it stays unchanged."""
    return _checksum(file, _version(file))


def identify_images(files: Iterable[str], *, read: bool = True) -> list[Identity]:
    """Unless `read`, no file is opened, and an image is known by its name and size."""
    if not read:
        return [Identity(file, _version(file)[0]) for file in files]
    # Threads restore one another's warning filters; the outer block makes that harmless.
    with warnings.catch_warnings(), ThreadPoolExecutor(min(8, usable_cores())) as pool:
        warnings.simplefilter("ignore")
        listed = list(files)
        batches = (listed[start : start + 32] for start in range(0, len(listed), 32))
        done = pool.map(lambda batch: [_identity(file, _version(file)) for file in batch], batches)
        return [image for batch in done for image in batch]


def identities(dataset: Dataset) -> list[Identity]:
    return identify_images(sample.file for sample in dataset.samples)


def _version(file: str) -> tuple[int, int]:
    """Size and time of the last change; zeros if the file is gone."""
    try:
        status = Path(file).stat()
    except OSError:
        return 0, 0
    return status.st_size, status.st_ctime_ns


@lru_cache(_CACHED)
def _checksum(file: str, version: tuple[int, int]) -> str:
    return file_digest(file)


@lru_cache(_CACHED)
def _identity(file: str, version: tuple[int, int]) -> Identity:
    try:
        thumbnail = _shrunk(_grey(file, 6 * _SIDE), _SIDE).tobytes()
    except UnreadableImage:  # the readers and the loader report it
        return Identity(file, version[0])
    return Identity(file, version[0], _checksum(file, version), thumbnail)


def _grey(file: str, at_least: int) -> np.ndarray:
    return cv2.cvtColor(read_image(file, at_least=at_least), cv2.COLOR_RGB2GRAY)


def _shrunk(grey: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(Image.fromarray(grey).resize((side, side), Image.Resampling.BILINEAR))


def find_copies(known: Sequence[Identity], images: Sequence[Identity]) -> dict[str, Copy]:
    """For the file of each of `images` that shows the same picture as one of `known`, that one."""
    exact = {_exact_key(image): image for image in reversed(known) if image.checksum or image.size}
    found = {}
    for image in images:
        if twin := exact.get(image.checksum) or exact.get((Path(image.file).name, image.size)):
            found[image.file] = Copy(twin, turned=False)
    rest = [image for image in images if image.file not in found]
    for at, candidates in _similar(list(exact.values()), rest):
        for twin, turn in candidates[:2]:  # a copy is the nearest, and a fixed camera makes every image a candidate
            if _same_in_detail(twin, rest[at], turn):
                found[rest[at].file] = Copy(twin, turned=turn > 0)
                break
    return {image.file: found[image.file] for image in images if image.file in found}


def find_siblings(known: Sequence[Identity], images: Sequence[Identity], *, scenes: bool = True) -> dict[str, str]:
    """From the file of each of `images` that has a source in common with one of `known`, to that one's file.

    Unless `scenes`, only augmented copies of a photo count, and not frames or tiles.
    """
    files = [image.file for image in (*known, *images)]
    keys = [[each for each in enumerate(source[: 1 + scenes]) if each[1]] for source in sources(files)]
    owners = {key: image.file for image, own in zip(known, keys, strict=False) for key in own}
    pairs = zip(images, keys[len(known) :], strict=True)
    return {image.file: owners[key] for image, own in pairs for key in reversed(own) if key in owners}


def shared_images(first: Dataset, second: Dataset) -> list[tuple[str, str]]:
    """Each image of `second` that shows the same picture as one of `first`, as (first's file, second's file)."""
    return [(copy.original.file, file) for file, copy in find_copies(identities(first), identities(second)).items()]


def sibling_images(first: Dataset, second: Dataset) -> list[tuple[str, str]]:
    """As `shared_images`, for images that are no copies but have one source: a photo, a video or a tiled picture."""
    copies = {file for _, file in shared_images(first, second)}
    siblings = find_siblings(identities(first), identities(second))
    return [(sibling, file) for file, sibling in siblings.items() if file not in copies]


def group_images(images: Sequence[Identity], *, scenes: bool = True) -> list[list[int]]:
    """The positions of `images`, in groups that a split must not divide. See `find_siblings` for `scenes`."""
    leader = list(range(len(images)))

    def root(at: int) -> int:
        while leader[at] != at:
            leader[at] = leader[leader[at]]
            at = leader[at]
        return at

    first: dict[object, int] = {}
    for at, (image, source) in enumerate(zip(images, sources([image.file for image in images]), strict=True)):
        for key in enumerate((image.checksum, *source[: 1 + scenes])):
            if key[1]:
                leader[root(at)] = root(first.setdefault(key, at))
    distinct = [images[first[0, key]] for key in dict.fromkeys(image.checksum for image in images) if key]
    for at, candidates in _similar(distinct, distinct):
        for twin, _ in candidates:
            leader[root(first[0, distinct[at].checksum])] = root(first[0, twin.checksum])
    groups: dict[int, list[int]] = {}
    for at in range(len(images)):
        groups.setdefault(root(at), []).append(at)
    return list(groups.values())


def _exact_key(image: Identity) -> object:
    return image.checksum or (Path(image.file).name, image.size)


def _turns(square: np.ndarray) -> np.ndarray:
    """(S, S) to its eight mirror images and quarter turns, (8, S, S). The first is the square itself."""
    return np.stack([each[::y, ::x] for each in (square, square.T) for y in (1, -1) for x in (1, -1)])


def _levels(image: Identity) -> np.ndarray:
    return np.frombuffer(image.thumbnail, np.uint8).reshape(_SIDE, _SIDE).astype(np.float32)


def _spectra(images: Sequence[Identity]) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the images that are not blank, by brightness, and their coarse spectra: (N,) and (N, 64).

    Turning an image leaves its spectrum as it is, and two spectra differ no more than the thumbnails do in RMS.
    """
    positions = np.array([at for at, image in enumerate(images) if len(set(image.thumbnail)) > 2], dtype=int)
    basis = cv2.dct(np.eye(_SIDE, dtype=np.float32), flags=cv2.DCT_ROWS)[:, :8]
    pixels = np.frombuffer(b"".join(images[at].thumbnail for at in positions), np.uint8).reshape(-1, _SIDE, _SIDE)
    sizes = np.abs(basis.T @ pixels @ basis) / _SIDE
    mirrored = sizes.transpose(0, 2, 1)
    spectra = np.where(np.tri(8, dtype=bool), np.maximum(sizes, mirrored), np.minimum(sizes, mirrored)).reshape(-1, 64)
    order = np.argsort(spectra[:, 0], kind="stable")
    return positions[order], spectra[order]


def _tolerance(spectra: np.ndarray) -> np.ndarray:
    """The RMS difference, in grey levels, that saving and resizing may cause. It grows with the contrast."""
    return 1.5 + 0.08 * np.linalg.norm(spectra[:, 1:], axis=1)


def _similar(known: Sequence[Identity], images: Sequence[Identity]) -> Iterator[tuple[int, list[tuple[Identity, int]]]]:
    """Positions in `images`, each with the `known` ones that have its thumbnail and in which turn, nearest first."""
    (known_at, known_spectra), (image_at, spectra) = _spectra(known), _spectra(images)
    squares, brightness = (known_spectra**2).sum(axis=1), known_spectra[:, 0].copy()
    for start in range(0, len(spectra), _BLOCK):
        block = spectra[start : start + _BLOCK]
        limits = _tolerance(block)
        low, high = np.searchsorted(brightness, [block[0, 0] - limits.max(), block[-1, 0] + limits.max()])
        excess = squares[low:high] - 2 * block @ known_spectra[low:high].T  # squared distances, less the block's own
        near = excess <= (limits**2 - (block**2).sum(axis=1))[:, None]
        for row in np.flatnonzero(near.sum(axis=1) > (known is images)):
            columns = np.flatnonzero(near[row])
            if len(columns) > _CANDIDATES:
                columns = columns[np.argpartition(excess[row, columns], _CANDIDATES)[:_CANDIDATES]]
            twins, at = [known[each] for each in known_at[low + columns]], int(image_at[start + row])
            gaps = np.stack([_levels(twin) for twin in twins])[:, None] - _turns(_levels(images[at]))
            errors = np.sqrt((gaps**2).mean(axis=(2, 3)))  # (twins, 8)
            errors[np.abs(gaps).max(axis=(2, 3)) > 4 * limits[row]] = np.inf
            fitting = [each for each in np.argsort(errors.min(axis=1)) if errors[each].min() <= limits[row]]
            yield at, [(twins[each], int(errors[each].argmin())) for each in fitting]


def _same_in_detail(known: Identity, image: Identity, turn: int) -> bool:
    """Whether no small region differs. If the known file is no longer there, the thumbnails have decided."""
    if identify_images([known.file])[0].checksum != known.checksum:
        return True
    first, second = (_grey(each.file, 4 * _DETAIL) for each in (known, image))
    side = int(np.clip(min(*first.shape, *second.shape) // 4, _SIDE, _DETAIL))
    cells = _shrunk(first, side).astype(np.float32)
    return bool(np.abs(cells - _turns(_shrunk(second, side))[turn]).max() <= 6 + 0.2 * np.ptp(cells))
