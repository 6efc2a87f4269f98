import itertools
from dataclasses import replace

import numpy as np
import pytest
from detectron2.data.transforms import ResizeShortestEdge
from helpers import tiny_config
from PIL import Image, ImageFilter
from torchvision.transforms import functional as reference

from cst_d2.data.build import build_mapper
from cst_d2.data.transforms import augment
from cst_d2.media.images import read_image, scaled_size
from cst_d2.structures.dataset import Annotation, Sample

IMAGE = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((80, 60))
)
UNCHANGED = augment.StrongAugmentation(
    jitter=(0,) * 4, jitter_prob=0, gray_prob=0, blur_sigma=(2, 2), blur_prob=0, erasings=[]
)


def distance(image, picture):
    return np.abs(image.astype(int) - np.asarray(picture)).mean()


@pytest.mark.parametrize("factor", [0.6, 1.4])
@pytest.mark.parametrize("name", ["adjust_brightness", "adjust_contrast", "adjust_saturation"])
def test_colour_changes_are_torchvisions(name, factor):
    assert distance(getattr(augment, name)(IMAGE, factor), getattr(reference, name)(Image.fromarray(IMAGE), factor)) < 1


@pytest.mark.parametrize("turns", [-0.1, 0.05])
def test_hue_is_torchvisions(turns):
    assert distance(augment.adjust_hue(IMAGE, turns), reference.adjust_hue(Image.fromarray(IMAGE), turns)) < 2.5


def test_blur_is_pillows():
    strong = replace(UNCHANGED, blur_prob=1)
    assert (
        distance(strong(IMAGE, np.random.default_rng(0)), Image.fromarray(IMAGE).filter(ImageFilter.GaussianBlur(2)))
        < 1
    )


def test_erasing_covers_the_area_asked_for():
    for seed in range(50):
        image = np.zeros((100, 150, 3), np.uint8)
        augment.erase(image, (0.05, 0.2), (0.3, 3.3), np.random.default_rng(seed))
        assert 0.045 < image.any(axis=2).mean() < 0.21


@pytest.mark.parametrize(("uniform", "tall_share"), [(False, 0.5), (True, 0.8)])
def test_uniform_aspect_ratios_make_most_erasings_tall(uniform, tall_share):
    strong = replace(UNCHANGED, erasings=[(1, 0.1, 0.1, 0.25, 4)], uniform_ratios=uniform)
    rng = np.random.default_rng(0)
    erased = [strong(np.zeros((60, 60, 3), np.uint8), rng).any(axis=2) for _ in range(400)]
    is_tall = [mask.any(axis=1).sum() > mask.any(axis=0).sum() for mask in erased]
    assert np.mean(is_tall) == pytest.approx(tall_share, abs=0.07)


def test_with_red_and_blue_swapped_grey_is_torchvisions_of_bgr_pixels():
    strong = replace(UNCHANGED, gray_prob=1, swap_red_and_blue=True)
    expected = reference.to_grayscale(Image.fromarray(IMAGE[..., ::-1]), 3)
    assert distance(strong(IMAGE, np.random.default_rng(0)), expected) < 1
    assert np.array_equal(replace(strong, gray_prob=0)(IMAGE, np.random.default_rng(0)), IMAGE)


@pytest.mark.parametrize("flip", ["horizontal", "vertical"])
def test_boxes_follow_the_object_and_the_strong_view_leaves_the_weak_one_alone(flip, tmp_path):
    image = np.zeros((50, 80, 3), np.uint8)
    image[5:20, 10:40, 0] = 255
    Image.fromarray(image).save(tmp_path / "red.png")
    labels = (Annotation((10, 5, 40, 20), 1), Annotation((0, 0, 9, 9), 0, crowd=True), Annotation((3, 3, 3, 9), 0))
    mapper = build_mapper(tiny_config(f"INPUT.MIN_SIZE_TRAIN (25,70,100) INPUT.RANDOM_FLIP {flip}"))
    seen = set()
    for seed in range(40):
        views = mapper.labeled(Sample(str(tmp_path / "red.png"), 80, 50, labels), np.random.default_rng(seed))
        ys, xs = np.nonzero(views.weak[2].numpy() > 127)  # red is last in BGR
        (box,) = views.weak_labels.gt_boxes.tensor.tolist()
        assert box == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=1)
        assert views.strong.shape == views.weak.shape
        assert not views.weak[:2].any()
        seen.add(tuple(box))
    assert len(seen) == 6


def test_boxes_land_on_the_object_of_a_large_rotated_photo(tmp_path):
    image, exif = np.zeros((1501, 2003, 3), np.uint8), Image.Exif()
    image[200:700, 300:1100] = 255
    exif[0x0112] = 6
    Image.fromarray(image).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.jpg", exif=exif)
    photo = Sample(str(tmp_path / "photo.jpg"), 2003, 1501, (Annotation((300, 200, 1100, 700), 0),))
    assert read_image(photo.file, at_least=128).shape == (188, 251, 3)
    for seed in range(4):
        views = build_mapper(tiny_config()).labeled(photo, np.random.default_rng(seed))
        ys, xs = np.nonzero(views.weak[0].numpy() > 127)
        (box,) = views.weak_labels.gt_boxes.tensor.tolist()
        assert box == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=1)


@pytest.mark.parametrize(("short", "longest"), [(800, 1333), (160, 160), (215, 215)])
def test_the_scaled_size_is_detectron2s(short, longest):
    for height, width in itertools.product(range(100, 700, 3), range(100, 700, 10)):
        expected = ResizeShortestEdge.get_output_shape(height, width, short, longest)
        assert scaled_size(height, width, short, longest) == expected


def test_a_motion_blur_spreads_a_point_along_a_centred_line():
    image = np.zeros((9, 9, 3), np.uint8)
    image[4, 4] = 250
    assert augment.motion_blur(image, 5, 0)[4, :, 0].tolist() == [0, 0, 50, 50, 50, 50, 50, 0, 0]
    slanted = augment.motion_blur(image, 7, 1.0)
    assert np.array_equal(slanted, slanted[::-1, ::-1]) and slanted[1, 2].all()
