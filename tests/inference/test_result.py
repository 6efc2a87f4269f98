"""What a loaded detector returns: Detectron2's `Instances`, which also draws itself."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pytest
from detectron2.structures import Instances
from helpers import detections
from PIL import Image
from untrained_runs import PIXELS, write_run

import cst_d2
from cst_d2.inference.result import as_result
from cst_d2.media.drawing import class_colour
from cst_d2.utils.errors import UserError

BLACK = np.zeros((480, 640, 3), np.uint8)
TWO = detections([100, 100, 200, 200, 0.9, 1], [400, 300, 500, 400, 0.4, 0])


def test_the_picture_has_the_boxes_that_are_selected():
    result = as_result(TWO, BLACK, BLACK, ["cat", "dog"])
    left_sides = [(100, 150), (400, 350)]
    assert [result.plot().getpixel(point) for point in left_sides] == [class_colour(1), class_colour(0)]
    confident = pickle.loads(pickle.dumps(result[result.scores > 0.5].to("cpu")))
    assert [confident.plot().getpixel(point) for point in left_sides] == [class_colour(1), (0, 0, 0)]
    assert not np.asarray(result[:0].plot()).any()


def test_a_mask_is_drawn_where_it_is():
    masks = np.zeros((2, 8, 8), np.uint8)
    masks[0, :, :4] = 255
    picture = as_result(replace(TWO, masks=masks), BLACK, BLACK, ["cat", "dog"])[0].plot()
    assert any(picture.getpixel((125, 150))) and not any(picture.getpixel((175, 150)))


def test_a_frame_may_be_overwritten_before_its_result_is_drawn():
    frame = BLACK.copy()
    result = as_result(TWO, frame, frame, ["cat", "dog"])
    frame[:] = 255
    assert result.plot().getpixel((0, 0)) == (0, 0, 0)


def test_a_loaded_detector_gives_results_that_show_and_save_their_own_image(tmp_path, monkeypatch):
    detector = cst_d2.load(write_run(tmp_path / "run"), threshold=0)
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("photo.png")
    from_file, from_array, other = detector(["photo.png", PIXELS, 255 - PIXELS])
    monkeypatch.chdir(tmp_path / "run")

    assert isinstance(from_file, Instances) and len(from_file) > 0
    assert from_file.plot() == from_array.plot() != other.plot()
    assert Image.open(from_file.save("new/boxes.png")).tobytes() == from_file.plot().tobytes()
    assert Image.open(io.BytesIO(from_file._repr_jpeg_())).size == from_file.plot().size
    with pytest.raises(UserError, match="is the image itself"):
        from_file.save("../photo.png")
    with pytest.raises(UserError, match=r"must end in one of \.jpg"):
        from_file.save("boxes")
    assert np.array_equal(Image.open(tmp_path / "photo.png"), PIXELS)
