import numpy as np
import pytest
from helpers import instances

from cst_d2.data.transforms.geometry import Warp


@pytest.mark.parametrize("flips", [(), (0,), (1,), (0, 1)])
def test_a_box_lands_on_its_object(flips):
    image = np.zeros((120, 180, 3), np.uint8)  # twice the source's resolution
    image[10:50, 20:70] = 255
    kept = 0
    for seed in range(60):
        warp = Warp.draw((60, 90), (0.5, 2), flips, np.random.default_rng(seed))
        moved, pixels = warp.instances(instances([[10, 5, 35, 25]], [2], (60, 90), gt_weights=[0.5])), warp.image(image)
        ys, xs = np.nonzero(pixels[..., 0] > 127)
        assert pixels.shape[:2] == moved.image_size <= (60, 90)
        if not moved.gt_ignore:
            kept += 1
            assert moved.gt_boxes.tensor[0].tolist() == pytest.approx(
                [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=1
            )
            assert (moved.gt_classes.item(), moved.gt_weights.item()) == (2, 0.5)
        else:
            assert len(xs) < 0.35 * 25 * 20 * (warp.resized[0] / 60) ** 2
    assert 30 < kept < 60
