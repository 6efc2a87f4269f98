import numpy as np
import pytest
import torch
from helpers import instances

from cst_d2.data.transforms.mixing import MixUpCopyPaste


def flat(value, height=80, width=100):
    return torch.full((height, width, 3), value, dtype=torch.uint8).permute(2, 0, 1)


def painted(boxes, classes):
    """A black labelled view in which an object of class k has the value 50 (k + 1)."""
    image = flat(0)
    for (x1, y1, x2, y2), category in zip(boxes, classes, strict=True):
        image[:, y1:y2, x1:x2] = 50 * (category + 1)
    return [image], [instances(boxes, classes, (80, 100))]


def pseudo(boxes, classes, weights):
    labels = instances(boxes, classes, (80, 100), gt_weights=weights, scores=weights)
    labels.gt_ignore = torch.zeros(len(boxes), dtype=torch.bool)
    return labels


def test_a_blend_is_the_mean_where_both_images_are_and_has_the_labels_of_both():
    images = [flat(100, 80, 60), flat(200, 40, 100)]
    (first, _), (mix, _) = MixUpCopyPaste([], [], 1, 0, np.random.default_rng(0))(images)
    assert first[0, [0, 0, 79, 79], [0, 99, 0, 99]].tolist() == [150, 200, 100, 114]
    labels = mix.labels([pseudo([[1, 2, 9, 9]], [0], [0.5]), pseudo([[70, 2, 90, 9]], [2], [0.25])])
    assert labels.image_size == (80, 100) and labels.gt_boxes.tensor[:, 0].tolist() == [1, 70]
    assert (labels.gt_classes.tolist(), labels.gt_weights.tolist()) == ([0, 2], [0.5, 0.25])
    assert images[0].unique().tolist() == [100]


@pytest.mark.parametrize("seed", range(20))
def test_every_box_that_counts_shows_its_object_and_nothing_pasted_goes_unmarked(seed):
    source = painted([[10, 10, 30, 26], [60, 40, 76, 60]], [0, 1])
    below = flat(0)
    below[:, 30:50, 40:60] = 150
    (image,), (mix,) = MixUpCopyPaste(*source, 0, 6, np.random.default_rng(seed))([below])
    labels = mix.labels([pseudo([[40, 30, 60, 50]], [2], [0.5])], loose=True)
    assert labels.gt_loose.tolist() == [True] + [False] * len(mix.patches)
    assert labels.gt_weights.tolist() == [0.5] + [1] * len(mix.patches) and len(mix.patches) >= 4
    rest = image[0].clone()
    for box, category, ignored in zip(labels.gt_boxes.tensor, labels.gt_classes, labels.gt_ignore, strict=True):
        x1, y1, x2, y2 = box.round().long().tolist()
        share = ((image[0, y1:y2, x1:x2].float() - 50 * (category + 1)).abs() <= 25 * (category + 1) / 2).float().mean()
        assert ignored or share > 0.55
        rest[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = 0
    assert not rest.any()


def test_a_neighbour_that_comes_along_is_not_background():
    source = painted([[20, 20, 60, 50], [30, 30, 40, 40], [0, 0, 8, 8]], [0, 1, 2])
    seen = set()
    for seed in range(10):
        _, (mix,) = MixUpCopyPaste(*source, 0, 1, np.random.default_rng(seed))([flat(0)])
        seen.add((int(mix.pasted.gt_classes[0]), *mix.pasted.gt_ignore.tolist()))
    assert seen == {(0, False, True), (1, False)}  # and never the object at the border


def test_a_rare_class_is_pasted_as_often_as_a_common_one_and_half_the_image_stays():
    source = painted([[5 + 9 * at, 5, 11 + 9 * at, 11] for at in range(10)], [0] * 9 + [1])
    _, mixes = MixUpCopyPaste(*source, 0, 100, np.random.default_rng(0))([flat(0)] * 10)
    assert torch.cat([each.pasted.gt_classes for each in mixes]).float().mean() == pytest.approx(0.5, abs=0.08)
    assert all(3600 < (each.patches[:, 2:] - each.patches[:, :2]).prod(1).sum() <= 4000 for each in mixes)


def test_without_objects_or_a_second_image_nothing_changes():
    (image,), (mix,) = MixUpCopyPaste([flat(0)], [instances([], [])], 1, 6, np.random.default_rng(0))([flat(7)])
    assert torch.equal(image, flat(7)) and len(mix.labels([pseudo([], [], [])])) == 0
