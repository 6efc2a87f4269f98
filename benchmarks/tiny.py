"""A network so small that everything around it shows: for the benchmarks of faults and of scale."""

import shlex
import sys
from pathlib import Path

from cst_d2.utils.resources import ROOT

SETTINGS = shlex.split("""
    MODEL.DEVICE cpu  MODEL.WEIGHTS ""  MODEL.PIXEL_STD [2e3,2e3,2e3]  SOLVER.AMP.ENABLED False
    MODEL.RESNETS.STEM_OUT_CHANNELS 8  MODEL.RESNETS.RES2_OUT_CHANNELS 8  MODEL.RESNETS.WIDTH_PER_GROUP 2
    MODEL.FPN.OUT_CHANNELS 8  MODEL.ANCHOR_GENERATOR.SIZES [[16],[24],[32],[48],[64]]
    MODEL.RPN.POST_NMS_TOPK_TRAIN 30  MODEL.RPN.POST_NMS_TOPK_TEST 30  MODEL.ROI_BOX_HEAD.FC_DIM 16
    MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 16  MODEL.ROI_HEADS.SCORE_THRESH_TEST 0  TEST.DETECTIONS_PER_IMAGE 20
    INPUT.MIN_SIZE_TRAIN (64,)  INPUT.MIN_SIZE_TEST 64  SOLVER.IMG_PER_BATCH_LABEL 2  SOLVER.IMG_PER_BATCH_UNLABEL 2
    SOLVER.BASE_LR 0.002  SOLVER.WARMUP_ITERS 4  SEMISUPNET.BBOX_THRESHOLD 0.005  SEMISUPNET.UNSUP_LOSS_WEIGHT 1
""")
CST_D2 = [sys.executable, "-c", "from cst_d2.commands.app import main; main()"]


def train_net(config: str, out: Path, options: list[str], settings: list[object]) -> list[str]:
    """The command that trains the tiny network by a config of configs/."""
    start = [sys.executable, ROOT / "train_net.py", "--config-file", ROOT / "configs" / config, *options]
    return list(map(str, [*start, *SETTINGS, *settings, "OUTPUT_DIR", out]))


def descendants(process: int) -> dict[int, list[int]]:
    """The living children of `process` and of theirs, by parent. Linux only."""
    children: dict[int, list[int]] = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = file.read_text().rpartition(")")[2].split()[:2]
            helper = b"resource_tracker" in file.with_name("cmdline").read_bytes()
        except OSError, ValueError:  # it has just ended
            continue
        if state != "Z" and not helper:
            children.setdefault(int(parent), []).append(int(file.parent.name))
    family = [process]
    for member in family:
        family += children.get(member, [])
    return {member: children.get(member, []) for member in family}
