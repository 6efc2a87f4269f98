"""Five training steps of one pair, against the numbers that Unbiased Teacher's official code gave on the same case.

../shared/golden/README.md defines the images, the weights, the config and the tolerance.
"""

import json
import math
import shlex
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import HookBase
from helpers import ROOT, instances, stock_model
from PIL import Image

from cst_d2 import add_cst_config
from cst_d2.data.splits import TrainingData
from cst_d2.engine.trainer import Trainer
from cst_d2.structures.dataset import Annotation, Sample

GOLDEN = ROOT.parent / "shared" / "golden" / "unbiased_teacher.json"
pytestmark = pytest.mark.skipif(not GOLDEN.exists(), reason="Unbiased Teacher's numbers (../shared/golden) are absent")

TOLERANCE = 1e-4
# The focal gamma, the threshold and the unsupervised weight are the project's defaults, and so they are tested too.
SETTINGS = shlex.split("""
    MODEL.DEVICE cpu  MODEL.PIXEL_STD [64.,64.,64.]  MODEL.BACKBONE.NAME build_resnet_fpn_backbone
    MODEL.RESNETS.STEM_OUT_CHANNELS 8  MODEL.RESNETS.RES2_OUT_CHANNELS 8  MODEL.RESNETS.WIDTH_PER_GROUP 4
    MODEL.RESNETS.OUT_FEATURES "['res2','res3','res4','res5']"  MODEL.FPN.IN_FEATURES "['res2','res3','res4','res5']"
    MODEL.FPN.OUT_CHANNELS 8  MODEL.RPN.IN_FEATURES "['p2','p3','p4','p5','p6']"
    MODEL.ANCHOR_GENERATOR.SIZES [[32],[64],[128],[256],[512]]  MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS [[0.25,1.,4.]]
    MODEL.RPN.PRE_NMS_TOPK_TRAIN 10  MODEL.RPN.PRE_NMS_TOPK_TEST 10
    MODEL.RPN.POST_NMS_TOPK_TRAIN 20  MODEL.RPN.POST_NMS_TOPK_TEST 20
    MODEL.RPN.BATCH_SIZE_PER_IMAGE 8192  MODEL.RPN.POSITIVE_FRACTION 0.25
    MODEL.ROI_HEADS.IN_FEATURES "['p2','p3','p4','p5']"  MODEL.ROI_HEADS.NUM_CLASSES 3  MODEL.ROI_BOX_HEAD.FC_DIM 32
    SOLVER.BASE_LR 0.001  SOLVER.WEIGHT_DECAY 0.1  SOLVER.WARMUP_ITERS 3  SOLVER.WARMUP_FACTOR 0.25  SOLVER.STEPS ()
    SOLVER.MAX_ITER 5  SOLVER.AMP.ENABLED False  SOLVER.LOG_PERIOD 1
    SOLVER.IMG_PER_BATCH_LABEL 2  SOLVER.IMG_PER_BATCH_UNLABEL 2  DATALOADER.NUM_WORKERS 0  INPUT.MIN_SIZE_TRAIN (64,)
    SEMISUPNET.PAIRS 1  SEMISUPNET.DCR.ENABLED False  SEMISUPNET.BURN_UP_STEP 2  SEMISUPNET.EMA_KEEP_RATE 0.75
""")
SIZES = [(128, 160), (112, 144)] * 2
OBJECTS = [  # of images 0 and 1; images 2 and 3 are unlabelled
    [(10, 14, 51, 49, 0), (60, 30, 150, 121, 1)],
    [(5, 40, 71, 62, 2), (83, 9, 112, 44, 0), (20, 3, 139, 110, 1)],
]


def weak_view(n):
    c, y, x = np.indices((3, *SIZES[n]))
    return torch.tensor(((n + 1) * x + (c + 1) * y + x * y // 32 + 80 * c) % 256, dtype=torch.uint8)


def strong_view(n):
    view = weak_view(n) // 2 + 64
    view[:, 40:60, 50:90] = 0
    return view


def starting_weight(name, shape):
    u = np.random.RandomState(zlib.crc32(name.encode()) ^ 19).uniform(-1, 1, shape)
    if len(shape) < 2:
        return 1 + 0.1 * u if name.endswith(("norm.weight", "running_var")) else 0.1 * u
    gains = {"cls_score.weight": 3, "anchor_deltas.weight": 0.1}
    return u * math.sqrt(3 / math.prod(shape[1:])) * gains.get(".".join(name.split(".")[-2:]), 1)


class FixedViews(Trainer):
    """The project's loader says which steps have unlabelled images, but every step gets the same views."""

    def build_train_loader(self, cfg):
        labeled = [weak_view(0), weak_view(1), strong_view(0), strong_view(1)]
        targets = [
            instances([row[:4] for row in rows], [row[4] for row in rows], SIZES[n]) for n, rows in enumerate(OBJECTS)
        ]
        for (batch,) in super().build_train_loader(cfg):
            unlabeled = [2, 3] if batch.strong else []
            weak, strong = list(map(weak_view, unlabeled)), list(map(strong_view, unlabeled))
            yield [replace(batch, labeled=labeled, targets=targets * 2, weak=weak, strong=strong)]


class Recorder(HookBase):
    """Notes each step's losses, the pseudo-boxes that the student is given, and sums of both networks' weights."""

    def __init__(self):
        self.steps = []

    def before_train(self):
        student = self.trainer.model.students[0]
        losses = student.losses

        def noting_pseudo_boxes(features, targets):
            if targets.instances[0].has("scores"):
                columns = [(labels.gt_boxes.tensor, labels.scores, labels.gt_classes) for labels in targets.instances]
                self.steps[-1]["pseudo_boxes"] = [torch.column_stack(image).numpy() for image in columns]
            return losses(features, targets)

        student.losses = noting_pseudo_boxes

    def before_step(self):
        self.steps.append({"labeled": {}, "unlabeled": {}})

    def after_step(self):
        step, model = self.steps[-1], self.trainer.model
        for key, (value, _) in self.trainer.storage.latest().items():
            if key.startswith("student1/"):
                _, branch, name = key.split("/")
                step[branch][name] = value
        for role, network in (("student", model.students[0]), ("teacher", model.teachers[0])):
            weights = {name: weight.double() for name, weight in network.state_dict().items()}
            step[role] = {name: [weight.sum(), weight.square().sum()] for name, weight in weights.items()}


def train(folder, *overrides):
    cfg = get_cfg()
    add_cst_config(cfg)
    cfg.merge_from_list([*SETTINGS, *overrides])
    cfg.MODEL.WEIGHTS, cfg.OUTPUT_DIR = str(folder / "start.pth"), str(folder / "run")
    stock = stock_model(cfg).state_dict()
    weights = {name: torch.tensor(starting_weight(name, tensor.shape)).float() for name, tensor in stock.items()}
    torch.save({"model": weights}, cfg.MODEL.WEIGHTS)

    Image.new("RGB", (64, 64)).save(folder / "unused.png")
    samples = [Sample(str(folder / "unused.png"), 64, 64, (Annotation((0, 0, 32, 32), 0),))]
    trainer, recorder = FixedViews(cfg, TrainingData(list("abc"), samples, samples)), Recorder()
    trainer.register_hooks([recorder])
    trainer.train()
    return recorder.steps


def differences(steps):
    """Yields what was compared, and its difference as a share of the recorded magnitude."""

    def difference(ours, official, least_magnitude):
        assert np.shape(ours) == np.shape(official)
        return np.max(np.abs(np.subtract(ours, official)) / np.maximum(np.abs(official), least_magnitude))

    for number, (ours, official) in enumerate(zip(steps, json.loads(GOLDEN.read_text())["steps"], strict=True)):
        trained_losses = {
            "labeled": official["labeled"].keys(),
            "unlabeled": official.get("unlabeled", {}).keys() - {"loss_box_reg", "loss_rpn_loc"},
        }
        for branch, names in trained_losses.items():
            assert ours[branch].keys() == names
            for name in names:
                yield (number, branch, name), difference(ours[branch][name], official[branch][name], 0.01)
        for image, boxes in enumerate(official.get("pseudo_boxes", [])):
            yield (number, "boxes", image), difference(ours["pseudo_boxes"][image], boxes, [100] * 4 + [1, 1])
        for role in ("student", "teacher"):
            for name, sums in official.get(role, {}).items():
                yield (number, role, name), difference(ours[role][name], sums, 1)


def failures(steps):
    return {what: difference for what, difference in differences(steps) if not difference <= TOLERANCE}


def test_one_pair_gives_the_losses_pseudo_boxes_and_weights_of_the_official_code(tmp_path):
    assert failures(train(tmp_path)) == {}


def test_the_comparison_notices_a_slightly_other_moving_average(tmp_path):
    assert "teacher" in {role for _, role, _ in failures(train(tmp_path, "SEMISUPNET.EMA_KEEP_RATE", 0.751))}
