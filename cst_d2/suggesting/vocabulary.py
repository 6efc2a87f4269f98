"""The kinds of patches that a pool of images shows, and how much of each kind an image has."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional as F

from cst_d2.suggesting.patches import Patches

_WORDS, _AXES, _FITTED = 384, 64, 20_000
_WIDTH = 0.1  # a patch counts for a word by exp((cosine - 1) / _WIDTH)
_LAYOUT, _LAYOUT_AXES = 4, 16


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)


class Vocabulary:
    """Words are the k-means centres of the patches of `images`. `weights` (K,) sum to 1."""

    def __init__(self, images: Sequence[Patches]) -> None:
        rng, each = np.random.default_rng(0), -(-_FITTED // len(images))
        rows = []
        for features, attention in images:
            chances = attention.clip(max=4).ravel().astype(np.float64)
            rows.append(features.reshape(len(chances), -1)[rng.choice(len(chances), each, p=chances / chances.sum())])
        points = rng.permutation(np.concatenate(rows)[:, -features.shape[2] // 2 :]).astype(np.float32)
        self._mean = points.mean(axis=0)
        points -= self._mean
        self._axes = np.linalg.eigh(points.T @ points)[1][:, ::-1][:, :_AXES].copy()
        points = _unit(points @ self._axes)
        self._words = points[:_WORDS]
        for _ in range(6):
            sums = 1e-3 * self._words
            np.add.at(sums, (points @ self._words.T).argmax(axis=1), points)
            self._words = _unit(sums)
        self._kinship = np.exp((self._words @ self._words.T - 1) / _WIDTH)
        mass = np.bincount((points @ self._words.T).argmax(axis=1), minlength=_WORDS)
        weights = mass / np.sqrt(self._kinship @ mass + 1e-6)
        self.weights = (weights / weights.sum()).astype(np.float32)

    def describe(self, image: Patches) -> tuple[np.ndarray, np.ndarray]:
        """The image's amount of each word, (K,), and its layout: coarse features by place, as one vector."""
        points = (image.features[..., -len(self._mean) :].astype(np.float32) - self._mean) @ self._axes
        counts = np.bincount((points @ self._words.T).argmax(axis=2).ravel(), minlength=_WORDS).astype(np.float32)
        layout = F.adaptive_avg_pool2d(torch.from_numpy(points[..., :_LAYOUT_AXES]).movedim(2, 0), _LAYOUT).numpy()
        return counts @ self._kinship, layout.ravel()
