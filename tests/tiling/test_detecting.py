"""Tiles, with a detector whose answers can be worked out: it finds the bright rectangles that are not too small."""

import cv2
import numpy as np
import pytest
from helpers import detections

from cst_d2.media.images import resize
from cst_d2.structures.detections import Detections
from cst_d2.tiling.detecting import detect_images
from cst_d2.tiling.geometry import Tiling, windows
from cst_d2.tiling.montages import photo_windows
from cst_d2.tiling.seams import join_tiles


def detect_in(image, size=-1, learned=64):
    """The sure boxes, in rows and columns, and the pixels that the detector was given, in tiles."""
    areas = []

    def detect(inputs):
        results = []
        for pixels, (height, width) in inputs:
            areas.append(height * width)
            is_bright = resize(pixels, height, width)[..., 0] > 127
            stats = cv2.connectedComponentsWithStats(is_bright.astype(np.uint8), connectivity=4)[2]
            scale = np.array([pixels.shape[1] / width, pixels.shape[0] / height] * 2)
            rows = [[*scale * [x, y, x + w, y + h], 0.9, 0] for x, y, w, h, _ in stats[1:] if max(w, h) > 5]
            results.append({"net": detections(*rows)})
        return results

    (result,) = detect_images([image], Tiling(size, learned, (0.1, 0.16), 64, 64), detect)
    return sorted(result["net"].above(0.5).boxes.round().astype(int).tolist()), sum(areas) / 64**2


def drawn(boxes, width, height):
    image = np.zeros((height, width, 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255
    return image


def scattered(width, height, seed):
    rng = np.random.default_rng(seed)
    cells = [(x, y) for x in range(0, width - 21, 22) for y in range(0, height - 21, 22)]
    corners = np.array(cells) + rng.integers(8, size=(len(cells), 2))
    return sorted(np.hstack([corners, corners + rng.integers(8, 14, corners.shape)]).tolist())


@pytest.mark.parametrize(("width", "height"), [(300, 260), (1100, 30), (25, 700)])
def test_every_object_of_a_wide_scene_is_found_once_and_in_place(width, height):
    boxes = scattered(width, height, seed=width)
    assert detect_in(drawn(boxes, width, height))[0] == boxes
    for whole in ({"size": 0}, {"learned": 0}):  # the second is as with a paper's config
        found, cost = detect_in(drawn(boxes, width, height), **whole)
        assert len(found) <= 1 and cost <= 1
    assert detect_in(drawn(boxes, width, height), size=64)[0] == boxes


def test_objects_larger_than_the_overlap_or_than_a_tile_are_found_once():
    boxes = [[30, 28, 85, 80], [100, 110, 250, 230], [140, 40, 240, 50]]
    found, _ = detect_in(drawn(boxes, 256, 256), size=64)
    np.testing.assert_allclose(found, boxes, atol=2)


@pytest.mark.parametrize("corner", [(3, 500), (305, 207), (620, 5)])
def test_a_lone_object_in_a_large_image_is_found(corner):
    box = [*corner, corner[0] + 10, corner[1] + 11]
    assert detect_in(drawn([box], 640, 520))[0] == [box]


def test_an_empty_image_gives_nothing():
    assert detect_in(drawn([], 200, 150))[0] == []


def test_a_close_up_with_more_pixels_is_seen_whole_after_a_few_probes():
    boxes = 4 * np.array(scattered(64, 64, seed=0))
    found, cost = detect_in(drawn(boxes, 256, 256))
    assert found == boxes.tolist() and cost <= 4.25  # the whole image, and 13 probes of a quarter


def test_a_wide_scene_with_more_pixels_gets_larger_tiles():
    boxes = 4 * np.array(scattered(256, 256, seed=1))
    found, cost = detect_in(drawn(boxes, 1024, 1024))
    assert found == boxes.tolist() and cost < 40  # of 400 tiles at the learned size


def test_a_part_that_one_tile_takes_for_an_object_is_outvoted_and_scores_are_means():
    assert windows(175, 100, 100).tolist() == [[0, 0, 100, 100], [75, 0, 175, 100]]
    left = detections([92, 10, 100, 30, 0.9, 1], [82, 50, 93, 60, 0.6, 0], [5, 5, 20, 20, 0.7, 0])
    right = detections([92, 10, 120, 30, 0.8, 0], [82, 50, 93, 60, 0.8, 0])
    found = join_tiles([left, right], 175, 100, 100)
    by_box = {tuple(box): score for box, score in zip(found.boxes.round().tolist(), found.scores, strict=True)}
    assert len(by_box) == 4 and by_box[92, 10, 100, 30] < 0.1 and by_box[92, 10, 120, 30] > 0.78
    assert (by_box[82, 50, 93, 60], by_box[5, 5, 20, 20]) == pytest.approx((0.7, 0.7), abs=0.01)


def test_the_masks_of_an_objects_parts_are_joined():
    full, upper = np.full((2, 1, 8, 8), 255, np.uint8)
    upper[:, 4:] = 0
    parts = [([50, 0, 100, 40], full), ([75, 0, 150, 40], upper)]
    found = [Detections(np.array([box], float), np.array([0.9]), np.array([0]), mask) for box, mask in parts]
    joined = join_tiles(found, 175, 100, 100)
    expected = np.ones((8, 8), bool)
    expected[4:, 4:] = False
    assert joined.boxes.tolist() == [[50, 0, 150, 40]] and ((joined.masks[0] > 127) == expected).all()


def texture(seed, size):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(*size, 3)), (0, 0), 2)
    return (60 + 100 * noise).clip(0, 120).astype(np.uint8)


def test_objects_are_not_joined_across_the_borders_of_a_montage_but_across_a_step_in_brightness():
    montage = np.vstack([np.hstack([texture([x, y], (192, 64)) for x in range(3)]) for y in range(2)])
    scan = texture(0, (384, 192)) + np.repeat([0, 7, 0], 64).astype(np.uint8)[:, None]
    assert len(photo_windows(montage, 32)) == 6 and photo_windows(scan, 32).tolist() == [[0, 0, 192, 384]]
    for image, expected in ((montage, [[56, 20, 64, 28], [64, 20, 72, 28]]), (scan, [[56, 20, 72, 28]])):
        image[20:28, 56:72] = 130
        assert detect_in(image)[0] == expected
