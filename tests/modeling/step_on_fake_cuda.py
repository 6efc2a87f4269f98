"""Counts three kinds of update on a fake GPU, and compares its gradients with the CPU's. Prints JSON."""

import json
import math
from unittest import mock

import fake_cuda

fake_cuda.install()  # before PyTorch is imported
# ruff: noqa: E402

import numpy as np
import torch
from fake_cuda.counting import counted
from helpers import NARROW, TINY_ENCODER, TINY_VIT, instances, liven, random_image, tiny_config
from launches import count_default_step

from cst_d2.data.extras import ExtendedBatch
from cst_d2.data.transforms.geometry import Warp
from cst_d2.data.transforms.mixing import MixUpCopyPaste
from cst_d2.doctor.workload import Workload, build_trainer
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Targets


def count_update(batch_size, *settings, mixed=False):
    """The paper's network with narrow layers and few boxes, which changes no count."""
    workload = Workload(32, 64, batch_size, overrides=[*NARROW[: NARROW.index("TEST.DETECTIONS_PER_IMAGE")], *settings])
    batch, trainer = workload.draw(), build_trainer(workload, pairs=2)
    if mixed:
        batch = ExtendedBatch(**vars(batch))
        batch.warps = [Warp((32, 64), (40, 80), (3, 3), (32, 64), flips=(0,))] * batch_size
        mix = MixUpCopyPaste(batch.labeled, batch.targets, 1, 2, np.random.default_rng(0))
        batch.strong, batch.mixes = mix(batch.strong)
    with counted() as counts:
        trainer.run_step([batch])
    return {"launches": counts.launches.total(), "waits": counts.waits, **trainer.losses.means()}


AFFINE = "MODEL.BACKBONE.NAME build_pyramid MODEL.BACKBONE.TRAIN_NORM_AFFINE True"


def losses_and_gradients(device, settings=AFFINE, *, mixed=False):
    cfg = tiny_config(f"MODEL.PIXEL_STD [57.,57.,57.] {settings}")
    detector = liven(build_detector(cfg)).to(device)
    images = [random_image(64, 96).to(device), random_image(40, 70, seed=1).to(device)]
    truth = [instances([[8, 8, 40, 36], [50, 20, 90, 60]], [0, 2]), instances([[5, 9, 40, 30]], [1], (40, 70))]
    torch.manual_seed(0)
    with torch.autocast(device, torch.bfloat16, enabled=mixed, cache_enabled=False):
        losses = detector.losses(detector.features(detector.stem(images)), Targets([each.to(device) for each in truth]))
    sum(losses.values()).backward()
    gradients = {name: each.grad for name, each in detector.named_parameters() if each.grad is not None}
    return {name: each.detach().cpu() for name, each in (losses | gradients).items()}


@torch.no_grad()
def default_detections(device):
    """Of two images, of which the first has more detections, and some that are too weak to be refined."""
    detector = build_detector(tiny_config(f"{TINY_VIT} MODEL.PIXEL_STD [57.,57.,57.] TEST.DETECTIONS_PER_IMAGE 99"))
    detector.class_logits.weight.mul_(10)
    detector = detector.eval().to(device)
    images = [random_image(64, 96).to(device), random_image(16, 20, seed=1).to(device)]
    stem = detector.stem(images)
    middle_logit = detector.detect(detector.features(stem), min_score=0)[0].scores[3:5].logit().mean()
    detector.class_logits.bias.sub_(middle_logit + math.log(9))  # so that four scores are above 0.1
    first, second = detector.detect(detector.features(stem), min_score=0)
    assert len(first) > len(second) > 0 and first.scores[0] > 0.1 > first.scores[-1]
    return {"first": first.pred_boxes.tensor.cpu(), "second": second.pred_boxes.tensor.cpu()}


def largest_error(found, wanted):
    return max(float((found[name] - each).norm() / each.norm().clamp(min=1e-9)) for name, each in wanted.items())


with counted() as planted:
    values = torch.ones(3, device="cuda")
    values[values > 0], values.nonzero(), values.sum().item(), values.tolist(), values.cpu(), values[[0]], values[:1]
    torch.tensor([1], device="cuda"), torch.ones(1).to("cuda", non_blocking=True)
together = losses_and_gradients("cuda", mixed=True)
with mock.patch("torch.compiler.is_compiling", lambda: True):  # every layer then folds its own norm into its weight
    one_by_one = losses_and_gradients("cuda", mixed=True)
default_on_cuda, default_on_cpu = (
    losses_and_gradients(device, TINY_VIT) | default_detections(device) for device in ("cuda", "cpu")
)
outcome = {
    "default detector": count_default_step(
        1, 1, ["MODEL.BACKBONE.BODY", TINY_ENCODER, "INPUT.CACHE.VIEWS_PER_STEP", 0.0]
    ),
    "default detector against the CPU": largest_error(default_on_cuda, default_on_cpu),
    "paper": count_update(4),
    "own data": count_update(1, "SEMISUPNET.CLASS_QUOTA", "1", mixed=True),
    "planted waits": planted.waits.total(),
    "against the CPU": largest_error(losses_and_gradients("cuda"), losses_and_gradients("cpu")),
    "against single layers": largest_error(together, one_by_one),
}
print(json.dumps(outcome))
