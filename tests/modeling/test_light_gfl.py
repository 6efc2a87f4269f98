"""The default detector's batched and sparse code, against plain formulas for one image and one level at a time."""

import pytest
import torch
from helpers import TINY_VIT, instances, tiny_config
from torch.nn import functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

from cst_d2.modeling.build import build_detector
from cst_d2.modeling.dense_heads.cells import join_levels
from cst_d2.modeling.dense_heads.refiner import _draw_boxes
from cst_d2.modeling.kernels.canvas import _run_on_canvas
from cst_d2.modeling.kernels.sparse_tower import tower_at
from cst_d2.modeling.layers import conv_block
from cst_d2.modeling.targets import Targets
from cst_d2.structures.features import Features

SIZES = [(96, 128), (64, 90), (96, 100)]
STRIDES = {"p3": 8, "p4": 16, "p5": 32}


@pytest.fixture(scope="module")
def detector():
    detector = build_detector(tiny_config(f"{TINY_VIT} TEST.DETECTIONS_PER_IMAGE 20")).eval()
    torch.manual_seed(0)
    for layer in (detector.class_logits, detector.side_logits):
        layer.weight.detach().normal_(std=0.3)
    return detector


def random_maps(detector):
    shapes = {name: (detector.channels, stride) for name, stride in STRIDES.items()}
    shapes |= {"pixels": (3, 1), "res2": (64, 4), "tokens": (2 * detector.width, 16)}
    return {name: torch.randn(3, channels, 96 // stride, 128 // stride) for name, (channels, stride) in shapes.items()}


def random_labels(count, size):
    corners = 40 * torch.rand(count, 2)
    boxes = torch.cat([corners, corners + 1 + 45 * torch.rand(count, 2)], dim=1)
    labels = instances(boxes.tolist(), torch.randint(3, (count,)).tolist(), size, gt_weights=torch.rand(count).tolist())
    labels.gt_ignore, labels.gt_loose = torch.rand(2, count) < 0.25
    return labels


def plain_outputs(detector, maps, image):
    """Returns the class logits, side logits, centres and strides of the cells of one image."""
    by_level = []
    for name, stride in STRIDES.items():
        level, probe = maps[name][image : image + 1].split([detector.width, 3], dim=1)
        classes = detector.class_logits(detector.class_tower(level)) + probe
        sides = detector.side_logits(detector.box_tower(level))
        centres = [[x + 0.5, y + 0.5] for y in range(level.shape[2]) for x in range(level.shape[3])]
        strides = torch.full((len(centres), 1), stride)
        by_level.append((classes[0].flatten(1).T, sides[0].flatten(1).T, stride * torch.tensor(centres), strides))
    return map(torch.cat, zip(*by_level, strict=True))


def plain_assignment(scores, boxes, centres, is_usable, labels):
    """Returns, for each positive cell, the position of its label and its quality."""
    claims = {}
    for number in (~labels.gt_ignore).nonzero()[:, 0].tolist():
        box = labels.gt_boxes.tensor[number]
        is_inside = ((centres - (box[:2] + box[2:]) / 2).abs() < ((box[2:] - box[:2]) / 2).clamp(min=4.1)).all(dim=1)
        iou = box_iou(box[None], boxes)[0]
        alignment = scores[:, labels.gt_classes[number]].sqrt() * iou**4 * (is_inside & is_usable)
        for cell in alignment.topk(10).indices.tolist():
            if alignment[cell] > 0 and (cell not in claims or iou[cell] > claims[cell][1]):
                claims[cell] = number, float(iou[cell]), float(alignment[cell])
    assignment = {}
    for cell, (number, _, alignment) in claims.items():
        _, ious, alignments = zip(*(claim for claim in claims.values() if claim[0] == number), strict=True)
        assignment[cell] = number, alignment / (max(alignments) + 1e-7) * max(ious)
    return assignment


def plain_losses(detector, maps, batch):
    sums, total_quality = torch.zeros(3), 0
    for image, labels in enumerate(batch):
        class_logits, side_logits, centres, strides = plain_outputs(detector, maps, image)
        scores, log_bins = class_logits.sigmoid(), side_logits.view(-1, 4, 17).log_softmax(dim=2)
        signs = torch.tensor([-1, -1, 1, 1])
        boxes = centres.repeat(1, 2) + signs * strides * (log_bins.exp() @ torch.arange(17.0))
        padded_size = 32 * (torch.tensor(labels.image_size[::-1]) / 32).ceil()
        is_usable = (centres < padded_size).all(dim=1)
        is_unsure = (box_iou(labels.gt_boxes.tensor[labels.gt_ignore], boxes) >= 0.5).any(dim=0)
        weights, wanted = (is_usable & ~is_unsure).float(), torch.zeros_like(scores)
        assignment = plain_assignment(scores.detach(), boxes.detach(), centres, is_usable, labels)
        for cell, (number, quality) in assignment.items():
            weights[cell], wanted[cell, labels.gt_classes[number]] = labels.gt_weights[number], quality
            total_quality += quality
            box, weight = labels.gt_boxes.tensor[number], quality * labels.gt_weights[number] * ~labels.gt_loose[number]
            distances = (signs * (box - centres[cell].repeat(2)) / strides[cell]).clamp(0, 15.9)
            lower, upper = (log_bins[cell, range(4), distances.long() + step] for step in (0, 1))
            sums[1] += 2 * weight * generalized_box_iou_loss(boxes[cell], box)
            sums[2] -= 0.4 * weight * torch.lerp(lower, upper, distances.frac()).mean()
        errors = (wanted - scores).square() * F.binary_cross_entropy(scores, wanted, reduction="none")
        sums[0] += errors.sum(dim=1) @ weights
    return sums / max(total_quality, len(batch))


@pytest.mark.parametrize(
    ("counts", "sparse_share", "pairs"), [((4, 0, 7), 1, 2**18), ((4, 0, 7), 0, 1), ((1, 12, 3), 1, 1)]
)
def test_losses_and_gradients_are_those_of_one_image_at_a_time(detector, counts, sparse_share, pairs, monkeypatch):
    monkeypatch.setattr("cst_d2.modeling.meta_arch.light_gfl._SPARSE_SHARE", sparse_share)
    monkeypatch.setattr("cst_d2.modeling.targets._PAIRS_ON_CPU", pairs)
    torch.manual_seed(sum(counts))
    maps = random_maps(detector)
    batch = [random_labels(count, size) for count, size in zip(counts, SIZES, strict=True)]
    inputs = [maps[name].requires_grad_() for name in STRIDES]
    inputs += [*detector.box_tower.parameters(), *detector.side_logits.parameters(), detector.class_logits.weight]

    losses = detector.losses(Features(maps, SIZES), Targets(batch))
    actual = torch.stack([losses[name] for name in ("loss_cls", "loss_box_reg", "loss_dfl")])
    expected = plain_losses(detector, maps, batch)
    assert expected.min() > 0
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    gradients = [torch.autograd.grad(values.sum(), inputs) for values in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_a_tower_gives_the_same_on_a_canvas_and_at_single_cells_as_on_each_level(depth):
    torch.manual_seed(depth)
    tower = torch.nn.Sequential(*(conv_block(8, 8) for _ in range(depth)))
    levels = [torch.randn(2, 8, height, width) for height, width in ((5, 7), (3, 4), (1, 1))]
    expected = join_levels([tower(level) for level in levels])
    torch.testing.assert_close(_run_on_canvas([tower], levels)[0], expected)
    for rows in (torch.randperm(96), torch.tensor([95, 0, 40]), torch.arange(0)):
        torch.testing.assert_close(tower_at(list(tower), levels, rows), expected.flatten(0, 1)[rows])


@torch.no_grad()
def test_final_boxes_of_a_batch_with_filler_are_those_of_each_image(detector):
    torch.manual_seed(0)
    maps, corners = random_maps(detector), 50 * torch.rand(3, 30, 2)
    boxes, classes = torch.cat([corners, corners + 40], dim=2), torch.randint(2, (3, 30))
    scores = torch.linspace(1, 0.01, 30) * torch.tensor([[0.13], [1], [0]])  # the last image has only filler
    kept = torch.arange(0, 30, 3).expand(3, -1)
    together = detector.final_boxes(maps, kept, boxes, scores, classes)
    assert together.isfinite().all()
    for image in range(2):
        own_maps = {name: level[image : image + 1] for name, level in maps.items()}
        alone = detector.final_boxes(own_maps, kept[image], boxes[image], scores[image], classes[image])
        torch.testing.assert_close(together[image], alone)


def test_the_refiner_draws_exact_boxes_evenly_and_gives_other_images_no_weight():
    torch.manual_seed(0)
    labels = instances([[0, 0, 9, 9], [1, 1, 9, 9], [2, 2, 9, 9], [3, 3, 3, 9]], [0] * 4, gt_weights=[0.9, 0.1, 1, 1])
    labels.gt_loose = torch.tensor([False, False, True, False])
    boxes, weights = _draw_boxes(Targets([labels] * 100 + [labels[2:], labels[:0]]).padded)
    assert (boxes[..., 2:] > boxes[..., :2]).all() and not weights[100:].any()
    assert set(boxes[:100, :, 0].flatten().tolist()) == {0, 1} and 0.4 < boxes[:100, :, 0].mean() < 0.6
    torch.testing.assert_close(weights[:100], 0.9 - 0.8 * boxes[:100, :, 0])
