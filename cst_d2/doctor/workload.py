"""The trainer's step on random images and weights, which the doctor and the benchmarks time. Loading is left out."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling.backbone.resnet import BasicBlock, BottleneckBlock, DeformBottleneckBlock
from detectron2.structures import Boxes, Instances
from torch import nn

from cst_d2.config.files import load_config
from cst_d2.data.loader import Batch
from cst_d2.data.splits import TrainingData
from cst_d2.structures.dataset import Sample
from cst_d2.utils.dotted import as_pairs
from cst_d2.utils.resources import CONFIGS

TRUE_BOXES, PSEUDO_BOXES, CLASSES = 7, 5, 80  # 7 is COCO's mean for an image
RANDOM_START: dict[str, Any] = {"MODEL.WEIGHTS": "", "MODEL.PIXEL_STD": [57.0] * 3, "SOLVER.BASE_LR": 1e-6}
"""The settings under which random weights give finite losses, step after step."""


@dataclass
class Workload:
    """One micro-batch of self-training with a Faster R-CNN.

    Attributes:
        height: The height of every image.
        width: The width of every image.
        batch: The number of labelled images, and that of unlabelled ones.
        config: A file under configs/, without its suffix.
        overrides: KEY VALUE pairs.
    """

    height: int
    width: int
    batch: int
    config: str = "coco/cst_1pct"
    overrides: Sequence[str] = ()

    def settings(self, *, pairs: int) -> CfgNode:
        """Returns the config, set up for untrained teachers, whose five best boxes stand in for a threshold."""
        changes = RANDOM_START | {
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
        return load_config(CONFIGS / f"{self.config}.yaml", [*as_pairs(changes), *self.overrides])

    def draw(self) -> Batch:
        """Seeds PyTorch's generator, and returns random images: two views of each, with boxes for the labelled ones."""
        torch.manual_seed(0)
        count = self.batch
        images = list(torch.randint(256, (4 * count, 3, self.height, self.width), dtype=torch.uint8))
        size = torch.tensor([self.width, self.height])
        targets = []
        for _ in range(count):
            corners = 0.6 * size * torch.rand(TRUE_BOXES, 2)
            sides = size * (0.03 + 0.37 * torch.rand(TRUE_BOXES, 2) ** 2)
            boxes = Boxes(torch.cat([corners, corners + sides], dim=1))
            classes = torch.randint(CLASSES, (TRUE_BOXES,))
            targets.append(Instances((self.height, self.width), gt_boxes=boxes, gt_classes=classes))
        return Batch(images[: 2 * count], targets * 2, images[2 * count : 3 * count], images[3 * count :])


@torch.no_grad()
def damp_residuals(network: nn.Module) -> None:
    """Weakens the last layer of each of Detectron2's residual blocks, so that random activations do not grow."""
    for block in network.modules():
        if isinstance(block, BasicBlock | BottleneckBlock | DeformBottleneckBlock):
            getattr(block, "conv3", block.conv2).norm.weight.fill_(0.2)


@torch.no_grad()
def make_confident(teacher: Any) -> None:
    """Lifts two classes of an untrained Faster R-CNN above the threshold, so that it gives pseudo-labels."""
    teacher.roi_heads.box_predictor.cls_score.bias[:2] = 2.5


def build_trainer(workload: Workload, *, pairs: int) -> Any:
    """Returns a `Trainer` with so many `pairs`, whose random networks cost what trained ones do."""
    from cst_d2.engine.trainer import Trainer  # here, so that a benchmark of stock Detectron2 does not hold its imports

    samples = [Sample("never read", workload.width, workload.height)]
    data = TrainingData([str(number) for number in range(CLASSES)], samples, samples)
    trainer = Trainer(workload.settings(pairs=pairs), data)
    shared_body = trainer.model.students[0].backbone.bottom_up  # as with pretrained weights
    for student, teacher in zip(trainer.model.students, trainer.model.teachers, strict=True):
        student.backbone.bottom_up.load_state_dict(shared_body.state_dict())
        damp_residuals(student)
        teacher.load_state_dict(student.state_dict())
        make_confident(teacher)
    trainer.model.stem.share()
    return trainer


def take_step(trainer: Any, batch: Batch) -> None:
    """Makes one update as train_net.py does, and returns when the device has finished it.

    Raises:
        RuntimeError: If the step has done less than a real one, so that its time would mislead.
    """
    trainer.run_step([batch])
    pseudo_boxes = trainer.losses.means()["pseudo/per_image"]
    if pseudo_boxes < PSEUDO_BOXES - 1:  # one may lie outside the image
        raise RuntimeError(f"The teachers gave {pseudo_boxes:g} boxes for each image, and not {PSEUDO_BOXES}.")
    if trainer.student_optimizer.skipped:
        raise RuntimeError("The step's gradient was not finite.")


def time_steps(step: Callable[[], None], count: int) -> list[float]:
    """Returns the seconds of each of `count` calls of `step`, which follow one to warm up."""
    step()
    seconds = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return seconds
