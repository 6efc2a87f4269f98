"""Turns the failures that a machine's limits cause into messages that name the remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import torch
from detectron2.config import CfgNode

from cst_d2.config.recipe import uses_cached_views
from cst_d2.utils.errors import UserError

# PyTorch and OpenCV have no exception class for a failed allocation in the host's memory.
_FAILED_ALLOCATION = ("can't allocate memory", "not enough memory", "std::bad_alloc", "Insufficient memory")
_NO_ROOM_TO_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def explaining_failures(cfg: CfgNode) -> Iterator[None]:
    """Within this block, too little memory, a full disk and a dead loader worker each raise a `UserError`."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError, cv2.error) as error:
        explanation = _explain(error, cfg)
        if explanation is None:
            raise
        raise UserError(explanation) from error


def _explain(error: Exception, cfg: CfgNode) -> str | None:
    message = str(error)
    workers = cfg.DATALOADER.NUM_WORKERS
    if isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in message:
        return f"The GPU ran out of memory. {_memory_advice(cfg)}"
    if isinstance(error, MemoryError) or any(words in message for words in _FAILED_ALLOCATION):
        return f"The machine ran out of memory. {_memory_advice(cfg)}"
    if isinstance(error, OSError) and error.errno in _NO_ROOM_TO_WRITE:
        place = error.filename or (f"{cfg.OUTPUT_DIR} or /dev/shm" if workers else cfg.OUTPUT_DIR)
        return f"{place} cannot be written: {error.strerror}. The earlier checkpoints are intact; go on with --resume."
    if isinstance(error, RuntimeError) and "DataLoader worker" in message:
        return (
            f"{message.strip().rstrip('.')}. If memory, or /dev/shm, is short, lower DATALOADER.NUM_WORKERS "
            f"(now {workers}). Go on with --resume."
        )
    return None


def _memory_advice(cfg: CfgNode) -> str:
    if uses_cached_views(cfg):
        return (
            f"Lower INPUT.CACHE.MEGABYTES (now {cfg.INPUT.CACHE.MEGABYTES}), "
            f"TEST.CACHE_MEGABYTES (now {cfg.TEST.CACHE_MEGABYTES}) or SOLVER.IMG_PER_PASS "
            f"(now {cfg.SOLVER.IMG_PER_PASS}). Then go on with --resume."
        )
    return (
        f"Lower SOLVER.IMG_PER_PASS (now {cfg.SOLVER.IMG_PER_PASS}), which keeps the batch. If a micro-batch is down "
        "to one labelled image, lower SOLVER.IMG_PER_BATCH_UNLABEL, or the sizes INPUT.MAX_SIZE_TRAIN and "
        "INPUT.MAX_SIZE_TEST. Then go on with --resume."
    )
