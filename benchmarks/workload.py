"""One training step on random images, in stock Detectron2 and in this project. Loading is left out."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any
from unittest import mock

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from torch import nn

from cst_d2.config.files import load_config
from cst_d2.data.loader import Batch
from cst_d2.data.splits import TrainingData
from cst_d2.structures.dataset import Sample
from cst_d2.utils.hardware import keep_freed_memory
from cst_d2.utils.resources import CONFIGS

TRUE_BOXES, PSEUDO_BOXES, CLASSES = 7, 5, 80  # 7 is COCO's mean
Step = Callable[[], None]


@dataclass
class Workload:
    height: int
    width: int
    batch: int  # labelled images, and as many unlabelled
    config: str = "coco/cst_1pct"
    stock_kernels: bool = False  # in our step too, to show what ours gain
    overrides: Sequence[str] = ()  # KEY VALUE pairs

    def settings(self, *, pairs: int) -> CfgNode:
        """The config's defaults, but for untrained weights, whose five best boxes stand in for a threshold."""
        changes = {
            "MODEL.WEIGHTS": "",
            "MODEL.PIXEL_STD": [57.0] * 3,
            "SOLVER.BASE_LR": 1e-6,
            "SOLVER.IMG_PER_BATCH_LABEL": self.batch,
            "SOLVER.IMG_PER_BATCH_UNLABEL": self.batch,
            "SEMISUPNET.PAIRS": pairs,
            "SEMISUPNET.DCR.ENABLED": pairs == 2,
            "SEMISUPNET.BURN_UP_STEP": 0,
            "SEMISUPNET.BBOX_THRESHOLD": 0.05,
            "SEMISUPNET.CLASS_QUOTA": 0,
            "SEMISUPNET.AVERAGE_IN_BURN_IN": False,
            "TEST.DETECTIONS_PER_IMAGE": PSEUDO_BOXES,
        }
        return load_config(CONFIGS / f"{self.config}.yaml", [*chain(*changes.items()), *self.overrides])

    def draw(self) -> Batch:
        torch.manual_seed(0)
        images = list(torch.randint(256, (4 * self.batch, 3, self.height, self.width), dtype=torch.uint8))
        size, targets = torch.tensor([self.width, self.height]), []
        for _ in range(self.batch):
            corners = 0.6 * size * torch.rand(TRUE_BOXES, 2)
            boxes = torch.cat([corners, corners + size * (0.03 + 0.37 * torch.rand(TRUE_BOXES, 2) ** 2)], dim=1)
            classes = torch.randint(CLASSES, (TRUE_BOXES,))
            targets.append(Instances((self.height, self.width), gt_boxes=Boxes(boxes), gt_classes=classes))
        count = self.batch
        return Batch(images[: 2 * count], targets * 2, images[2 * count : 3 * count], images[3 * count :])


@torch.no_grad()
def _like_trained(network: Any, *, teacher: bool) -> None:
    """Activations that stay finite, and for a teacher two classes above the score floor."""
    for name in ("res2", "res3", "res4", "res5"):
        for block in network.backbone.bottom_up.get_submodule(name):
            getattr(block, "conv3", block.conv2).norm.weight.fill_(0.2)
    if teacher:
        network.roi_heads.box_predictor.cls_score.bias[:2] = 2.5


def plain_step(workload: Workload) -> Step:
    """Unbiased Teacher as it is usually written: two stock models, fp32, one backward call."""
    cfg = workload.settings(pairs=1)
    cfg.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"
    cfg.MODEL.PROPOSAL_GENERATOR.NAME, cfg.MODEL.ROI_HEADS.NAME = "RPN", "StandardROIHeads"
    batch: Any = workload.draw()  # of images, never of cached features
    student: nn.Module = build_model(cfg).train()
    _like_trained(student, teacher=False)
    teacher: Any = copy.deepcopy(student).eval()
    _like_trained(teacher, teacher=True)
    optimizer = torch.optim.SGD([p for p in student.parameters() if p.requires_grad], 1e-6, 0.9, weight_decay=1e-4)

    weak: Any = batch.weak

    def inputs(images: Any, targets: list[Instances]) -> list[dict[str, Any]]:
        return [{"image": image, "instances": target} for image, target in zip(images, targets, strict=True)]

    def step() -> None:
        with torch.no_grad():
            found = teacher.inference([{"image": image} for image in weak], do_postprocess=False)
        assert all(len(each) == PSEUDO_BOXES for each in found)
        pseudo = [Instances(each.image_size, gt_boxes=each.pred_boxes, gt_classes=each.pred_classes) for each in found]
        with EventStorage():
            loss: Any = sum(student(inputs(batch.labeled, batch.targets)).values())
            terms = student(inputs(batch.strong, pseudo))
        loss = loss + sum(term * 4 * name.endswith("cls") for name, term in terms.items())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        weights = student.state_dict()
        teacher.load_state_dict(
            {key: 0.9996 * old + 0.0004 * weights[key] for key, old in teacher.state_dict().items()}
        )
        assert loss.isfinite()

    return step


def _use_stock_kernels() -> None:
    for name, stock in {
        "modeling.build.speed_up_convolutions": lambda model: model.to(memory_format=torch.channels_last),
        "modeling.roi_heads.roi_heads.pool": lambda pooler, maps, boxes: pooler(maps, list(map(Boxes, boxes))),
        "modeling.proposal_generator.rpn.runs_on_patches": lambda head: False,
    }.items():
        mock.patch(f"cst_d2.{name}", stock).start()


def product_trainer(workload: Workload, *, pairs: int) -> Any:
    """Returns a `Trainer` whose networks behave like trained ones."""
    from cst_d2.engine.trainer import Trainer  # here, so that its imports do not count in the plain step's memory

    if workload.stock_kernels:
        _use_stock_kernels()
    else:
        keep_freed_memory()  # as the commands do
    samples = [Sample("never read", workload.width, workload.height)]
    trainer = Trainer(workload.settings(pairs=pairs), TrainingData(list(map(str, range(CLASSES))), samples, samples))
    for student, teacher in zip(trainer.model.students, trainer.model.teachers, strict=True):
        # One backbone for all, as with pretrained weights.
        student.backbone.bottom_up.load_state_dict(trainer.model.students[0].backbone.bottom_up.state_dict())
        _like_trained(student, teacher=False)
        teacher.load_state_dict(student.state_dict())
        _like_trained(teacher, teacher=True)
    trainer.model.stem.share()
    return trainer


def product_step(workload: Workload, *, pairs: int) -> Step:
    """`CycleTrainer.run_step`, which is what train_net.py repeats."""
    batch, trainer = workload.draw(), product_trainer(workload, pairs=pairs)

    def step() -> None:
        trainer.run_step([batch])
        assert trainer.losses.means()["pseudo/per_image"] >= PSEUDO_BOXES - 1  # one may lie outside the image
        assert not trainer.student_optimizer.skipped

    return step
