from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from cst_d2.config.models import MODELS
from cst_d2.config.schedule import burn_in_steps
from cst_d2.data.build import build_mapper
from cst_d2.planning.plan import plan_run
from cst_d2.planning.presets import PRESETS
from cst_d2.planning.selection import Selection
from cst_d2.structures.dataset import Annotation, Dataset, Sample


def plan(box=(0, 0, 100, 100), objects=3, preset="small", overrides=(), processes=1, model="faster_rcnn"):
    dataset = Dataset("x", ["a", "b"], [Sample("x.png", 1000, 750, (Annotation(box, 0),) * objects)] * 20)
    selection = Selection(dataset, dataset, replace(dataset, samples=[]))
    return plan_run(selection, preset, "cst", processes, ["MODEL.DEVICE", "cpu", *overrides], model)


def test_smaller_objects_get_larger_images_and_smaller_anchors_in_fewer_steps():
    large, small = plan((0, 0, 400, 400)), plan((0, 0, 30, 30))
    assert PRESETS["small"].long_side == (large.INPUT.MAX_SIZE_TEST, small.INPUT.MAX_SIZE_TEST)
    assert small.MODEL.ANCHOR_GENERATOR.SIZES[0] < large.MODEL.ANCHOR_GENERATOR.SIZES[0]
    assert small.SOLVER.MAX_ITER < large.SOLVER.MAX_ITER


def test_tall_objects_get_tall_anchors():
    assert plan((0, 0, 50, 200)).MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS == [[2.67, 4.0, 6.0]]


@pytest.mark.parametrize("preset", MODELS["faster_rcnn"].presets)
def test_the_caps_follow_the_fullest_image(preset):
    assert plan(preset=preset).TEST.DETECTIONS_PER_IMAGE == 100
    crowded = plan(objects=400, preset=preset)
    assert 400 < crowded.TEST.DETECTIONS_PER_IMAGE < crowded.MODEL.RPN.POST_NMS_TOPK_TEST


@pytest.mark.parametrize("model", ["frozen_vit", "faster_rcnn"])
def test_cst_runs_the_cycle_with_dcr_and_needs_no_sam(model):
    for preset in MODELS[model].presets:
        semi = plan(preset=preset, model=model).SEMISUPNET
        assert (semi.PAIRS, semi.DCR.ENABLED, semi.CYCLE, semi.CORNERS.MODEL) == (2, True, True, "")


def test_what_the_user_sets_stands_and_the_rest_follows_from_it():
    cfg = plan(overrides=["SOLVER.MAX_ITER", "100", "INPUT.MAX_SIZE_TEST", "512"], processes=4)
    assert (cfg.SOLVER.MAX_ITER, cfg.INPUT.MAX_SIZE_TRAIN, cfg.SOLVER.IMG_PER_BATCH_UNLABEL) == (100, 512, 16)
    assert 0 < cfg.SOLVER.WARMUP_ITERS < burn_in_steps(cfg) < 100


@pytest.mark.parametrize("preset", MODELS["faster_rcnn"].presets)
def test_no_box_is_trained_on_whose_object_was_erased(preset, tmp_path):
    image = np.zeros((64, 64, 3), np.uint8)
    image[26:38, 26:38] = 255
    Image.fromarray(image).save(tmp_path / "dot.png")
    mapper = build_mapper(plan(preset=preset, overrides=["INPUT.MAX_SIZE_TEST", 64]))
    for seed in range(100):
        views = mapper.labeled(
            Sample(str(tmp_path / "dot.png"), 64, 64, (Annotation((26, 26, 38, 38), 0),)), np.random.default_rng(seed)
        )
        x1, y1, x2, y2 = views.strong_labels.gt_boxes.tensor[0].round().int().tolist()
        assert views.strong[:, y1 + 2 : y2 - 2, x1 + 2 : x2 - 2].min() > 70


def test_a_short_side_that_the_user_sets_is_not_capped():
    assert plan(overrides=["INPUT.MIN_SIZE_TEST", "1200"]).INPUT.MAX_SIZE_TRAIN == 1600


@pytest.mark.parametrize(
    ("side", "overrides", "zooms"),
    [
        (100, (), (1.0, 1.0)),
        (50, (), (1.25, 1.0)),  # at 512 of 1,000 pixels it measures 25.6, and should have 32
        (40, (), (1.33, 1.0)),
        (100, ("INPUT.RANDOM_FLIP", "none", "INPUT.CACHE.TURN_PROB", 0), (1.0, 0.75)),
        (40, ("SEMISUPNET.VOTE_ZOOMS", (1.0,)), (1.0,)),
    ],
)
def test_a_vote_enlarges_small_objects_and_never_repeats_a_view(side, overrides, zooms):
    cfg = plan((0, 0, side, side), overrides=("INPUT.TILES.SIZE", 0, *overrides), model="frozen_vit")
    assert zooms == tuple(cfg.SEMISUPNET.VOTE_ZOOMS)


def test_the_steps_on_tiles_follow_the_objects():
    def steps(objects):
        corners = np.random.default_rng(0).uniform(0, 490, (40, objects, 2)).tolist()
        frames = [tuple(Annotation((x, y, x + 20, y + 20), 0) for x, y in frame) for frame in corners]
        dataset = Dataset("x", ["a"], [Sample("x.png", 640, 512, labels) for labels in frames])
        selection = Selection(dataset, dataset, replace(dataset, samples=[]))
        return plan_run(selection, "small", "cst", 1, ["MODEL.DEVICE", "cpu"], "frozen_vit").SOLVER.MAX_ITER

    assert [steps(2), steps(12)] == [1000, 70 * (40 * 12 // 4) // 4]


def test_the_accurate_preset_has_the_larger_encoder_and_finer_images():
    small, accurate = (plan(preset=preset, model="frozen_vit") for preset in ("small", "accurate"))
    assert accurate.MODEL.BACKBONE.BODY in accurate.MODEL.WEIGHTS and "base" in accurate.MODEL.WEIGHTS
    assert accurate.INPUT.MAX_SIZE_TEST == 1.5 * small.INPUT.MAX_SIZE_TEST
