"""Two detectors' boxes, fused in pairs."""

import numpy as np
import pytest
import torch

from cst_d2.ensemble.pairing import fuse_in_pairs
from cst_d2.ensemble.voting import vote
from cst_d2.structures.detections import Detections


def fused(*members):
    tables = [torch.tensor(np.reshape(rows, (-1, 6))).float() for rows in members]
    boxes, scores, classes = fuse_in_pairs(*([rows[:, :4], rows[:, 4], rows[:, 5].long()] for rows in tables), 0.6)
    return torch.column_stack([boxes, scores, classes])[scores > 0].numpy()


def test_a_fusion_worked_by_hand():
    first = [[0, 0, 10, 10, 0.6, 0], [0, 0, 10, 6, 0.1, 0]]
    second = [[0, 0, 10, 8, 0.2, 0], [0, 0, 10, 10, 0.3, 1]]
    expected = [[0, 0, 10, 9.5, (0.6 + 0.2 * 0.8) / 2, 0], [0, 0, 10, 10, 0.15, 1], [0, 0, 10, 6, 0.05, 0]]
    assert fused(first, second) == pytest.approx(np.array(expected))
    assert fused(second, first) == pytest.approx(np.array(expected))


@pytest.mark.parametrize("seed", range(6))
def test_objects_that_lie_apart_are_fused_as_in_a_vote(seed):
    rng = np.random.default_rng(seed)
    members = []
    for count in rng.integers(0, 9, 2) * (seed > 0):
        boxes = 50 * rng.permutation(9)[:count, None] + [0, 0, 20, 20] + rng.uniform(-3, 3, (count, 4))
        members.append(np.column_stack([boxes, rng.uniform(0.1, 1, count), rng.random(count) < 0.2]))
    filled = [np.vstack([rows, [[-9, -9, -8, -8, 0.01, 5]]]) for rows in members]
    voted = vote([Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int)) for rows in filled])[:-1]
    expected = np.column_stack([voted.boxes, voted.scores, voted.classes])[np.argsort(-voted.scores)]
    np.testing.assert_allclose(fused(*members), expected, atol=1e-3)
