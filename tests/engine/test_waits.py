"""Counts the calls in an update that would make the host wait for a GPU."""

from collections import Counter

import numpy as np
import torch
from helpers import random_batch, tiny_config
from torch.overrides import TorchFunctionMode

from cst_d2.data.transforms.mixing import MixUpCopyPaste
from cst_d2.data.transforms.warp import Warp
from cst_d2.engine.jobs import build_trainer

READS = {"item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy", "equal"}
SHAPED_BY_VALUES = {"nonzero", "nms", "unique", "masked_select", "repeat_interleave", "bincount"}


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = function.__name__
        if name in ("__getitem__", "__setitem__"):
            indices = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            self.calls["mask"] += any(torch.is_tensor(index) and index.dtype == torch.bool for index in indices)
        elif name in READS | SHAPED_BY_VALUES:
            self.calls[name] += 1
        return function(*arguments, **(options or {}))


def test_an_update_waits_only_where_a_shape_depends_on_the_data(shapes):
    settings = "MODEL.ROI_BOX_HEAD.POOLER_TYPE ROIAlign SEMISUPNET.BBOX_THRESHOLD 0.01 MODEL.RPN.PRE_NMS_TOPK_TRAIN 50"
    settings += " SEMISUPNET.CLASS_QUOTA 1 SEMISUPNET.BURN_UP_STEP 0"
    trainer = build_trainer(tiny_config(f"{settings} MODEL.RPN.PRE_NMS_TOPK_TEST 50 MODEL.RPN.POST_NMS_TOPK_TEST 5"))
    for network in (*trainer.model.students, *trainer.model.teachers):  # one backbone, as from pretrained weights
        network.backbone.load_state_dict(trainer.model.students[0].backbone.state_dict())
    batch = random_batch()
    batch.warps = [Warp((64, 96), (80, 120), (3, 3), (64, 96), flip=0)]
    batch.strong, batch.mixes = MixUpCopyPaste(batch.labeled, batch.targets, 1, 2, np.random.default_rng(0))(
        batch.strong
    )
    trainer.run_step([batch])
    with Waits() as waits:
        trainer.run_step([batch])
    # NMS: the proposals of 8 images, and 2 teachers' detections. Lists: the counts of 6 batches of proposals,
    # 10 poolings and 2 of detections.
    assert +waits.calls == {"nms": 10, "tolist": 18, "nonzero": 2}
