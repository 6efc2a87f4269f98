"""When two files are the same image: by their bytes, by what they show, or by the source that their names give.

No hashing library is used. A 64-bit perceptual hash keeps only the layout, which distinct circuit boards share.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from cst_d2.media.images import Header, UnreadableImage, read_image, read_with_header
from cst_d2.splitting.frames import video_siblings
from cst_d2.splitting.sources import sources
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.digests import file_digest
from cst_d2.utils.parallel import Item, Result, in_processes

_SIDE = 16  # of a thumbnail
_DETAIL = 128  # the most cells a side when two files are compared closely
_CANDIDATES = 8  # the nearest thumbnails that are tried for each image
_BLOCK = 128  # images that are searched for at once


class Identity(NamedTuple):
    file: str  # where the image lay when it was read
    size: int = 0  # in bytes
    checksum: str = ""  # SHA-256. Without it, the file's name and size stand in
    thumbnail: bytes = b""  # 16 × 16 grey levels of the upright picture; empty if it was not decoded


class Copy(NamedTuple):
    original: Identity
    turned: bool  # mirrored, or rotated by quarter turns


_inspected: dict[tuple[str, tuple[int, int]], tuple[Identity, Header | str]] = {}  # by file and version


def checksum(file: str) -> str:
    """SHA-256 of an image file, which is read once for as long as it stays unchanged."""
    known = _inspected.get(key := (file, _version(file)))
    return known[0].checksum if known and known[0].checksum else _checksum(*key)


def identify_images(files: Iterable[str], *, read: bool = True) -> list[Identity]:
    """Unless `read`, no file is opened, and an image is known by its name and size."""
    if not read:
        return [Identity(file, _version(file)[0]) for file in files]
    return [identity for identity, _ in inspect_images(files)]


def inspect_images(files: Iterable[str]) -> list[tuple[Identity, Header | str]]:
    """Each image's identity, and its header or why it cannot be read. A file is decoded once for the process."""
    keys = [(file, _version(file)) for file in files]
    if new := [key for key in dict.fromkeys(keys) if key not in _inspected]:
        _inspected.update(zip(new, _on_all_cores(_inspect, new), strict=True))
    return [_inspected[key] for key in keys]


def identities(dataset: Dataset) -> list[Identity]:
    return identify_images(sample.file for sample in dataset.samples)


def _on_all_cores(work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    """OpenCV's threads do not survive a fork: a child would wait for ever if it used them, or changed their number."""
    if (threads := cv2.getNumThreads()) == 1:
        return list(in_processes(work, items))
    cv2.setNumThreads(0)
    try:
        return list(in_processes(work, items))
    finally:
        cv2.setNumThreads(threads)


def _version(file: str) -> tuple[int, int]:
    """Size and time of the last change; zeros if the file is gone."""
    try:
        status = os.stat(file)  # noqa: PTH116  (several times as fast as Path)
    except OSError:
        return 0, 0
    return status.st_size, status.st_ctime_ns


@cache
def _checksum(file: str, version: tuple[int, int]) -> str:
    return file_digest(file)


def _inspect(key: tuple[str, tuple[int, int]]) -> tuple[Identity, Header | str]:
    file, version = key
    try:
        pixels, header = read_with_header(file, 6 * _SIDE)
    except UnreadableImage as error:  # the readers and the loader report it
        return Identity(file, version[0]), str(error.__cause__)
    thumbnail = _shrunk(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), _SIDE).tobytes()
    return Identity(file, version[0], file_digest(file), thumbnail), header


def _shrunk(grey: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(Image.fromarray(grey).resize((side, side), Image.Resampling.BILINEAR))


def find_copies(known: Sequence[Identity], images: Sequence[Identity]) -> dict[str, Copy]:
    """For the file of each of `images` that shows the same picture as one of `known`, that one."""
    exact = {_exact_key(image): image for image in reversed(known) if image.checksum or image.size}
    found, moved = {}, {}
    for image in images:
        if twin := exact.get(image.checksum) or exact.get((Path(image.file).name, image.size)):
            found[image.file], moved[twin] = Copy(twin, turned=False), image
    rest = [image for image in images if image.file not in found]
    pairs = list(_similar(list(exact.values()), rest))
    verdicts = _on_all_cores(_same_in_detail, [(moved.get(twin, twin), image, turn) for twin, image, turn in pairs])
    for twin, image, turn in compress(pairs, verdicts):
        found.setdefault(image.file, Copy(twin, turned=turn > 0))
    return {image.file: found[image.file] for image in images if image.file in found}


def copies_among(images: Sequence[Identity]) -> list[tuple[Identity, Identity]]:
    """Pairs of `images` that show the same picture in different bytes."""
    distinct = list({image.checksum: image for image in images}.values())
    pairs = list({frozenset(pair[:2]): pair for pair in _similar(distinct, distinct)}.values())
    return [pair[:2] for pair in compress(pairs, _on_all_cores(_same_in_detail, pairs))]


def find_siblings(known: Sequence[Identity], images: Sequence[Identity], *, scenes: bool = True) -> dict[str, str]:
    """From the file of each of `images` that has a source in common with one of `known`, to that one's file.

    Unless `scenes`, only augmented copies of a photo count, and not frames or tiles.
    """
    files = [image.file for image in (*known, *images)]
    keys = [[each for each in enumerate(source[: 1 + scenes]) if each[1]] for source in sources(files)]
    owners = {key: image.file for image, own in zip(known, keys, strict=False) for key in own}
    pairs = zip(images, keys[len(known) :], strict=True)
    named = {image.file: owners[key] for image, own in pairs for key in reversed(own) if key in owners}
    return find_frames(known, images, near=False) | named if scenes else named


def find_frames(known: Sequence[Identity], images: Sequence[Identity], *, near: bool = True) -> dict[str, str]:
    """As `find_siblings`, for video frames by what they show. With `near`, only those of nearly the same moment."""
    both = [*known, *images] if known and images else []
    found = video_siblings([image.file for image in both], thumbnails(both), len(known), near=near)
    return {both[at].file: both[found[at]].file for at in sorted(found)}


def shared_images(first: Dataset, second: Dataset, *, turned: bool = True) -> dict[str, str]:
    """From each file of `second` that shows a picture of `first`, to that one's file; unless `turned`, as it is."""
    found = find_copies(identities(first), identities(second))
    return {file: copy.original.file for file, copy in found.items() if turned or not copy.turned}


def sibling_images(first: Dataset, second: Dataset) -> dict[str, str]:
    """As `shared_images`, for images that are no copies but have one source: a photo, a video or a tiled picture."""
    siblings = find_siblings(identities(first), identities(second))
    copies = shared_images(first, second) if siblings else {}
    return {file: sibling for file, sibling in siblings.items() if file not in copies}


def _exact_key(image: Identity) -> object:
    return image.checksum or (Path(image.file).name, image.size)


def _turns(square: np.ndarray) -> np.ndarray:
    """(S, S) to its eight mirror images and quarter turns, (8, S, S). The first is the square itself."""
    return np.stack([each[::y, ::x] for each in (square, square.T) for y in (1, -1) for x in (1, -1)])


def thumbnails(images: Sequence[Identity]) -> np.ndarray:
    """(N, 16, 16) grey levels; zeros for an image that was not decoded."""
    levels = b"".join(image.thumbnail or bytes(_SIDE**2) for image in images)
    return np.frombuffer(levels, np.uint8).reshape(-1, _SIDE, _SIDE).astype(np.float32)


def _tolerance(levels: np.ndarray) -> np.ndarray:
    """For (N, 16, 16) thumbnails, the RMS difference that saving and resizing may cause. It grows with contrast."""
    return 1.5 + 0.08 * levels.std(axis=(1, 2))


def thumbnail_gaps(image: Identity, others: Sequence[Identity]) -> np.ndarray:
    """How far the thumbnail, in each turn, is from the others: (N, 8). Up to 1, they may be the same picture."""
    own = thumbnails([image])
    gaps = np.abs(thumbnails(others)[:, None] - _turns(own[0]))
    return np.maximum(np.sqrt((gaps**2).mean(axis=(2, 3))), gaps.max(axis=(2, 3)) / 4) / _tolerance(own)


def _spectra(images: Sequence[Identity]) -> tuple[list[Identity], np.ndarray]:
    """The images that are not blank, by brightness, and their coarse spectra as (N, 64).

    Turning an image leaves its spectrum as it is, and two spectra differ no more than the thumbnails do in RMS.
    """
    shown = sorted((each for each in images if len(set(each.thumbnail)) > 2), key=lambda each: sum(each.thumbnail))
    basis = cv2.dct(np.eye(_SIDE, dtype=np.float32), flags=cv2.DCT_ROWS)[:, :8]
    sizes = np.abs(basis.T @ thumbnails(shown) @ basis) / _SIDE
    pairs = sizes, sizes.transpose(0, 2, 1)
    return shown, np.where(np.tri(8, dtype=bool), np.maximum(*pairs), np.minimum(*pairs)).reshape(-1, 64)


def _similar(known: Sequence[Identity], images: Sequence[Identity]) -> Iterator[tuple[Identity, Identity, int]]:
    """A known image, one of `images` that has its thumbnail, and the turn. Each gets the nearest two at most."""
    if not (known and images):
        return
    (known, known_spectra), (images, spectra) = _spectra(known), _spectra(images)
    squares, brightness = (known_spectra**2).sum(axis=1), known_spectra[:, 0].copy()
    for start in range(0, len(images), _BLOCK):
        block, limits = spectra[start : start + _BLOCK], _tolerance(thumbnails(images[start : start + _BLOCK]))
        low, high = np.searchsorted(brightness, [block[0, 0] - limits.max(), block[-1, 0] + limits.max()])
        excess = squares[low:high] - 2 * block @ known_spectra[low:high].T  # squared distances, less the block's own
        near = excess <= (limits**2 - (block**2).sum(axis=1))[:, None]
        for row, image in enumerate(images[start : start + _BLOCK]):
            columns = np.flatnonzero(near[row])
            if len(columns) > _CANDIDATES:
                columns = columns[np.argpartition(excess[row, columns], _CANDIDATES)[:_CANDIDATES]]
            if twins := [known[at] for at in low + columns if known[at] is not image]:
                gaps = thumbnail_gaps(image, twins)
                nearest = np.argsort(gaps.min(axis=1))[:2]  # with a fixed camera, all of them may be near
                yield from ((twins[at], image, int(gaps[at].argmin())) for at in nearest if gaps[at].min() <= 1)


def _same_in_detail(pair: tuple[Identity, Identity, int]) -> bool:
    """Whether no small region differs. If the known file is no longer there, the thumbnails have decided."""
    known, image, turn = pair
    if identify_images([known.file])[0].checksum != known.checksum:
        return True
    pictures = [read_image(each.file, at_least=4 * _DETAIL) for each in (known, image)]
    if _differ_in_tint_alone(*pictures) or _differ_in_colour(pictures[0], pictures[1], turn):
        return False
    greys = [cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in pictures]
    side = int(np.clip(min(*greys[0].shape, *greys[1].shape) // 4, _SIDE, _DETAIL))
    first, second = _shrunk(greys[0], side), _turns(_shrunk(greys[1], side))[turn]
    edges = np.minimum(*(cv2.morphologyEx(each, cv2.MORPH_GRADIENT, np.ones((3, 3))) for each in (first, second)))
    allowed = 10 + np.minimum(0.5 * edges, 0.18 * np.ptp(first))  # resizing moves edges, but adds none
    gaps = cv2.absdiff(first, second)
    return bool((gaps <= allowed).all() and gaps.mean() < 0.5 * first.std())  # faint noise is no likeness


def _differ_in_colour(first: np.ndarray, second: np.ndarray, turn: int) -> bool:
    """Whether a region of two (H, W, 3) pictures has another hue, which grey levels may hide. A grey copy has none."""
    one, other = (
        np.stack([_shrunk(plane, _SIDE) for plane in cv2.split(cv2.cvtColor(each, cv2.COLOR_RGB2YCrCb))[1:]]) - 128.0
        for each in (first, second)
    )
    strength = min(np.abs(one).max(), np.abs(other).max())
    return bool(strength > 2 and np.abs(one - [_turns(plane)[turn] for plane in other]).max() > 12 + strength / 5)


def _differ_in_tint_alone(first: np.ndarray, second: np.ndarray) -> bool:
    """Saving shifts no colour without also blurring edges, so such (H, W, 3) pictures were rendered or taken apart."""
    if first.shape != second.shape:
        return False
    step = 1 + max(first.shape) // (8 * _DETAIL)
    gaps = first[::step, ::step].astype(np.int16) - second[::step, ::step]
    shift = np.abs(np.median(gaps, axis=(0, 1))).max()
    return bool(shift >= 1 and np.abs(gaps).max() <= shift + 4)


def is_in_place(image: Identity) -> bool:
    """Whether the image was decoded, and its file still lies where it did and has the same content."""
    return bool(image.thumbnail) and Path(image.file).is_file() and checksum(image.file) == image.checksum
