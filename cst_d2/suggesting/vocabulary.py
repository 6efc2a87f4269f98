"""The kinds of patches that a pool of images shows, and how much of each kind an image has."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from cst_d2.suggesting.patches import Patches

_IMAGES, _POINTS = 500, 20_000  # the words are learned from so many patches of the first so many images
_WORDS, _AXES, _ITERATIONS = 384, 64, 6
_WIDTH = 0.1  # a patch of one word counts for another by exp((their cosine - 1) / _WIDTH)
_MOST_ATTENTION = 4  # times the mean. A ViT parks much of its attention on a few patches of background
_LEAST_COSINE = 0.3  # of a patch and its word. A plain background is never salient, and so has no word
_USUAL = 2  # the amount of a word in a usual image that shows it
_CELLS, _LAYOUT_AXES = 4, 16


class Contents(NamedTuple):
    amounts: np.ndarray  # (N, K): of each visual word in each image
    weights: np.ndarray  # (K,): what each word is worth
    layouts: np.ndarray  # (N, L): coarse features by place, of length 1. Those of near-copies are almost the same


def describe(images: Iterable[Patches]) -> Contents:
    """The images should come in a random order. All but the first few hundred are held one at a time."""
    rest = iter(images)
    vocabulary = _Vocabulary(first := list(islice(rest, _IMAGES)))
    amounts, layouts = map(np.stack, zip(*map(vocabulary.describe, chain(first, rest)), strict=True))
    usual = np.einsum("nk,nk->k", amounts, amounts) / (amounts.sum(axis=0) + 1e-6)
    amounts *= _USUAL / (usual @ vocabulary.weights + 1e-6)
    layouts -= layouts.mean(axis=0)  # which takes away the background of a fixed camera
    return Contents(amounts, vocabulary.weights, _unit(layouts))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)


def _salience(features: np.ndarray, attention: np.ndarray) -> np.ndarray:
    """High where a patch draws attention and differs from its neighbours: on small objects, and on large ones' rims."""
    contrast = np.square(features - cv2.blur(features, (3, 3))).sum(axis=2, dtype=np.float64)
    return ((attention * attention.size).clip(max=_MOST_ATTENTION) * contrast).ravel()


class _Vocabulary:
    """The words are the centres of a spherical k-means of salient patches, on the features' principal axes."""

    def __init__(self, images: Sequence[Patches]) -> None:
        rng, step = np.random.default_rng(0), 1 + len(images) * images[0].attention.size // _POINTS
        spread = np.concatenate([np.concatenate(image.features)[rng.integers(step) :: step] for image in images])
        self._mean = spread.mean(axis=0, dtype=np.float32)
        self._axes = np.linalg.eigh((spread - self._mean).T @ (spread - self._mean))[1][:, ::-1][:, :_AXES].copy()
        maps = [self._project(image.features) for image in images]
        chances = (
            np.concatenate([*map(_salience, maps, (image.attention for image in images), strict=False)]) ** 2 + 1e-20
        )
        points = np.concatenate([each.reshape(-1, each.shape[2]) for each in maps])
        points = _unit(points[rng.choice(len(chances), _POINTS, p=chances / chances.sum())])
        self._words = points[:_WORDS]
        for _ in range(_ITERATIONS):
            sums = 1e-3 * self._words  # a word without patches stays where it is
            np.add.at(sums, (points @ self._words.T).argmax(axis=1), points)
            self._words = _unit(sums)
        self._kinship = np.exp((self._words @ self._words.T - 1) / _WIDTH)
        mass = self._count(points)
        weights = mass / np.sqrt(
            self._kinship @ mass + 1e-6
        )  # so a kind of object is worth the square root of its frequency
        self.weights = weights / (weights.sum() + 1e-6)

    def _project(self, features: np.ndarray) -> np.ndarray:
        return (features.astype(np.float32) - self._mean) @ self._axes

    def _count(self, points: np.ndarray) -> np.ndarray:
        cosines = _unit(points.reshape(-1, points.shape[-1])) @ self._words.T
        return np.bincount(cosines.argmax(axis=1)[cosines.max(axis=1) > _LEAST_COSINE], minlength=_WORDS).astype(
            np.float32
        )

    def describe(self, image: Patches) -> tuple[np.ndarray, np.ndarray]:
        points = self._project(image.features)
        layout = F.adaptive_avg_pool2d(torch.from_numpy(points[..., :_LAYOUT_AXES]).movedim(2, 0), _CELLS)
        return self._count(points) @ self._kinship, layout.numpy().ravel()
