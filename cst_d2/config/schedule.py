"""The length of a run and of its burn-in."""

import math

from detectron2.config import CfgNode


def burn_in_steps(cfg: CfgNode) -> int:
    """How many of the run's steps see labelled images alone."""
    if cfg.SEMISUPNET.UNSUP_LOSS_WEIGHT == 0:
        return cfg.SOLVER.MAX_ITER
    return min(cfg.SEMISUPNET.BURN_UP_STEP, cfg.SOLVER.MAX_ITER)


def uses_unlabeled(cfg: CfgNode) -> bool:
    """Also before a length in epochs has been turned into steps."""
    return cfg.SEMISUPNET.UNSUP_LOSS_WEIGHT > 0 and not 0 < cfg.SOLVER.MAX_ITER <= cfg.SEMISUPNET.BURN_UP_STEP


def epochs_to_steps(cfg: CfgNode, labeled_images: int) -> None:
    """With SOLVER.EPOCHS, set the schedule in steps. A MAX_ITER that is given stands, and the cuts move with it."""
    solver = cfg.SOLVER
    if solver.EPOCHS:
        solver.MAX_ITER = solver.MAX_ITER or solver.EPOCHS * math.ceil(labeled_images / solver.IMG_PER_BATCH_LABEL)
        epoch = math.ceil(solver.MAX_ITER / solver.EPOCHS)
        solver.STEPS = tuple(step for cut in solver.EPOCH_STEPS if (step := cut * epoch) < solver.MAX_ITER)
        solver.WARMUP_ITERS = min(solver.WARMUP_ITERS, solver.MAX_ITER // 2)
        periods = solver.CHECKPOINT_PERIOD, cfg.TEST.EVAL_PERIOD
        solver.CHECKPOINT_PERIOD, cfg.TEST.EVAL_PERIOD = (min(period, epoch) for period in periods)
