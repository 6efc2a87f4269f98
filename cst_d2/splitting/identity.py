"""The fingerprint of an image file, and the search for files that are one and the same picture.

Being the same picture is stricter than sharing pixels, which `overlaps` finds: only here may one file stand in for the
other. A perceptual hash would not do, for it keeps only the layout, which distinct circuit boards share.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from cst_d2.media.images import Header, UnreadableImage, read_image, read_with_header, resize
from cst_d2.splitting.neighbours import NeighbourSearch
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.digests import file_digest
from cst_d2.utils.parallel import in_processes
from cst_d2.utils.progress import tracked

_SIDE = 16  # pixels a side of a thumbnail. Stored runs hold thumbnails of this size
_LEAST_CORRELATION = 0.99  # of the thumbnails of one picture
_CANDIDATES = 8  # the nearest thumbnails that are tried for each image
_DETAIL = 128  # the most cells a side when two files are compared closely

_Version = tuple[int, int]  # a file's size, and the time of its last change


class Identity(NamedTuple):
    """The fingerprint of an image, by which it is known again after its file has moved or gone."""

    file: str  # where the image lay when it was read
    size: int = 0  # in bytes
    checksum: str = ""  # SHA-256. Without it, the file's name and size stand in
    thumbnail: bytes = b""  # 16 × 16 grey levels of the upright picture; empty if it was not decoded


class Copy(NamedTuple):
    """What an image is a copy of."""

    original: Identity
    turned: bool  # mirrored, or rotated by quarter turns


class _Candidate(NamedTuple):
    """Two images whose thumbnails agree."""

    known: Identity
    image: Identity
    turn: int  # the position among `_turns` of the image that agrees with the known one


_inspected: dict[tuple[str, _Version], tuple[Identity, Header | str]] = {}


def inspect_images(files: Iterable[str]) -> list[tuple[Identity, Header | str]]:
    """Decodes image files on all cores, each once for as long as it stays unchanged.

    Returns:
        Each file's identity, and its header or the reason why it cannot be read.
    """
    keys = [(file, _version(file)) for file in files]
    new_keys = [key for key in dict.fromkeys(keys) if key not in _inspected]
    if new_keys:
        _inspected.update(zip(new_keys, _on_all_cores(_inspect, new_keys), strict=True))
    return [_inspected[key] for key in keys]


def identify_images(files: Iterable[str], *, read: bool = True) -> list[Identity]:
    """Returns each file's identity. Unless `read`, no file is opened, and an image is known by its name and size."""
    if not read:
        return [Identity(file, _version(file)[0]) for file in files]
    return [identity for identity, _ in inspect_images(files)]


def identities(dataset: Dataset) -> list[Identity]:
    """Returns the identity of each image of a data set."""
    return identify_images(sample.file for sample in dataset.samples)


def checksum(file: str) -> str:
    """Returns the SHA-256 of a file, which is read once for as long as it stays unchanged."""
    version = _version(file)
    inspected = _inspected.get((file, version))
    return inspected[0].checksum if inspected and inspected[0].checksum else _checksum(file, version)


def is_in_place(image: Identity) -> bool:
    """Says whether the image was decoded, and its file still lies where it did and has the same content."""
    return bool(image.thumbnail) and Path(image.file).is_file() and checksum(image.file) == image.checksum


def unit_thumbnails(images: Sequence[Identity]) -> np.ndarray:
    """Returns (N, 256) thumbnails of mean 0 and length 1, whose products are correlations; zeros for a blank image."""
    content = b"".join(image.thumbnail or bytes(_SIDE**2) for image in images)
    levels = np.frombuffer(content, np.uint8).reshape(-1, _SIDE**2).astype(np.float32)
    levels -= levels.mean(axis=1, keepdims=True)
    return levels / (np.linalg.norm(levels, axis=1, keepdims=True) + 1e-6)


def find_copies(known: Sequence[Identity], images: Sequence[Identity]) -> dict[str, Copy]:
    """Finds the images that are a known picture, perhaps saved again, resized, mirrored, turned or made grey.

    Returns:
        From the file of each such image to the known one, in the order of `images`.
    """
    exact = {
        image.checksum or (Path(image.file).name, image.size): image
        for image in reversed(known)
        if image.checksum or image.size
    }
    copies: dict[str, Copy] = {}
    new_places: dict[Identity, Identity] = {}  # a known file that has moved can be read there
    for image in images:
        original = exact.get(image.checksum) or exact.get((Path(image.file).name, image.size))
        if original:
            copies[image.file] = Copy(original, turned=False)
            new_places[original] = image

    candidates = list(_candidates(list(exact.values()), [image for image in images if image.file not in copies]))
    readable = [candidate._replace(known=new_places.get(candidate.known, candidate.known)) for candidate in candidates]
    for candidate in compress(candidates, _on_all_cores(_is_same_in_detail, readable)):
        copies.setdefault(candidate.image.file, Copy(candidate.known, turned=candidate.turn > 0))
    return {image.file: copies[image.file] for image in images if image.file in copies}


def copies_among(images: Sequence[Identity]) -> list[tuple[Identity, Identity]]:
    """Returns pairs of `images` that are the same picture in different bytes."""
    distinct = list({image.checksum: image for image in images}.values())
    by_pair = {frozenset(candidate[:2]): candidate for candidate in _candidates(distinct, distinct)}
    candidates = list(by_pair.values())
    return [candidate[:2] for candidate in compress(candidates, _on_all_cores(_is_same_in_detail, candidates))]


def shared_images(first: Dataset, second: Dataset, *, turned: bool = True) -> dict[str, str]:
    """Maps each file of `second` that is a picture of `first` to that file. Unless `turned`, it must be upright."""
    copies = find_copies(identities(first), identities(second))
    return {file: copy.original.file for file, copy in copies.items() if turned or not copy.turned}


def _version(file: str) -> _Version:
    """Returns what tells that a file has changed; zeros if it is gone."""
    try:
        status = os.stat(file)  # noqa: PTH116  (several times as fast as Path)
    except OSError:
        return 0, 0
    return status.st_size, status.st_ctime_ns


@cache
def _checksum(file: str, version: _Version) -> str:
    return file_digest(file)


def _inspect(key: tuple[str, _Version]) -> tuple[Identity, Header | str]:
    file, (size, _) = key
    try:
        pixels, header = read_with_header(file, 6 * _SIDE)
    except UnreadableImage as error:  # the readers and the loader report it
        return Identity(file, size), str(error.__cause__)
    thumbnail = resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), _SIDE, _SIDE).tobytes()
    return Identity(file, size, file_digest(file), thumbnail), header


def _on_all_cores[Item, Result](work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    """Maps in several processes, with OpenCV's threads off. They do not survive a fork, and a child would hang."""
    results = tracked(in_processes(work, items), "Reading and comparing images", len(items))
    threads = cv2.getNumThreads()
    if threads == 1 or not items:
        return list(results)
    cv2.setNumThreads(0)
    try:
        return list(results)
    finally:
        cv2.setNumThreads(threads)


def _turns(square: np.ndarray) -> np.ndarray:
    """Returns the eight mirror images and quarter turns of an (S, S) array as (8, S, S), the array itself first."""
    return np.stack([view[::y, ::x] for view in (square, square.T) for y in (1, -1) for x in (1, -1)])


def _spectra(thumbnails: np.ndarray) -> np.ndarray:
    """Describes (N, 256) thumbnails by the sizes of their lowest frequencies, (N, 64), which no turn changes."""
    basis = cv2.dct(np.eye(_SIDE, dtype=np.float32), flags=cv2.DCT_ROWS)[:, :8]
    sizes = np.abs(basis.T @ thumbnails.reshape(-1, _SIDE, _SIDE) @ basis)
    transposed = sizes.transpose(0, 2, 1)
    is_lower = np.tri(8, dtype=bool)
    return np.where(is_lower, np.maximum(sizes, transposed), np.minimum(sizes, transposed)).reshape(-1, 64)


def _candidates(known: Sequence[Identity], images: Sequence[Identity]) -> Iterator[_Candidate]:
    """Pairs each image with the known ones whose thumbnails agree with its own. Blank images agree with none."""
    if not (known and images):
        return
    known, images = ([image for image in side if len(set(image.thumbnail)) > 2] for side in (known, images))
    known_thumbnails, thumbnails = unit_thumbnails(known), unit_thumbnails(images)
    search = NeighbourSearch(_spectra(known_thumbnails))
    neighbours, distances = search.nearest(_spectra(thumbnails), _CANDIDATES, effort=128)
    is_near = distances**2 <= 2 * (1 - _LEAST_CORRELATION)  # spectra differ no more than their thumbnails
    for row in np.flatnonzero(is_near.any(axis=1)):
        others = [other for other in neighbours[row, is_near[row]] if known[other] is not images[row]]
        turned = _turns(thumbnails[row].reshape(_SIDE, _SIDE)).reshape(8, -1)
        correlations = known_thumbnails[others] @ turned.T
        for best in np.argsort(-correlations.max(axis=1))[:2]:  # with a fixed camera, all of them may agree
            if correlations[best].max() >= _LEAST_CORRELATION:
                yield _Candidate(known[others[best]], images[row], int(correlations[best].argmax()))


def _is_same_in_detail(candidate: _Candidate) -> bool:
    """Tests whether no small region of two images differs. If the known file is gone, their thumbnails decide."""
    if not is_in_place(candidate.known):
        return True
    first, second = (read_image(image.file, at_least=4 * _DETAIL) for image in (candidate.known, candidate.image))
    if _differ_in_tint_alone(first, second) or _differ_in_colour(first, second, candidate.turn):
        return False

    side = int(np.clip(min(*first.shape[:2], *second.shape[:2]) // 4, _SIDE, _DETAIL))
    first, second = (resize(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), side, side) for picture in (first, second))
    second = _turns(second)[candidate.turn]
    edges = [cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((3, 3))) for grey in (first, second)]
    allowed = 10 + np.minimum(0.5 * np.minimum(*edges), 0.18 * np.ptp(first))  # resizing moves edges, but adds none
    gaps = cv2.absdiff(first, second)
    return bool((gaps <= allowed).all() and gaps.mean() < 0.5 * first.std())  # faint noise is no likeness


def _differ_in_colour(first: np.ndarray, second: np.ndarray, turn: int) -> bool:
    """Tests whether a region of two (H, W, 3) pictures differs in hue, which grey hides. A grey copy has no hue."""

    def chroma(picture: np.ndarray) -> np.ndarray:
        planes = cv2.split(cv2.cvtColor(picture, cv2.COLOR_RGB2YCrCb))[1:]
        return np.stack([resize(plane, _SIDE, _SIDE) for plane in planes]) - 128.0

    one = chroma(first)
    other = np.stack([_turns(plane)[turn] for plane in chroma(second)])
    saturation = min(np.abs(one).max(), np.abs(other).max())
    return bool(saturation > 2 and np.abs(one - other).max() > 12 + saturation / 5)


def _differ_in_tint_alone(first: np.ndarray, second: np.ndarray) -> bool:
    """Tests whether two (H, W, 3) pictures differ only by an even shift of colour, which saving never causes."""
    if first.shape != second.shape:
        return False
    step = 1 + max(first.shape) // (8 * _DETAIL)
    gaps = first[::step, ::step].astype(np.int16) - second[::step, ::step]
    shift = np.abs(np.median(gaps, axis=(0, 1))).max()
    return bool(shift >= 1 and np.abs(gaps).max() <= shift + 4)
