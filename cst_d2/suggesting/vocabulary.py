"""Describes images as bags of visual words: the kinds of patches that a pool shows, and how much of each one has."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from cst_d2.suggesting.patches import Patches

_LEARNING_IMAGES = 500  # the words are learned from the first so many images
_LEARNING_PATCHES = 20_000  # and from so many of their patches
_WORD_COUNT = 384
_AXIS_COUNT = 64  # the principal axes of the features that are kept
_KMEANS_ITERATIONS = 6
_KINSHIP_WIDTH = 0.1  # a patch of one word counts for another by exp((their cosine - 1) / this)
_MOST_ATTENTION = 4  # times the mean. A ViT parks much of its attention on a few patches of background
_LEAST_COSINE = 0.3  # of a patch and its word. A plain background is never salient, and so has no word
_USUAL_AMOUNT = 2  # of a word, in a usual image that shows it
_LAYOUT_CELLS = 4  # along each side of an image
_LAYOUT_AXES = 16


class Contents(NamedTuple):
    """What N images show, in K visual words."""

    amounts: np.ndarray  # (N, K): of each word in each image
    weights: np.ndarray  # (K,): what each word is worth. They sum to 1
    layouts: np.ndarray  # (N, L): coarse features by place, of length 1. Those of near-copies are almost the same


def describe(images: Iterable[Patches]) -> Contents:
    """Learns visual words from encoded images, and counts them in each.

    Args:
        images: In a random order, since the words come from the first few hundred. Only those are held in memory.
    """
    later_images = iter(images)
    first_images = list(islice(later_images, _LEARNING_IMAGES))
    vocabulary = _Vocabulary(first_images)
    descriptions = [vocabulary.describe(image) for image in chain(first_images, later_images)]
    amounts = np.stack([image_amounts for image_amounts, _ in descriptions])
    layouts = np.stack([layout for _, layout in descriptions])

    # Each word's mean amount, with every image weighted by how much of the word it shows.
    usual_amounts = np.einsum("nk,nk->k", amounts, amounts) / (amounts.sum(axis=0) + 1e-6)
    amounts *= _USUAL_AMOUNT / (usual_amounts @ vocabulary.weights + 1e-6)
    layouts -= layouts.mean(axis=0)  # which takes away the background of a fixed camera
    return Contents(amounts, vocabulary.weights, _unit(layouts))


class _Vocabulary:
    """The centres of a spherical k-means of salient patches, on the principal axes of their features."""

    def __init__(self, images: Sequence[Patches]) -> None:
        rng = np.random.default_rng(0)
        self._mean, self._axes = _principal_axes(images, rng)
        patches = self._draw_salient_patches(images, rng)
        self._words = _spherical_kmeans(patches)
        self._kinship = np.exp((self._words @ self._words.T - 1) / _KINSHIP_WIDTH)

        # With these weights, the words of one kind of object together are worth the square root of its frequency.
        counts = self._count_words(patches)
        weights = counts / np.sqrt(self._kinship @ counts + 1e-6)
        self.weights = weights / (weights.sum() + 1e-6)

    def describe(self, image: Patches) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (K,) amounts of the words in an image, and its (L,) layout."""
        grid = self._project(image.features)
        amounts = self._count_words(grid.reshape(-1, grid.shape[2])) @ self._kinship
        channels_first = torch.from_numpy(grid[..., :_LAYOUT_AXES]).movedim(2, 0)
        return amounts, F.adaptive_avg_pool2d(channels_first, _LAYOUT_CELLS).numpy().ravel()

    def _project(self, features: np.ndarray) -> np.ndarray:
        return (features.astype(np.float32) - self._mean) @ self._axes

    def _draw_salient_patches(self, images: Sequence[Patches], rng: np.random.Generator) -> np.ndarray:
        """Returns (P, A) projected patches of length 1, each drawn by the square of its salience."""
        grids = [self._project(image.features) for image in images]
        salience = np.concatenate([_salience(grid, image.attention) for grid, image in zip(grids, images, strict=True)])
        chances = salience**2 + 1e-20
        patches = np.concatenate([grid.reshape(-1, grid.shape[2]) for grid in grids])
        return _unit(patches[rng.choice(len(chances), _LEARNING_PATCHES, p=chances / chances.sum())])

    def _count_words(self, patches: np.ndarray) -> np.ndarray:
        """Returns (K,): for how many of the (P, A) projected patches each word is the nearest, and near enough."""
        cosines = _unit(patches) @ self._words.T
        has_word = cosines.max(axis=1) > _LEAST_COSINE
        return np.bincount(cosines.argmax(axis=1)[has_word], minlength=_WORD_COUNT).astype(np.float32)


def _principal_axes(images: Sequence[Patches], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (D,) mean and the (D, A) principal axes of evenly spread patches of the images."""
    step = 1 + len(images) * images[0].attention.size // _LEARNING_PATCHES
    by_image = [image.features.reshape(-1, image.features.shape[2]) for image in images]
    features = np.concatenate([image_features[rng.integers(step) :: step] for image_features in by_image])
    mean = features.mean(axis=0, dtype=np.float32)
    centred = features - mean
    _, weakest_first = np.linalg.eigh(centred.T @ centred)
    return mean, weakest_first[:, ::-1][:, :_AXIS_COUNT].copy()


def _spherical_kmeans(patches: np.ndarray) -> np.ndarray:
    """Returns (K, A) centres of length 1, for (P, A) patches of length 1 that come in a random order."""
    centres = patches[:_WORD_COUNT]
    for _ in range(_KMEANS_ITERATIONS):
        nearest = (patches @ centres.T).argmax(axis=1)
        sums = 1e-3 * centres  # a centre without patches stays where it is
        np.add.at(sums, nearest, patches)
        centres = _unit(sums)
    return centres


def _salience(grid: np.ndarray, attention: np.ndarray) -> np.ndarray:
    """Returns (h · w,), high where a patch draws attention and differs from its neighbours.

    That is so on small objects, and on the rims of large ones.
    """
    contrast = np.square(grid - cv2.blur(grid, (3, 3))).sum(axis=2, dtype=np.float64)
    relative_attention = (attention * attention.size).clip(max=_MOST_ATTENTION)
    return (relative_attention * contrast).ravel()


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)
