"""Crops, mosaics of their encoded features, and the cache that holds them."""

import itertools
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import TINY_VIT, instances, tiny_config
from PIL import Image
from torch.nn import functional as F

from cst_d2.data.splits import TrainingData
from cst_d2.semisup.cached.batches import CachedBatches
from cst_d2.semisup.cached.crops import CropMapper
from cst_d2.semisup.cached.mosaic import Mosaic, Tile
from cst_d2.semisup.cached.orientation import Symmetries
from cst_d2.semisup.cached.sampling import repeat_rare
from cst_d2.structures.dataset import Annotation, Sample
from cst_d2.structures.features import Features
from cst_d2.utils.errors import UserError

PLAIN = "INPUT.STRONG.JITTER_PROB 0 INPUT.STRONG.GRAY_PROB 0 INPUT.STRONG.BLUR_PROB 0 INPUT.STRONG.ERASINGS []"
SETTINGS = f"{TINY_VIT} {PLAIN} INPUT.ZOOM (0.7,1.5) MODEL.PIXEL_MEAN [0,0,0] INPUT.FORMAT RGB SOLVER.MAX_ITER 40"


def marked(folder, name, box, category, size=(96, 64)):
    """A black image in which the object is a block in its class's channel."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2], category] = 255
    Image.fromarray(pixels).save(folder / f"{name}.png")
    return Sample(str(folder / f"{name}.png"), *size, (Annotation(box, category),))


@pytest.fixture
def data(tmp_path):
    samples = [marked(tmp_path, at, (10 + 8 * at, 6 + 4 * at, 40 + 8 * at, 26 + 4 * at), at % 3) for at in range(6)]
    return TrainingData(list("abc"), samples, [each.without_labels() for each in samples])


class Encoder:
    """Its features are the pixels themselves, and their means at the stride 16."""

    calls = 0

    def __call__(self, images):
        self.calls += len(images)
        batch = torch.stack(images).float()
        return Features({"pixels": batch, "coarse": F.avg_pool2d(batch, 16)}, [batch.shape[2:]])


def label(number, image, oldest):
    """Both teachers find the block. The second gives it a lower score, and half the weight."""
    rows, columns = (image.max(axis=2) > 127).nonzero()
    box = np.divide([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], image.shape[1::-1] * 2)
    category = image.max(axis=(0, 1)).argmax()
    return torch.tensor([[0, *box, 0.9, category, 1], [1, *box, 0.3, category, 0.5]]).float()


TEACHERS = SimpleNamespace(label=label, thresholds=lambda: torch.tensor([[0.2] * 3, [0.2, 0.4, 0.2]]))


def batches(data, settings="", start=0, encoder=None, rank=0, processes=1):
    cfg = tiny_config(f"{SETTINGS} {settings}")
    cached = CachedBatches(cfg, data, encoder or Encoder(), TEACHERS, torch.float32, processes)
    return [list(step) for step in cached.steps(start, rank)]


def assert_labels_cover_the_blocks(image, labels):
    covered = torch.zeros_like(image, dtype=torch.bool)
    for box, category in zip(labels.gt_boxes.tensor, labels.gt_classes, strict=True):
        x1, y1, x2, y2 = box.round().int().tolist()
        assert (image[category, y1 + 1 : max(0, y2 - 1), x1 + 1 : max(0, x2 - 1)] > 127).all()
        covered[category, max(0, y1 - 1) : y2 + 1, max(0, x1 - 1) : x2 + 1] = True
    assert (image[~covered] > 127).sum() <= 64  # a sliver of one pixel


@pytest.mark.parametrize("size", [(96, 64), (50, 200), (20, 20)])
def test_a_crop_has_its_size_and_its_boxes_lie_on_the_objects(size, tmp_path):
    sample = marked(tmp_path, "a", (2, 4, 18, 14), 1, size)
    mapper, shapes = CropMapper.from_config(tiny_config(SETTINGS)), set()
    for seed in range(40):
        (crop,) = mapper.labeled(sample, np.random.default_rng(seed))
        assert crop.pixels.shape == (3, 64, 64) and len(crop.labels) == 1
        assert_labels_cover_the_blocks(crop.pixels, crop.labels)
        x1, y1, x2, y2 = crop.labels.gt_boxes.tensor[0].tolist()
        shapes.add(x2 - x1 > y2 - y1)
    assert shapes == {True, False}  # some were turned


def test_the_labels_of_a_mosaic_lie_on_its_objects_at_every_stride(data):
    for (batch,) in batches(data, "SEMISUPNET.UNSUP_LOSS_WEIGHT 0"):
        maps = batch.labeled.maps
        assert torch.allclose(F.avg_pool2d(maps["pixels"], 16), maps["coarse"], atol=1)
        for image, labels in zip(maps["pixels"], batch.targets, strict=True):
            assert_labels_cover_the_blocks(image, labels)


def test_the_teachers_boxes_in_whole_images_land_on_the_objects_of_the_mosaics(data):
    for (batch,) in batches(data, "INPUT.RANDOM_FLIP both")[2:]:
        for image, first, second in zip(batch.strong.maps["pixels"], *batch.pseudo_labels, strict=True):
            assert_labels_cover_the_blocks(image, first)
            assert (second.gt_weights == 0.5).all()
            assert torch.equal(second.gt_ignore, first.gt_ignore | (first.gt_classes == 1))  # 0.3 is under its 0.4


def test_an_object_that_its_tile_mostly_cuts_off_is_ignored():
    mosaic = Mosaic(64, [Tile(0, (16, 0), (32, 0, 64, 64))])
    labels = mosaic.labels([instances([[20, 0, 30, 10], [10, 0, 20, 10], [0, 0, 10, 10]], [0, 1, 2], (64, 64))])
    assert labels.gt_boxes.tensor.tolist() == [[36, 0, 46, 10], [32, 0, 36, 10]]
    assert labels.gt_ignore.tolist() == [False, True]


def same(first, second):
    pairs = [(first.labeled, second.labeled), (first.strong, second.strong)][: 1 + bool(first.strong)]
    return all(torch.equal(one.maps["pixels"], other.maps["pixels"]) for one, other in pairs)


def test_a_resumed_run_gets_the_same_batches_from_no_more_views_than_fit(data):
    whole, late = batches(data), batches(data, start=39, encoder=(encoder := Encoder()))
    assert same(whole[-1][0], late[0][0]) and not same(whole[-2][0], late[0][0])
    assert 30 < encoder.calls <= 1 + 1e6 / (2 * 3 * (64**2 + 4**2))  # of the 136 that the whole run encodes


def test_views_are_reused_and_renewed(data):
    batches(data, "INPUT.CACHE.VIEWS_PER_STEP 0.5 SEMISUPNET.UNSUP_LOSS_WEIGHT 0", encoder=(encoder := Encoder()))
    assert encoder.calls == 1 + 2 + 39 // 2  # one to learn their size, the first ones, and one every second step


def test_the_views_of_an_unlabelled_image_share_its_labels_and_the_room_of_the_cache(data):
    whole = batches(data, "INPUT.CACHE.UNLABELED_VIEWS 3", encoder=(every := Encoder()))
    late = batches(data, "INPUT.CACHE.UNLABELED_VIEWS 3", start=39, encoder=(kept := Encoder()))
    assert every.calls == 1 + (2 + 39 * 2) + 3 * (2 + 27 * 2)  # none in the last quarter
    assert kept.calls <= 1 + 1e6 / (2 * 3 * (64**2 + 4**2))
    assert same(whole[-1][0], late[0][0])
    for image, labels in zip(late[0][0].strong.maps["pixels"], late[0][0].pseudo_labels[0], strict=True):
        assert_labels_cover_the_blocks(image, labels)


def test_the_number_of_processes_and_workers_changes_no_batch(data):
    short = "SOLVER.IMG_PER_PASS 1 SOLVER.MAX_ITER 5"
    second = batches(data, f"{short} DATALOADER.NUM_WORKERS 1", rank=1, processes=2)
    assert all(same(both[1], own) for both, (own,) in zip(batches(data, short), second, strict=True))


def test_kept_views_from_a_loader_worker_hold_no_file_open(data):
    cfg = tiny_config(f"{SETTINGS} SEMISUPNET.UNSUP_LOSS_WEIGHT 0 DATALOADER.NUM_WORKERS 1")
    steps = CachedBatches(cfg, data, Encoder(), TEACHERS, torch.float32, 1).steps(0)
    open_files = [len(os.listdir("/dev/fd")) for step in steps for _ in step]  # noqa: PTH208
    assert max(open_files) < open_files[0] + 20  # with 40 views in the cache


def test_a_rare_class_is_shown_far_more_often_than_its_share(data):
    common, rare = data.labeled[:2]
    assert repeat_rare([common] * 79 + [rare]).count(rare) == 4
    skewed = TrainingData(list("abc"), [common] * 79 + [rare], [])
    settings = "SEMISUPNET.UNSUP_LOSS_WEIGHT 0 INPUT.CACHE.MEGABYTES 3 INPUT.CACHE.FIRST_VIEWS 83"
    targets = itertools.chain.from_iterable(batch.targets for (batch,) in batches(skewed, settings))
    assert torch.cat([each.gt_classes for each in targets]).float().mean() > 0.1


def test_a_cache_without_room_is_refused(data):
    with pytest.raises(UserError, match="no room for a view"):
        batches(data, "INPUT.CACHE.VIEW_SIZE 512")


UPRIGHT = np.array([[0, 1], [2, 3]])  # the number of each quadrant
TURNS = [np.rot90(UPRIGHT, turns) for turns in range(4)]
ALLOWED = {
    "none 0": [UPRIGHT],
    "horizontal 0": [UPRIGHT, np.fliplr(UPRIGHT)],
    "vertical 0": [UPRIGHT, np.flipud(UPRIGHT)],
    "both 0": [UPRIGHT, np.fliplr(UPRIGHT), np.flipud(UPRIGHT), TURNS[2]],
    "none 0.5": TURNS,
    "horizontal 0.5": [*TURNS, *map(np.fliplr, TURNS)],
    "vertical 0.5": [*TURNS, *map(np.fliplr, TURNS)],
}


@pytest.mark.parametrize("case", ALLOWED)
def test_crops_and_votes_have_the_flips_and_turns_that_the_config_allows_and_no_others(case, tmp_path):
    flip, turn_prob = case.split()
    cfg = tiny_config(f"{SETTINGS} INPUT.ZOOM (1,1) INPUT.RANDOM_FLIP {flip} INPUT.CACHE.TURN_PROB {turn_prob}")
    image = np.kron(50 * UPRIGHT[..., None] + 50, np.ones((32, 32, 3))).astype(np.uint8)
    Image.fromarray(image).save(tmp_path / "quadrants.png")
    sample, mapper = Sample(str(tmp_path / "quadrants.png"), 64, 64), CropMapper.from_config(cfg)
    allowed = {tuple(quadrants.flat) for quadrants in ALLOWED[case]}

    def quadrants(channel):
        return tuple((np.asarray(channel)[16::32, 16::32] // 50 - 1).flat)

    for make_crops in (mapper.labeled, mapper.unlabeled):
        crops = [crop for seed in range(100) for crop in make_crops(sample, np.random.default_rng(seed))]
        assert {quadrants(crop.pixels[0]) for crop in crops} == allowed
    voted_on = {quadrants(Symmetries.from_config(cfg).for_vote(view).apply(image)[..., 0]) for view in range(8)}
    assert voted_on <= allowed and len(voted_on) >= min(2, len(allowed))
