"""Local features of images, and a search for the images that have features in common.

A feature is a corner, described by the small patch around it, which is turned to the direction of its gradient. Such
patches are found several times as quickly as SIFT's features, and can be made equal in a mirror image.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from cst_d2.media.images import read_header, read_image
from cst_d2.splitting.neighbours import NeighbourSearch

WORKING_SIDE = 256  # pixels along the longer side of the picture in which features are found
_MOST_ENLARGEMENT = 2.0  # of an image that is smaller than that
_LEVELS, _LEVEL_STEP = 6, 2 ** (1 / 3)  # of the pyramid; each level is smaller than the last by this factor
_CORNER_DISTANCE = 11  # pixels between two corners of a level, so that every strip of a picture has some
_PATCH_SIDE, _SAMPLE_STEP = 8, 2  # samples a side of a patch, and pixels between them
_MARGIN = _SAMPLE_STEP * (_PATCH_SIDE - 1) // 2  # pixels along the border that cannot be the middle of a patch
_FREQUENCIES = 6  # along each side of a patch, that its descriptor keeps
_DESCRIPTOR_NORM = 127

_NEIGHBOURS = 3  # the nearest features that each feature of a query votes for
_MOST_DISTANCE = 0.5 * _DESCRIPTOR_NORM  # between two descriptors of one spot
_TURN_BINS = 12
_POSE_BINS = 2 * _LEVELS, 2, _TURN_BINS  # how one image is scaled, mirrored and turned against another
_POSE_COUNT = math.prod(_POSE_BINS)
_FEWEST_VOTES = 4


class Features(NamedTuple):
    """The features of one image."""

    points: np.ndarray  # (N, 2) float32: x and y in the image's `working_picture`
    descriptors: np.ndarray  # (N, 36) int8, unchanged by mirroring, turning, resizing and brightening
    levels: np.ndarray  # (N,) int8: the level of the pyramid
    angles: np.ndarray  # (N,) float32: the direction of the patch, in radians
    is_mirrored: np.ndarray  # (N,) bool: whether the descriptor is that of the patch's mirror image


def working_picture(file: str) -> np.ndarray:
    """Reads an image as (H, W) 8-bit grey levels, with a longer side of `WORKING_SIDE` pixels unless it is tiny."""
    header = read_header(file)
    short_side = math.ceil(WORKING_SIDE * min(header.width, header.height) / max(header.width, header.height))
    grey = cv2.cvtColor(read_image(file, at_least=short_side), cv2.COLOR_RGB2GRAY)
    height, width = grey.shape
    scale = min(_MOST_ENLARGEMENT, WORKING_SIDE / max(height, width))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return cv2.resize(grey, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)


def find_features(picture: np.ndarray) -> Features:
    """Detects and describes the corners of (H, W) grey levels, at every level of a pyramid."""
    height, width = picture.shape
    level_picture: np.ndarray = picture.astype(np.float32)
    by_level = []
    for level in range(_LEVELS):
        size = np.maximum(1, np.round(np.array([width, height]) / _LEVEL_STEP**level)).astype(int)
        level_picture = cv2.resize(level_picture, size.tolist(), interpolation=cv2.INTER_LINEAR)
        smooth = cv2.GaussianBlur(level_picture, (7, 7), 1.2)
        corners = _find_corners(smooth)
        angles = _gradient_directions(smooth, corners)
        patches = _sample_patches(smooth, corners, angles)
        points = (corners + 0.5) * (width, height) / size - 0.5
        levels = np.full(len(corners), level, np.int8)
        by_level.append((points.astype(np.float32), patches, levels, angles))
    points, patches, levels, angles = map(np.concatenate, zip(*by_level, strict=True))
    descriptors, is_mirrored = _describe(patches)
    return Features(points, descriptors, levels, angles, is_mirrored)


def _find_corners(picture: np.ndarray) -> np.ndarray:
    """Returns the (N, 2) positions of Shi and Tomasi's corners. Faint ones count, since a strip may have no others."""
    inside = np.zeros(picture.shape, np.uint8)
    inside[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN] = 1
    corners = cv2.goodFeaturesToTrack(picture, 0, qualityLevel=0.001, minDistance=_CORNER_DISTANCE, mask=inside)
    return np.empty((0, 2), np.float32) if corners is None else corners.reshape(-1, 2)


def _gradient_directions(picture: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns the (N,) directions in which the surroundings of (N, 2) points grow brighter."""
    blurred = cv2.GaussianBlur(picture, (13, 13), 3)
    x, y = points.astype(int).T
    return np.arctan2(blurred[y + 1, x] - blurred[y - 1, x], blurred[y, x + 1] - blurred[y, x - 1])


def _sample_patches(picture: np.ndarray, points: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Returns an (N, 8, 8) patch around each of (N, 2) points, whose rows run in the direction of its angle."""
    if not len(points):
        return np.empty((0, _PATCH_SIDE, _PATCH_SIDE), np.float32)
    steps = _SAMPLE_STEP * (np.arange(_PATCH_SIDE) - (_PATCH_SIDE - 1) / 2)
    offsets = (steps + 1j * steps[:, None]).ravel().astype(np.complex64)  # x + iy, so that a product turns them
    spots = points.view(np.complex64) + np.exp(1j * angles)[:, None] * offsets
    samples = cv2.remap(picture, spots.real, spots.imag, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return samples.reshape(-1, _PATCH_SIDE, _PATCH_SIDE)


def _describe(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns (N, 36) descriptors of (N, 8, 8) patches, and whether each patch was mirrored for it.

    A descriptor holds the lowest frequencies of the cosine transform. Each is weighted by its height, which drops the
    mean brightness, and keeps the coarse shape that all corners have from drowning the detail.
    """
    spectra = (patches.reshape(-1, _PATCH_SIDE**2) @ _weighted_basis()).reshape(-1, _FREQUENCIES, _FREQUENCIES)

    # Mirroring a patch negates the odd rows of its spectrum. Of the two spectra, we take the one with a positive term.
    is_mirrored = spectra[:, 1, 1] < 0
    spectra[is_mirrored, 1::2] *= -1

    descriptors = spectra.reshape(-1, _FREQUENCIES**2)
    descriptors *= _DESCRIPTOR_NORM / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6)
    return descriptors.round().astype(np.int8), is_mirrored


@cache
def _weighted_basis() -> np.ndarray:
    """Returns the (64, 36) matrix that takes a flat patch to its lowest frequencies, each times its height."""
    basis = cv2.dct(np.eye(_PATCH_SIDE, dtype=np.float32), flags=cv2.DCT_ROWS)[:, :_FREQUENCIES]
    frequencies = np.arange(_FREQUENCIES, dtype=np.float32)
    return np.kron(basis, basis) * np.hypot(frequencies, frequencies[:, None]).ravel()


class FeatureIndex:
    """Finds the images that have features like those of a query image, in logarithmic time for each feature.

    Every feature votes by itself, so two images that share only a strip find each other. Votes add up only if they
    agree on how one image is scaled, mirrored and turned against the other, which chance matches seldom do.

    Args:
        images: The features of the images to search among; at least one.
    """

    def __init__(self, images: Sequence[Features]) -> None:
        self._owners = np.repeat(np.arange(len(images)), [len(image.points) for image in images])
        self._features = Features(*map(np.concatenate, zip(*images, strict=True)))
        self._search = NeighbourSearch(self._features.descriptors)

    def nearest(self, query: Features, count: int) -> list[int]:
        """Returns the positions of up to `count` images, those with most features like the query's first."""
        neighbours, distances = self._search.nearest(query.descriptors, _NEIGHBOURS, effort=8)
        own, column = np.nonzero(distances < _MOST_DISTANCE)
        other = neighbours[own, column]
        poses = _relative_poses(query, own, self._features, other)

        ballots, votes = np.unique(self._owners[other] * _POSE_COUNT + poses, return_counts=True)
        by_votes = np.argsort(-votes, kind="stable")[: np.count_nonzero(votes >= _FEWEST_VOTES)]
        images = (ballots[by_votes] // _POSE_COUNT).tolist()
        return list(dict.fromkeys(images))[:count]


def matching_points(first: Features, second: Features) -> tuple[np.ndarray, np.ndarray, bool]:
    """Matches the features of two images, and keeps the matches that agree with the commonest pose.

    Returns:
        The matched points of the first image and those of the second, both (M, 2), and whether the pose is mirrored.
    """
    if not (len(first.points) and len(second.points)):
        return first.points[:0], second.points[:0], False
    products = first.descriptors.astype(np.float32) @ second.descriptors.astype(np.float32).T
    nearest = products.argmax(axis=1)
    best_products = products[np.arange(len(nearest)), nearest]
    is_mutual = best_products == products.max(axis=0)[nearest]
    is_close = best_products > _DESCRIPTOR_NORM**2 - _MOST_DISTANCE**2 / 2
    own = np.flatnonzero(is_mutual & is_close)
    other = nearest[own]

    poses = _relative_poses(first, own, second, other)
    scales, mirrors, turns = np.unravel_index(poses, _POSE_BINS)
    scale, mirror, turn = np.unravel_index(np.bincount(poses, minlength=1).argmax(), _POSE_BINS)
    # The true scale or turn may lie between two bins, so those on either side agree too.
    agrees = (np.abs(scales - scale) <= 1) & (mirrors == mirror) & ((turns - turn + 1) % _TURN_BINS <= 2)
    return first.points[own[agrees]], second.points[other[agrees]], bool(mirror)


def _relative_poses(first: Features, own: np.ndarray, second: Features, other: np.ndarray) -> np.ndarray:
    """Returns a bin's number for each match: how it says that the second image is scaled, mirrored and turned.

    Args:
        first: The features of one image.
        own: (M,) positions among them.
        second: Other features.
        other: (M,) positions among those, of the features that match.
    """
    scale_bins = second.levels[other] - first.levels[own] + _LEVELS
    is_mirrored = first.is_mirrored[own] != second.is_mirrored[other]
    turns = second.angles[other] + np.where(is_mirrored, first.angles[own], -first.angles[own])
    turn_bins = np.round(turns / (2 * np.pi) * _TURN_BINS).astype(int) % _TURN_BINS
    return np.ravel_multi_index((scale_bins, is_mirrored, turn_bins), _POSE_BINS)
