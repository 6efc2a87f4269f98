"""The second look at the sides of a box."""

import pytest
import torch
from helpers import TINY_VIT, instances, random_image, tiny_config
from torch.nn import functional as F
from torchvision.ops import roi_align
from untrained_runs import CLASSES, write_run

from cst_d2.modeling.build import build_detector
from cst_d2.modeling.dense_heads.refiner import BoxRefiner, Windows
from cst_d2.runs.weight_files import read_weights
from cst_d2.runs.weights import initialize
from cst_d2.utils.errors import UserError

CHANNELS = {"res2": 3, "tokens": 3}


def blocks(count):
    """Images of 64×96 with one bright block each, and their labels."""
    corners = torch.randint(8, 24, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(14, 32, (count, 2))], dim=1)
    pixels = torch.zeros(count, 3, 64, 96)
    for image, (x1, y1, x2, y2) in zip(pixels, boxes.tolist(), strict=True):
        image[:, y1:y2, x1:x2] = 1
    maps = {"pixels": pixels, "res2": F.avg_pool2d(pixels, 4), "tokens": F.avg_pool2d(pixels, 16)}
    return maps, [instances([box], [0], (64, 96)) for box in boxes.tolist()]


def test_a_window_is_torchvisions_roi_align_of_the_enlarged_box():
    level = torch.randn(2, 5, 20, 30)
    boxes = torch.tensor([[[10.0, 6, 20, 11], [5, 5, 10, 15]], [[12, 8, 17, 13], [15, 4, 25, 9]]])
    enlarged = boxes + 0.3 * (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2) * torch.tensor([-1, -1, 1, 1])
    stock = roi_align(level, list(enlarged), 8, sampling_ratio=1, aligned=True)
    first, last = (boxes / torch.tensor([30, 20, 30, 20])).chunk(2, dim=2)
    assert torch.allclose(Windows(8)(level, first + last - 1, last - first), stock, atol=1e-4)


def test_it_learns_to_move_each_side_towards_its_own_edge():
    torch.manual_seed(0)
    refiner = BoxRefiner(CHANNELS, 8)
    optimizer = torch.optim.Adam(refiner.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        refiner.loss(*blocks(3)).backward()
        optimizer.step()
    maps, (labels,) = blocks(1)
    truth = labels.gt_boxes.tensor
    wrong = truth + 2.5 * torch.cat([torch.eye(4), -torch.eye(4)])
    assert (refiner.refine(maps, wrong) - truth).abs().max() < 1.5


@pytest.mark.parametrize("field", [None, "gt_ignore", "gt_loose", "gt_weights"])
def test_it_learns_nothing_from_an_image_without_exact_labels(field):
    maps, (labels,) = blocks(1)
    if field:
        labels.set(field, torch.zeros(1) if field == "gt_weights" else torch.tensor([True]))
    assert BoxRefiner(CHANNELS, 8).loss(maps, [labels if field else labels[:0]]) == 0


def test_only_the_stronger_detections_are_moved():
    detector = build_detector(tiny_config(TINY_VIT)).eval()
    maps = detector.features(detector.stem([random_image()])).maps
    boxes, rows = torch.tensor([[4.0, 4, 20, 20], [30, 30, 50, 50]]), torch.arange(2)
    final = detector.final_boxes(maps, rows, boxes, torch.tensor([0.5, 0.05]), rows)
    assert torch.isclose(final, boxes).all(dim=1).tolist() == [False, True]
    detector.refining = False
    assert torch.allclose(detector.final_boxes(maps, rows, boxes, torch.tensor([0.5, 0.05]), rows), boxes)


@pytest.mark.parametrize("refine", [True, False])
def test_a_detector_starts_from_one_with_or_without_it(refine, tmp_path):
    source = write_run(tmp_path / "run", f"{TINY_VIT} MODEL.DENSE.REFINE {not refine}")
    cfg, weights = tiny_config(f"{TINY_VIT} MODEL.DENSE.REFINE {refine}"), read_weights(str(source / "model_final.pth"))
    initialize(cfg, [detector := build_detector(cfg, 7)], weights, CLASSES)
    assert torch.equal(detector.side_logits.weight, weights.networks[0]["side_logits.weight"])


def test_it_is_refused_on_another_detector():
    with pytest.raises(UserError, match="REFINE needs"):
        tiny_config("MODEL.DETECTOR GFL MODEL.DENSE.REFINE True")
