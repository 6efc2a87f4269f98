"""Boxes that are moved towards masks, with a segmenter that knows the answer, and once with the real one."""

import numpy as np
import pytest
from PIL import Image

from cst_d2.pseudo_masks.corners import Corners
from cst_d2.pseudo_masks.segmenters import DEFAULT_MODEL, Sam2
from cst_d2.structures.dataset import Annotation, Sample, as_arrays
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError

IMAGE = np.zeros((100, 200, 3), np.uint8)
OBJECT, TEXTURE = np.array([20.0, 20, 60, 60]), np.array([120.0, 20, 160, 60])


def found(boxes, classes, scores=None):
    return Detections(np.array(boxes, float), np.array(scores or [0.9] * len(boxes)), np.array(classes))


def test_a_box_moves_by_its_classs_weight_towards_the_mask_with_its_margins():
    corners = Corners([[0.1, 0, 0, 0.25], [0] * 4], [0.5, 0])
    snapped = corners.snap(found([[10, 24, 64, 60], TEXTURE + 3], [0, 1]), IMAGE, lambda _, boxes: OBJECT[None])
    assert snapped.boxes.tolist() == [[13, 22, 62, 65], (TEXTURE + 3).tolist()]  # half-way to 16, 20, 60, 70


def test_a_mask_of_something_else_moves_nothing():
    for mask in (TEXTURE, np.zeros(4)):
        snapped = Corners([[0] * 4], [0.75]).snap(found([OBJECT], [0]), IMAGE, lambda *_, mask=mask: mask[None])
        assert snapped.boxes.tolist() == [OBJECT.tolist()]


def test_twin_boxes_share_a_prompt_and_weak_ones_get_none():
    prompts = []

    def segment(_, boxes):
        prompts.append(boxes.tolist())
        return boxes + 2

    corners, boxes = Corners([[0] * 4], [0.5]), found([OBJECT + 1, OBJECT, TEXTURE], [0] * 3, [0.5, 0.9, 0.1])
    assert corners.snap(boxes, IMAGE, segment, 0.2).boxes[:, 0].tolist() == [21.5, 21, 120]
    corners.snap(boxes, IMAGE, segment, 0.95)
    assert prompts == [[OBJECT.tolist()]]


@pytest.mark.parametrize(("detector_error", "moved"), [(4, True), (0.2, False)])
def test_the_labels_decide_for_each_class_whether_masks_help(detector_error, moved, tmp_path):
    """The masks of objects are a tenth too small but steady. Those of textures are all over the place."""
    rng, labels = np.random.default_rng(0), (Annotation(tuple(OBJECT), 0), Annotation(tuple(TEXTURE), 1))
    samples = [Sample(str(tmp_path / f"{number}.png"), 200, 100, labels) for number in range(30)]
    for sample in samples:
        Image.fromarray(IMAGE).save(sample.file)

    def detect(sample, _):
        return found(as_arrays(sample.objects)[0] + rng.normal(0, [[detector_error], [0.2]], (2, 4)), [0, 1])

    def segment(_, boxes):
        masks = np.where(boxes[:, :1] < 100, OBJECT + rng.normal(0, 1, 4), TEXTURE + rng.normal(0, 4, 4))
        return masks + np.array([2, 2, -2, -2])

    corners = Corners.fit(samples, detect, 2, segment)
    assert (corners.weights[0] >= 0.5) == moved == any(corners.weights) and corners.weights[1] == 0
    assert corners.margins[0] == pytest.approx([2 / 36] * 4, abs=0.025)
    assert ("egg (" in corners.describe(["egg", "rust"])) == moved


def test_sam_at_a_small_size_finds_the_sides_of_a_disc():
    try:
        sam = Sam2(DEFAULT_MODEL, 224, "cpu")
    except UserError as error:
        pytest.skip(str(error))
    y, x = np.mgrid[:100, :200] + 0.5
    image = np.where(((x - 120) ** 2 + (y - 50) ** 2 < 30**2)[..., None], [200, 40, 40], 230).astype(np.uint8)
    assert sam.mask_boxes(image, np.array([[84.0, 24, 146, 86]]))[0] == pytest.approx([90, 20, 150, 80], abs=2)
