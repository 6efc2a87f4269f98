"""Local features of images, and a search for the images that have features in common."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cst_d2.media.images import read_image
from cst_d2.splitting.neighbours import NeighbourSearch

WORKING_SIDE = 256  # pixels along the longer side, at most, of the picture in which features are found
_MOST_FEATURES = 400  # of one image
_GRID = 8  # features are taken evenly from this many cells a side, so that every strip of an image has some
_DESCRIPTOR_LENGTH = 48
_PROJECTION = np.linalg.qr(np.random.default_rng(0).normal(size=(128, _DESCRIPTOR_LENGTH)))[0].astype(np.float32)
_NEIGHBOURS = 4  # the nearest features that each feature of a query votes for
_CHANCE_DISTANCE = 50.0  # between descriptors. A vote counts 1 at no distance, and nothing from this one on
_FEWEST_VOTES = 0.5


class Features(NamedTuple):
    """The SIFT features of one image."""

    points: np.ndarray  # (N, 2) float32: x and y in the image's `working_picture`
    descriptors: np.ndarray  # (N, 48) int8, unchanged by mirroring, turning, resizing and brightening


def working_picture(file: str) -> np.ndarray:
    """Read an image as (H, W) 8-bit grey levels, shrunk to at most `WORKING_SIDE` pixels a side."""
    grey = cv2.cvtColor(read_image(file, at_least=WORKING_SIDE), cv2.COLOR_RGB2GRAY)
    height, width = grey.shape
    scale = min(1.0, WORKING_SIDE / max(height, width))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return cv2.resize(grey, size, interpolation=cv2.INTER_AREA)


def find_features(file: str) -> Features:
    """Detect and describe up to 400 features of an image file, spread over the whole picture."""
    picture = working_picture(file)
    full_range = cv2.normalize(picture, picture, 0, 255, cv2.NORM_MINMAX)
    sift = cv2.SIFT.create(contrastThreshold=0.004, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(full_range, None)
    if not keypoints:
        return Features(np.empty((0, 2), np.float32), np.empty((0, _DESCRIPTOR_LENGTH), np.int8))
    points = np.array([keypoint.pt for keypoint in keypoints], np.float32)
    strengths = np.array([keypoint.response for keypoint in keypoints])
    kept = _strongest_of_each_cell(points / picture.shape[::-1], strengths)[:_MOST_FEATURES]
    return Features(points[kept], _mirror_invariant(descriptors[kept]))


def _strongest_of_each_cell(points: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Order (N, 2) points in the unit square: the strongest of every grid cell, then the second strongest, and on."""
    columns, rows = (points * _GRID).astype(int).T
    cells = rows * _GRID + columns
    by_cell = np.lexsort((-strengths, cells))
    first_of_cell = np.searchsorted(cells[by_cell], cells[by_cell])
    rank_in_cell = np.arange(len(cells)) - first_of_cell
    return by_cell[np.argsort(rank_in_cell, kind="stable")]


def _mirror_invariant(descriptors: np.ndarray) -> np.ndarray:
    """Shorten (N, 128) SIFT descriptors to (N, 48) that are the same in a mirror image.

    A descriptor holds 4 × 4 histograms of 8 directions. Mirroring swaps its upper and lower half and reverses the
    directions, which changes neither the halves' sum nor the size of their difference.
    """
    roots = np.sqrt(descriptors / (descriptors.sum(axis=1, keepdims=True) + 1e-6))  # RootSIFT, of length 1
    histograms = roots.reshape(-1, 4, 4, 8)
    upper = histograms[:, :2]
    lower = histograms[:, :1:-1][..., -np.arange(8)]
    symmetric = np.concatenate([upper + lower, np.abs(upper - lower)], axis=1).reshape(-1, 128)
    return np.round(200 * symmetric @ _PROJECTION).clip(-127, 127).astype(np.int8)


class FeatureIndex:
    """Finds the images that have features like those of a query image, in logarithmic time for each feature.

    Every feature votes by itself, so two images that share only a strip find each other.

    Args:
        images: the features of the images to search among; at least one.
    """

    def __init__(self, images: Sequence[Features]) -> None:
        self._owners = np.repeat(np.arange(len(images)), [len(image.points) for image in images])
        self._search = NeighbourSearch(np.concatenate([image.descriptors for image in images]))

    def nearest(self, query: Features, count: int) -> list[int]:
        """Return the positions of up to `count` images, those with most features like the query's first."""
        neighbours, distances = self._search.nearest(query.descriptors, _NEIGHBOURS, effort=24)
        weights = np.clip(1 - distances / _CHANCE_DISTANCE, 0, None) ** 2
        images, positions = np.unique(self._owners[neighbours], return_inverse=True)
        votes = np.bincount(positions.ravel(), weights.ravel())
        best = np.argsort(-votes, kind="stable")[:count]
        return images[best[votes[best] >= _FEWEST_VOTES]].tolist()
