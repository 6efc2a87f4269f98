"""Trains every detector on a fake GPU, in the folder given, and writes what each run did to outcomes.json."""

import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import fake_cuda

gpu = fake_cuda.install()  # before PyTorch is imported
# ruff: noqa: E402

import torch
from helpers import DETECTORS, metrics, tiny_config
from torch.nn.modules.module import register_module_forward_hook

from cst_d2.datasets.generated import write_shapes
from cst_d2.engine import jobs
from cst_d2.modeling import sampling

FOLDER = Path(sys.argv[1])
# The fake GPU's time goes by the number of operators, so all but Faster R-CNN get a body of few layers.
SHALLOW = "MODEL.BACKBONE.NAME build_pyramid MODEL.BACKBONE.BODY test_resnet"
SETTINGS = """MODEL.DEVICE cuda  SOLVER.AMP.ENABLED True  SEMISUPNET.BURN_UP_STEP 1  SEMISUPNET.BBOX_THRESHOLD 0.001
    MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.001  SOLVER.IMG_PER_BATCH_LABEL 1  SOLVER.IMG_PER_BATCH_UNLABEL 1"""


def write_data(name, count):
    file = write_shapes(FOLDER / name, count, count, size=64)
    content = json.loads(file.read_text())
    for entry in content["annotations"]:
        x, y, w, h = entry["bbox"]
        entry["segmentation"] = [[x, y, x + w, y, x + w, y + h, x, y + h]]
    file.write_text(json.dumps(content))
    return [str(file)]


def train(name, settings, capability, steps, *, resume=False):
    gpu.capability, seen = (capability, 0), set()
    body = SHALLOW if settings and "MODEL.BACKBONE" not in settings else ""
    more = ["OUTPUT_DIR", str(FOLDER / name), "SOLVER.MAX_ITER", steps, *data]

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d) and output.requires_grad:
            seen.add(f"{output.device} {output.dtype}")

    try:
        with register_module_forward_hook(note):
            jobs.train(tiny_config(f"{SETTINGS} {body} {settings}", *more), resume=resume)
    except Exception:
        return {"error": traceback.format_exc()}
    scored = json.loads((FOLDER / name / "results.json").read_text())["teacher1"]["step"]
    rows = metrics(FOLDER / name)
    skipped, boxes = (max(row.get(key, -1) for row in rows) for key in ("skipped_steps", "pseudo/per_image"))
    return {"convolutions": sorted(seen), "scored": scored, "metrics": rows, "skipped": skipped, "pseudo_boxes": boxes}


data = ["DATASETS.TRAIN", write_data("train", 2), "DATASETS.TEST", write_data("val", 1)]
outcomes = {}
for name, settings in DETECTORS.items():
    outcomes[f"{name} bf16"] = train(f"{name}_bf16", settings, 8, 2)
    outcomes[f"{name} fp16"] = train(name, settings, 7, 2)
    outcomes[f"{name} resumed"] = train(name, settings, 7, 3, resume=True)
# The fault: the sampler makes its random numbers on the CPU.
with mock.patch.object(sampling, "torch", mock.Mock(wraps=torch, rand=lambda shape, device: torch.rand(shape))):
    outcomes["planted fault"] = train("fault", "", 8, 2)
(FOLDER / "outcomes.json").write_text(json.dumps(outcomes))
