"""Votes over views, by teachers that see where the bright pixels are."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from helpers import TINY_VIT, tiny_config

from cst_d2.pseudo_masks.corners import Corners
from cst_d2.semisup.pseudo_labels import PseudoLabeler
from cst_d2.semisup.votes import Voter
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


def vote(settings="", corners=None):
    cfg, teachers = tiny_config(f"{SETTINGS} {settings}"), [Teacher([0, 1.0, 0]), Teacher([0, 0.5, 0.5], 100)]
    model = SimpleNamespace(teachers=teachers, students=teachers, labeler=PseudoLabeler.from_config(cfg))
    voter = Voter(cfg, model, [], lambda images: Features({"image": images[0]}, [tuple(images[0].shape[1:])]))
    image = np.zeros((200, 400, 3), np.uint8)
    voter.corners, voter.mask_boxes, image[40:120, 80:160] = corners, lambda _, boxes: boxes + 4, 255
    return voter(image), teachers[0].seen


def test_every_view_votes_for_the_same_place_and_a_missing_vote_lowers_the_score():
    rows, seen = vote()
    assert seen == [(100, 200, 40), (150, 300, 180), (50, 100, 60), (200, 100, 20)]
    consistency = 2 / (1 + np.e)  # Equation 4 at an L1 distance of 1
    expected = [[teacher, 0.2, 0.2, 0.4, 0.6, score, 1, consistency] for teacher, score in enumerate([0.8, 0.6])]
    assert rows.numpy() == pytest.approx(np.array(expected), abs=1e-5)


def test_views_are_not_mirrored_or_turned_where_training_does_neither():
    rows, seen = vote("INPUT.RANDOM_FLIP none INPUT.CACHE.TURN_PROB 0 SEMISUPNET.DCR.ENABLED False")
    assert [left / width for _, width, left in seen] == [0.2] * 4 and (rows[:, 7] == 1).all()


def test_the_voted_boxes_are_snapped():
    rows, _ = vote(corners=Corners([[0] * 4] * 2, [0, 0.5]))
    assert (rows[:, 1:5] * torch.tensor([400, 200] * 2)).numpy() == pytest.approx(np.array([[82, 42, 162, 122]] * 2))
