"""Votes over views, by teachers that see where the bright pixels are."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from helpers import TINY_VIT, tiny_config

from cst_d2.ensemble.voting import vote
from cst_d2.pseudo_masks.corners import Corners
from cst_d2.semisup.cached.votes import Voter
from cst_d2.semisup.pseudo_labels import PseudoLabeler
from cst_d2.structures.detections import Detections
from cst_d2.structures.features import Features

SETTINGS = f"""{TINY_VIT} INPUT.MIN_SIZE_TEST 200 INPUT.MAX_SIZE_TEST 200 SEMISUPNET.VOTE_ZOOMS (1.0,1.5,0.5,1.0)
    SEMISUPNET.BBOX_THRESHOLD 0.1"""


class Teacher:
    device = torch.device("cpu")

    def __init__(self, classes, least_side=0):
        self.classes, self.least_side, self.seen = classes, least_side, []

    def features(self, stem):
        return stem

    def detect(self, features, _):
        rows, columns = (features.maps["image"][0] > 127).nonzero().T
        boxes = Boxes(torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]))
        self.seen.append((*features.image_sizes[0], int(columns.min())))
        found = Instances(features.image_sizes[0], pred_boxes=boxes, scores=torch.tensor([0.8]))
        found.pred_classes = torch.tensor([1])
        return [found[: int(max(found.image_size) > self.least_side)]]

    def classify(self, _, boxes):
        return torch.tensor([self.classes] * len(boxes[0]))


def label(settings="", corners=None):
    cfg, teachers = tiny_config(f"{SETTINGS} {settings}"), [Teacher([0, 1.0, 0]), Teacher([0, 0.5, 0.5], 100)]
    model = SimpleNamespace(teachers=teachers, students=teachers, labeler=PseudoLabeler.from_config(cfg))
    voter = Voter(cfg, model, [], lambda images: Features({"image": images[0]}, [tuple(images[0].shape[1:])]))
    image = np.zeros((200, 400, 3), np.uint8)
    voter.corners, voter.mask_boxes, image[40:120, 80:160] = corners, lambda _, boxes: boxes + 4, 255
    return voter(image), teachers[0].seen


def view(*rows):
    table = np.reshape(rows, (-1, 6))
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))


def test_a_vote_worked_by_hand():
    voted = vote([view([0, 0, 10, 10, 0.6, 0]), view([0, 0, 10, 8, 0.2, 0], [0, 0, 10, 10, 0.3, 1]), view()])
    assert voted.boxes == pytest.approx(np.array([[0, 0, 10, 9.5], [0, 0, 10, 10]]))
    assert voted.scores == pytest.approx([(0.6 + 0.2 * 0.8) / 3, 0.1]) and voted.classes.tolist() == [0, 1]


def test_weak_boxes_around_an_object_do_not_lower_its_score():
    sure, weak = [0, 0, 100, 100, 0.9, 0], ([0, 0, 100, 70, 0.1, 0], [0, 30, 100, 100, 0.1, 0])
    voted = vote([view(sure, *weak)] * 2)
    assert voted.scores == pytest.approx([0.9, 0.1, 0.1]) and voted.boxes[0] == pytest.approx(sure[:4])


@pytest.mark.parametrize("views", [1, 2, 4])
@pytest.mark.parametrize("count", [0, 1, 40])
def test_views_that_agree_change_nothing(views, count):
    rng = np.random.default_rng(count)
    corners, scores = rng.uniform(0, 20, (count, 2)), np.sort(rng.random(count))[::-1]
    found = view(*np.column_stack([corners, corners + rng.uniform(20, 40, (count, 2)), scores, scores > 0.5]))
    voted = vote([found[rng.permutation(count)] for _ in range(views)])
    assert voted.boxes == pytest.approx(found.boxes) and voted.scores == pytest.approx(found.scores)
    assert voted.classes.tolist() == found.classes.tolist()


def test_every_view_votes_for_the_same_place_and_a_missing_vote_lowers_the_score():
    rows, seen = label()
    assert seen == [(100, 200, 40), (300, 150, 30), (50, 100, 60), (200, 100, 20)]
    consistency = 2 / (1 + np.e)  # Equation 4 at an L1 distance of 1
    expected = [[teacher, 0.2, 0.2, 0.4, 0.6, score, 1, consistency] for teacher, score in enumerate([0.8, 0.6])]
    assert rows.numpy() == pytest.approx(np.array(expected), abs=1e-5)


def test_views_are_not_mirrored_or_turned_where_training_does_neither():
    rows, seen = label("INPUT.RANDOM_FLIP none INPUT.CACHE.TURN_PROB 0 SEMISUPNET.DCR.ENABLED False")
    assert [left / width for _, width, left in seen] == [0.2] * 4 and (rows[:, 7] == 1).all()


def test_the_voted_boxes_are_snapped():
    rows, _ = label(corners=Corners([[0] * 4] * 2, [0, 0.5]))
    assert (rows[:, 1:5] * torch.tensor([400, 200] * 2)).numpy() == pytest.approx(np.array([[82, 42, 162, 122]] * 2))


@pytest.mark.parametrize("flip", ["none", "vertical", "both"])
def test_votes_return_to_the_objects_place_from_every_orientation(flip):
    rows, _ = label(f"INPUT.RANDOM_FLIP {flip}")
    assert rows[0, 1:6].tolist() == pytest.approx([0.2, 0.2, 0.4, 0.6, 0.8], abs=1e-5)
