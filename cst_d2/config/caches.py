"""Fits the sizes of a run's two caches to the memory that is free, or refuses a run that cannot fit."""

import logging

from detectron2.config import CfgNode
from detectron2.utils import comm

from cst_d2.config.recipe import uses_cached_views
from cst_d2.utils.errors import UserError
from cst_d2.utils.memory import free_bytes, return_unused_memory

logger = logging.getLogger(__name__)

# What one process needs beside its caches. docs/training.md compares these with measured peaks.
_NETWORKS_MEGABYTES = 500  # the weights, their optimiser, and a checkpoint while it is written
_SCORING_MEGABYTES = 400  # a batch of validation images, and the best checkpoint while it is scored again
_ACTIVATION_BYTES = 6  # for each pixel of a micro-batch of cached views and each channel of the pyramid
_SMALLEST_CACHE_MEGABYTES = 200  # about twenty labelled and twenty unlabelled views of the preset `small`
_STEP_MEGABYTES = 100  # sizes are rounded down to this, so that a few megabytes more or less do not change a run


def working_megabytes(cfg: CfgNode, processes: int) -> float:
    """Returns the memory that each of `processes` processes needs to train, without its caches.

    For a run without cached views this is only a lower bound, since its detector may be of any size.
    """
    if not uses_cached_views(cfg):
        return _NETWORKS_MEGABYTES
    batches = (cfg.SOLVER.IMG_PER_BATCH_LABEL, cfg.SOLVER.IMG_PER_BATCH_UNLABEL)
    views = sum(min(batch / processes, cfg.SOLVER.IMG_PER_PASS) for batch in batches)
    pixels = views * cfg.INPUT.CACHE.VIEW_SIZE**2
    activations = _ACTIVATION_BYTES * pixels * cfg.MODEL.FPN.OUT_CHANNELS / 1e6
    return _NETWORKS_MEGABYTES + _SCORING_MEGABYTES + activations


def cache_sizes(cfg: CfgNode, processes: int, processes_on_machine: int) -> tuple[int, int]:
    """Returns the values of INPUT.CACHE.MEGABYTES and TEST.CACHE_MEGABYTES that fit, which are at most the config's.

    The cache of validation images gives way first, because it only saves time.

    Args:
        cfg: Gives the wanted sizes, the batch and the device.
        processes: The number of processes on all machines, which share the cache of views.
        processes_on_machine: The number of those that share this machine's main memory.

    Raises:
        UserError: If there is no room for the networks and a small cache of views.
    """
    wanted_for_views = cfg.INPUT.CACHE.MEGABYTES / processes
    working = working_megabytes(cfg, processes)
    free = free_bytes(cfg.MODEL.DEVICE, processes_on_machine) / 1e6
    if free >= working + wanted_for_views + cfg.TEST.CACHE_MEGABYTES:
        return cfg.INPUT.CACHE.MEGABYTES, cfg.TEST.CACHE_MEGABYTES

    return_unused_memory()  # an earlier run in this process may have left its caches behind
    free = free_bytes(cfg.MODEL.DEVICE, processes_on_machine) / 1e6
    least = working + min(wanted_for_views, _SMALLEST_CACHE_MEGABYTES)
    if free < least:
        kind = "GPU memory" if cfg.MODEL.DEVICE.startswith("cuda") else "memory"
        raise UserError(
            f"Each process of this run needs at least {least / 1e3:.1f} GB of free {kind}, but only "
            f"{free / 1e3:.1f} GB are free, counting any limit of a container or of `ulimit`. Give it more, or choose "
            "a smaller --preset or SOLVER.IMG_PER_PASS."
        )
    room = max((free - working) // _STEP_MEGABYTES * _STEP_MEGABYTES, least - working)
    for_views = min(wanted_for_views, room)
    for_validation = min(cfg.TEST.CACHE_MEGABYTES, room - for_views)
    return round(for_views * processes), int(for_validation)


def with_fitted_caches(cfg: CfgNode) -> CfgNode:
    """Returns the config, or a frozen copy of it whose caches fit into the free memory of every process.

    All processes of a job must call this together.
    """
    own_sizes = cache_sizes(cfg, comm.get_world_size(), comm.get_local_size())
    for_views, for_validation = map(min, zip(*comm.all_gather(own_sizes), strict=True))
    if (for_views, for_validation) == (cfg.INPUT.CACHE.MEGABYTES, cfg.TEST.CACHE_MEGABYTES):
        return cfg
    if comm.is_main_process():
        logger.warning(
            "To fit the free memory, INPUT.CACHE.MEGABYTES is %d in place of %d, and TEST.CACHE_MEGABYTES %d in place "
            "of %d. With more memory, a run scores its validation images faster and trains on more views.",
            for_views,
            cfg.INPUT.CACHE.MEGABYTES,
            for_validation,
            cfg.TEST.CACHE_MEGABYTES,
        )
    fitted = cfg.clone()
    fitted.defrost()
    fitted.INPUT.CACHE.MEGABYTES = for_views
    fitted.TEST.CACHE_MEGABYTES = for_validation
    fitted.freeze()
    return fitted
