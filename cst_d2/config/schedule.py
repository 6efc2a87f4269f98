"""The length of a run and of its burn-in."""

import math

from detectron2.config import CfgNode


def burn_in_steps(cfg: CfgNode) -> int:
    """How many of the run's steps see labelled images alone."""
    if cfg.SEMISUPNET.UNSUP_LOSS_WEIGHT == 0:
        return cfg.SOLVER.MAX_ITER
    return min(cfg.SEMISUPNET.BURN_UP_STEP, cfg.SOLVER.MAX_ITER)


def phase_at(cfg: CfgNode, step: int) -> str:
    """The name of the phase that the `step`-th step belongs to."""
    burn_in = burn_in_steps(cfg)
    return "supervised" if burn_in == cfg.SOLVER.MAX_ITER else "burn-in" if step <= burn_in else "self-training"


def uses_unlabeled(cfg: CfgNode) -> bool:
    """Whether any step sees unlabelled images. It also holds before `epochs_to_steps`."""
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


def has_control(cfg: CfgNode) -> bool:
    """Whether the run also trains the network `supervised`."""
    return cfg.SEMISUPNET.CONTROL and cfg.SEMISUPNET.UNSUP_LOSS_WEIGHT > 0
