"""The mapper as Detectron2 calls it, on dataset dicts."""

import copy
import pickle

import pytest
import torch
from detectron2.data import DatasetCatalog, DatasetMapper, build_detection_train_loader
from helpers import DETECTORS, tiny_config

from cst_d2.data.build import build_mapper
from cst_d2.data.dataset_mapper import WeakStrongMapper, both_views
from cst_d2.data.extras import ExtendedMapper
from cst_d2.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("shapes")


def test_the_weak_view_is_that_of_detectron2s_own_mapper():
    cfg = tiny_config("INPUT.RANDOM_FLIP none INPUT.MIN_SIZE_TRAIN (48,) INPUT.STRONG.GRAY_PROB 1.0")
    mapper = pickle.loads(pickle.dumps(WeakStrongMapper(cfg)))  # as a worker that is not forked gets it
    for dataset_dict in DatasetCatalog.get("coco_2017_train"):
        for label in dataset_dict["annotations"]:  # Detectron2 would round a box of integers down
            label["bbox"] = list(map(float, label["bbox"]))
        original = copy.deepcopy(dataset_dict)
        weak, strong = mapper(dataset_dict)
        expected = DatasetMapper(cfg, is_train=True)(dataset_dict)
        assert dataset_dict == original
        assert weak.keys() == strong.keys() == expected.keys()
        assert torch.equal(weak["image"], expected["image"])
        assert strong["image"].shape == weak["image"].shape and not torch.equal(strong["image"], weak["image"])
        for view in (weak, strong):
            assert view["instances"].image_size == expected["instances"].image_size
            assert torch.equal(view["instances"].gt_classes, expected["instances"].gt_classes)
            torch.testing.assert_close(view["instances"].gt_boxes.tensor, expected["instances"].gt_boxes.tensor)


def test_an_unlabelled_image_needs_only_its_file_name():
    file = DatasetCatalog.get("coco_2017_train")[0]["file_name"]
    weak, strong = WeakStrongMapper(tiny_config())({"file_name": file})
    assert (weak["height"], weak["width"], len(strong["instances"])) == (64, 64, 0)


@pytest.mark.parametrize("grouping", [False, True])
def test_it_works_in_detectron2s_loader(grouping):
    cfg = tiny_config(f"DATALOADER.ASPECT_RATIO_GROUPING {grouping}")
    cfg.SOLVER.IMS_PER_BATCH = 3
    pairs = next(iter(build_detection_train_loader(cfg, mapper=WeakStrongMapper(cfg))))
    assert [weak["file_name"] == strong["file_name"] for weak, strong in pairs] == [True] * 3
    views = next(iter(build_detection_train_loader(cfg, mapper=WeakStrongMapper(cfg), collate_fn=both_views)))
    names = [view["file_name"] for view in views]
    assert len(names) == 6 and names[:3] == names[3:]


def test_masks_are_refused_because_detectron2s_heads_take_another_kind():
    with pytest.raises(UserError, match="MASK_ON False"):
        WeakStrongMapper(tiny_config(DETECTORS["htc"]))(DatasetCatalog.get("coco_2017_train")[0])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [("", WeakStrongMapper), ("INPUT.ZOOM (0.5,1.0)", ExtendedMapper), ("INPUT.AFFINE.PROB 0.5", ExtendedMapper)],
)
def test_the_papers_config_meets_none_of_the_extras(settings, expected):
    assert type(build_mapper(tiny_config(settings))) is expected
