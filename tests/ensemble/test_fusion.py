import numpy as np
import pytest
from helpers import detections

from cst_d2.ensemble.fusion import fuse
from cst_d2.utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("error")
FIRST, SECOND = detections([-20, 100, 300, 700, 0.9, 1]), detections([20, 140, 340, 740, 0.3, 1])


def test_pixel_boxes_are_averaged_by_score_also_across_the_images_edge():
    fused = fuse([FIRST, SECOND], iou=0.55)
    np.testing.assert_allclose(fused.boxes, [[-10, 110, 310, 710]], atol=1e-3)
    assert (fused.scores.tolist(), fused.classes.tolist()) == (pytest.approx([0.6]), [1])


def test_a_box_that_one_of_two_models_found_keeps_half_its_score():
    other_class = detections([-20, 100, 300, 700, 0.5, 2])
    assert fuse([FIRST, other_class], iou=0.55).scores.tolist() == pytest.approx([0.45, 0.25])


def test_a_model_without_boxes_or_without_weight():
    assert len(fuse([detections(), detections()], iou=0.55)) == 0
    assert fuse([FIRST, detections()], iou=0.55).scores.tolist() == pytest.approx([0.45])
    assert fuse([FIRST, SECOND], iou=0.55, weights=[0, 2]).scores.tolist() == pytest.approx([0.3])
    assert fuse([FIRST, SECOND], iou=0.55, weights=[30, 10]).scores.tolist() == pytest.approx([0.75])


def test_boxes_without_area_score_or_finite_corners_are_dropped():
    bad = detections([5, 5, 5, 9, 0.9, 0], [0, 0, np.inf, 4, 0.9, 0], [0, 0, 4, 4, 0, 0], [0, 0, 4, 4, np.nan, 0])
    np.testing.assert_allclose(fuse([FIRST, bad], iou=0.55).boxes, FIRST.boxes)


@pytest.mark.parametrize("weights", [[0, 0], [1], [1, 1, 1], [1, -1], [1, np.nan]])
def test_wrong_weights_are_an_error(weights):
    with pytest.raises(UserError, match="weights"):
        fuse([FIRST, SECOND], iou=0.55, weights=weights)


@pytest.mark.parametrize("seed", range(20))
def test_fusion_moves_and_scales_with_the_boxes(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 40, (3, 12, 2))
    rows = np.dstack(
        [corners, corners + rng.uniform(30, 60, (3, 12, 2)), rng.random((3, 12)), rng.integers(2, size=(3, 12))]
    )
    scale, shift = np.array([7, 0.3, 7, 0.3, 1, 1]), np.array([-500, 90, -500, 90, 0, 0])
    plain, moved = (fuse([detections(*model) for model in table], iou=0.55) for table in (rows, rows * scale + shift))
    assert 0 < len(plain) < 36
    np.testing.assert_allclose(moved.boxes, plain.boxes * scale[:4] + shift[:4], atol=1e-3)
    np.testing.assert_allclose(moved.scores, plain.scores, atol=1e-6)
