"""The checksum in a model's boxes."""

import numpy as np
import pytest

from cst_d2.datasets.seal import CVAT, FINE, has_seal, seal
from cst_d2.structures.detections import Detections

CLASSES = ["cat", "dog"]


def random_detections(rng, size):
    count = rng.integers(1, 9)
    corners = np.sort(rng.uniform(-0.1, 1.1, (count, 2, 2)).clip(0, 1) * size, axis=1)  # some touch the edges
    return Detections(corners.reshape(-1, 4).astype(np.float32), rng.random(count), rng.integers(2, size=count))


@pytest.mark.parametrize(("precision", "most_shift"), [(FINE, 0.0101), (CVAT, 0.101)])
def test_a_seal_survives_writing_and_reordering_and_hardly_moves_a_box(precision, most_shift):
    rng = np.random.default_rng(0)
    for _ in range(200):
        size = tuple(rng.integers(16, 13_000, 2))
        detections = random_detections(rng, size)
        sealed = seal(detections, CLASSES, size, precision)
        assert np.abs(sealed.boxes - detections.boxes).max() <= most_shift
        assert (sealed.boxes >= 0).all() and (sealed.boxes <= size * 2).all()
        shuffled = sealed[rng.permutation(len(sealed))]
        as_fractions = (shuffled.boxes / (size * 2)).round(10)
        assert has_seal((as_fractions * (size * 2)).tolist(), [CLASSES[at] for at in shuffled.classes], precision)


def test_any_edit_breaks_the_seal():
    rng = np.random.default_rng(1)
    for _ in range(200):
        sealed = seal(random_detections(rng, (640, 480)), CLASSES, (640, 480))
        boxes, names = sealed.boxes.tolist(), [CLASSES[at] for at in sealed.classes]
        assert not has_seal([*boxes, [1, 2, 3, 4]], [*names, "cat"])
        assert not has_seal([np.add(boxes[0], [1, 0, 0, 0]).tolist(), *boxes[1:]], names)
        assert not has_seal(boxes, ["bird", *names[1:]])
        assert len(boxes) == 1 or not has_seal(boxes[1:], names[1:])


@pytest.mark.parametrize("decimals", [0, 2, 6])
def test_a_persons_single_boxes_are_not_sealed_by_chance(decimals):
    boxes = np.random.default_rng(2).uniform(0, 1000, (10_000, 1, 4)).round(decimals)
    assert not any(has_seal(box, ["egg"]) for box in boxes.tolist())


def test_a_coordinate_that_is_no_number_is_not_sealed():
    assert not any(has_seal([[0, 0, 1, value]], ["cat"]) for value in (np.nan, np.inf))
