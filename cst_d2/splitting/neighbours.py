"""Approximate nearest neighbours of vectors, which keep the searches for copies and overlaps near linear."""

import cv2
import numpy as np

_KD_TREES = 1  # FLANN's number for the algorithm


class NeighbourSearch:
    """FLANN's randomised k-d tree, drawn with a fixed seed.

    Args:
        vectors: (N, D) vectors to search among. There may be none.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        self._count = len(vectors)
        if self._count:
            cv2.setRNGSeed(0)
            self._tree = cv2.flann.Index(vectors.astype(np.float32), {"algorithm": _KD_TREES, "trees": 1})

    def nearest(self, queries: np.ndarray, count: int, *, effort: int) -> tuple[np.ndarray, np.ndarray]:
        """Finds the nearest vectors of each query.

        Args:
            queries: (Q, D) vectors.
            count: How many neighbours to find for each; fewer come back if there are fewer vectors.
            effort: How many vectors each query is compared with.

        Returns:
            The neighbours' positions and their Euclidean distances, both (Q, count), the nearest first.
        """
        count = min(count, self._count)
        if not (count and len(queries)):
            return np.empty((len(queries), count), int), np.empty((len(queries), count))
        positions, squares = self._tree.knnSearch(queries.astype(np.float32), count, params={"checks": effort})
        return positions, np.sqrt(squares)
