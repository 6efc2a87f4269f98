"""What follows from a config about a run's length, its burn-in and its phases."""

import math

from detectron2.config import CfgNode


def burn_in_steps(cfg: CfgNode) -> int:
    """Returns how many of a run's steps see labelled images alone."""
    if cfg.SEMISUPNET.UNSUP_LOSS_WEIGHT == 0:
        return cfg.SOLVER.MAX_ITER
    return min(cfg.SEMISUPNET.BURN_UP_STEP, cfg.SOLVER.MAX_ITER)


def phase_at(cfg: CfgNode, step: int) -> str:
    """Returns the phase of a step, counted from 1: "supervised", "burn-in" or "self-training"."""
    burn_in = burn_in_steps(cfg)
    if burn_in == cfg.SOLVER.MAX_ITER:
        return "supervised"
    return "burn-in" if step <= burn_in else "self-training"


def uses_unlabeled(cfg: CfgNode) -> bool:
    """Says whether any step of a run sees unlabelled images. It may be asked before `epochs_to_steps`."""
    ends_in_burn_in = 0 < cfg.SOLVER.MAX_ITER <= cfg.SEMISUPNET.BURN_UP_STEP
    return cfg.SEMISUPNET.UNSUP_LOSS_WEIGHT > 0 and not ends_in_burn_in


def has_control(cfg: CfgNode) -> bool:
    """Says whether a run also trains the network `supervised`, which never sees an unlabelled image."""
    return cfg.SEMISUPNET.CONTROL and cfg.SEMISUPNET.UNSUP_LOSS_WEIGHT > 0


def epochs_to_steps(cfg: CfgNode, labeled_images: int) -> None:
    """Turns the schedule that SOLVER.EPOCHS and SOLVER.EPOCH_STEPS state, if any, into one in steps.

    A SOLVER.MAX_ITER that is given stands, and the cuts of the learning rate move with it.

    Args:
        cfg: The config to change.
        labeled_images: The number of images in one epoch.
    """
    solver = cfg.SOLVER
    if not solver.EPOCHS:
        return
    if not solver.MAX_ITER:
        solver.MAX_ITER = solver.EPOCHS * math.ceil(labeled_images / solver.IMG_PER_BATCH_LABEL)
    steps_per_epoch = math.ceil(solver.MAX_ITER / solver.EPOCHS)
    cuts = [epoch * steps_per_epoch for epoch in solver.EPOCH_STEPS]
    solver.STEPS = tuple(cut for cut in cuts if cut < solver.MAX_ITER)
    solver.WARMUP_ITERS = min(solver.WARMUP_ITERS, solver.MAX_ITER // 2)
    solver.CHECKPOINT_PERIOD = min(solver.CHECKPOINT_PERIOD, steps_per_epoch)
    cfg.TEST.EVAL_PERIOD = min(cfg.TEST.EVAL_PERIOD, steps_per_epoch)
