"""One training step on random images, in stock Detectron2 and in this project. Loading is left out."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectron2.modeling import build_model
from detectron2.structures import Instances
from detectron2.utils.events import EventStorage
from torch import nn

from cst_d2.doctor.workload import PSEUDO_BOXES, Workload, build_trainer, damp_residuals, make_confident, take_step

Step = Callable[[], None]


def plain_step(workload: Workload) -> Step:
    """Unbiased Teacher as it is usually written: two stock models, fp32, one backward call."""
    cfg = workload.settings(pairs=1)
    cfg.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"
    cfg.MODEL.PROPOSAL_GENERATOR.NAME, cfg.MODEL.ROI_HEADS.NAME = "RPN", "StandardROIHeads"
    batch: Any = workload.draw()  # of images, never of cached features
    student: nn.Module = build_model(cfg).train()
    damp_residuals(student)
    teacher: Any = copy.deepcopy(student).eval()
    make_confident(teacher)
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


def product_step(workload: Workload, *, pairs: int) -> Step:
    """Returns `Trainer.run_step` on one batch, which is what train_net.py repeats."""
    return partial(take_step, build_trainer(workload, pairs=pairs), workload.draw())
