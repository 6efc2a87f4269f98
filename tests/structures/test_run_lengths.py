"""Masks, against pycocotools."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from cst_d2.structures.masks import Runs


@pytest.mark.parametrize("seed", range(5))
def test_a_run_length_code_is_cropped_and_enlarged_as_its_pixels_are(seed):
    pixels = (np.random.default_rng(seed).random((9, 6)) < 0.3).repeat(10, axis=0).repeat(10, axis=1)
    runs = Runs.of(coco_mask.encode(np.asfortranarray(pixels, np.uint8)))
    assert np.array_equal(runs.crop((5, 30, 45, 70), pixels.shape, 40), pixels[30:70, 5:45])
    assert np.array_equal(runs.pixels(180, 120), pixels.repeat(2, axis=0).repeat(2, axis=1))
