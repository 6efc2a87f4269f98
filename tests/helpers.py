"""Tiny models and data for the tests."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances

from cst_d2.config.files import load_config
from cst_d2.data.loader import Batch
from cst_d2.structures.dataset import Annotation, Sample
from cst_d2.structures.detections import Detections

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real test data (../shared/data) is absent")

# Detectron2 fixes the width of ResNet-18, but lets ResNet-50 be narrow.
NARROW = shlex.split("""
    MODEL.RESNETS.STEM_OUT_CHANNELS 8  MODEL.RESNETS.RES2_OUT_CHANNELS 8  MODEL.RESNETS.WIDTH_PER_GROUP 2
    MODEL.FPN.OUT_CHANNELS 8  MODEL.ROI_BOX_HEAD.FC_DIM 16  MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 16
    MODEL.RPN.POST_NMS_TOPK_TRAIN 30  MODEL.RPN.POST_NMS_TOPK_TEST 30  TEST.DETECTIONS_PER_IMAGE 5
    INPUT.MIN_SIZE_TRAIN (64,)  INPUT.MIN_SIZE_TEST 64  MODEL.PIXEL_STD [2e3,2e3,2e3]  MODEL.WEIGHTS ""
    SOLVER.IMG_PER_BATCH_LABEL 2  SOLVER.IMG_PER_BATCH_UNLABEL 2  DATALOADER.NUM_WORKERS 0  SOLVER.AMP.ENABLED False
""")
TINY = NARROW + shlex.split("""
    MODEL.ROI_HEADS.NUM_CLASSES 3  MODEL.ANCHOR_GENERATOR.SIZES [[16],[24],[32],[48],[64]]
    SOLVER.MAX_ITER 4  SOLVER.WARMUP_ITERS 2  SOLVER.BASE_LR 0.001  SOLVER.LOG_PERIOD 1  TEST.EVAL_PERIOD 0
    SEMISUPNET.BURN_UP_STEP 2  SEMISUPNET.BBOX_THRESHOLD 0.05  SEMISUPNET.EMA_KEEP_RATE 0.5
    DATASETS.TRAIN "('coco_2017_train',)"  DATASETS.TEST "('coco_2017_val',)"
    DATALOADER.SUP_PERCENT 50  DATALOADER.RANDOM_DATA_SEED_PATH ""
""")
# With enough detections even a barely trained detector hits something, so that an AP is more than 0.
GUESSING = "MODEL.ROI_HEADS.SCORE_THRESH_TEST 0 TEST.DETECTIONS_PER_IMAGE 300 SOLVER.BASE_LR 0.02"
BASE = ROOT / "configs" / "base.yaml"


def tiny_config(settings="", *more):
    return load_config(BASE, [*TINY, "MODEL.DEVICE", "cpu", *settings.split(), *more])


def stock_model(cfg, state=None):
    """Detectron2's own Faster R-CNN of the same sizes."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"
    cfg.MODEL.PROPOSAL_GENERATOR.NAME = "RPN"
    cfg.MODEL.ROI_HEADS.NAME = "StandardROIHeads"
    model = build_model(cfg)
    if state is not None:
        model.load_state_dict(state, strict=True)
    return model


def liven(detector, seed=0):
    """Give an untrained detector real batch norms and decided heads, so that a comparison has something to compare."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in detector.state_dict().items():
            if ".norm." in name:
                centre = 0.0 if name.endswith(("bias", "mean")) else 0.3 if name.endswith("conv3.norm.weight") else 1.0
                tensor.copy_(centre + 0.2 * (torch.rand(tensor.shape, generator=generator) - 0.3))
            elif name.endswith(("cls_score.weight", "objectness_logits.weight")):
                tensor.mul_(30)
    return detector


def random_image(height=64, width=96, seed=0):
    return torch.randint(256, (3, height, width), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


def instances(boxes, classes, size=(64, 96), **fields):
    return Instances(
        size,
        gt_boxes=Boxes(torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)),
        gt_classes=torch.tensor(classes, dtype=torch.int64),
        **{name: torch.tensor(values, dtype=torch.float32) for name, values in fields.items()},
    )


def random_batch(*, unlabeled=True, boxes=([8, 8, 40, 36], [50, 20, 90, 60])):
    views = [random_image(seed=seed) for seed in range(4)]
    extra = {"weak": views[2:3], "strong": views[3:]} if unlabeled else {}
    return Batch(views[:2], [instances(boxes, list(range(len(boxes))))] * 2, **extra)


def detections(*rows):
    """From rows of x1, y1, x2, y2, score, class."""
    table = np.array(rows, dtype=float).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))


def sample(*rows, **flags):
    """From rows of x1, y1, x2, y2, class."""
    return Sample("image.png", 100, 100, tuple(Annotation(tuple(row[:4]), row[4], **flags) for row in rows))


def noisy_detections(samples, classes, seed):
    """Jittered, repeated and misnamed copies of the labels."""
    rng = np.random.default_rng(seed)
    found = []
    for each in samples:
        rows = []
        for label in each.annotations * 2:
            size = np.tile(np.subtract(label.box[2:], label.box[:2]), 2)
            category = label.category if rng.random() < 0.8 else rng.integers(classes)
            rows.append([*(label.box + size * rng.uniform(-0.2, 0.2, 4)), rng.random(), category])
        found.append(detections(*rows))
    return found


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.json").read_text().splitlines()]


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options
    )


_MASKS = "MODEL.DETECTOR CascadeRCNN MODEL.MASK_ON True "
_MASKS += "MODEL.ROI_MASK_HEAD.CONV_DIM 8 MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION 4"
TINY_ENCODER = "test_vit"  # timm's smallest: six blocks of 64 channels
TINY_DEFAULT = {"MODEL.BACKBONE.BODY": TINY_ENCODER, "MODEL.WEIGHTS": "", "MODEL.FPN.OUT_CHANNELS": 16}
TINY_VIT = f"""
    MODEL.DETECTOR LightGFL  MODEL.BACKBONE.NAME build_frozen_vit  MODEL.BACKBONE.BODY {TINY_ENCODER}
    MODEL.DENSE.IN_FEATURES ['p3','p4','p5']  MODEL.DENSE.NUM_CONVS 2  MODEL.DENSE.REFINE True  SOLVER.OPTIMIZER muon
    INPUT.CACHE.MEGABYTES 1  INPUT.CACHE.VIEW_SIZE 64  INPUT.CACHE.FIRST_VIEWS 2  INPUT.CACHE.VIEWS_PER_STEP 2
    INPUT.CACHE.TURN_PROB 0.5  TEST.CACHE_MEGABYTES 1
"""
DETECTORS = {
    "faster_rcnn": "",
    "gfl": "MODEL.DETECTOR GFL MODEL.DENSE.NUM_CONVS 1",
    "tood": "MODEL.DETECTOR TOOD MODEL.DENSE.NUM_CONVS 1",
    "cascade": "MODEL.DETECTOR CascadeRCNN",
    "cascade_mask": _MASKS,
    "htc": f"{_MASKS} MODEL.ROI_BOX_CASCADE_HEAD.HYBRID True",
    "frozen_vit": TINY_VIT,
}


def with_masks(labels):
    """Each object fills its box."""
    labels.gt_masks = torch.ones(len(labels), 16, 16, dtype=torch.bool)
    labels.gt_frames = labels.gt_boxes.tensor[:, [0, 1, 2, 1, 0, 3]].view(-1, 3, 2)
    return labels
