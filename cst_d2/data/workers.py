"""Loader worker processes. They share the parent's memory, ignore the signals that stop a job, and end with it."""

import gc
import multiprocessing
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import cv2
from detectron2.config import CfgNode
from torch.utils.data import DataLoader, Dataset

from cst_d2.utils.hardware import end_with_parent, usable_cores


def _start_worker(_number: int) -> None:
    cv2.setNumThreads(0)
    gc.freeze()  # the collector would copy every page of the parent's objects
    for number in (signal.SIGINT, signal.SIGTERM):  # they reach a job's whole group, which still needs its batches
        signal.signal(number, signal.SIG_IGN)
    end_with_parent(signal.SIGKILL)


@contextmanager
def objects_frozen() -> Iterator[None]:
    """For a long run. A full collection in the parent would copy the pages of all labels too, and take seconds."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _unchanged(item: object) -> object:
    return item


@contextmanager
def loading(dataset: Dataset, cfg: CfgNode, keys: Iterable[object] | None = None) -> Iterator[Iterator[Any]]:
    """The data set's items as they are, made in DATALOADER.NUM_WORKERS processes that end with this block."""
    cv2.setNumThreads(0)  # its thread pool does not survive a fork
    count, others = min(cfg.DATALOADER.NUM_WORKERS, usable_cores()), set(multiprocessing.active_children())
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=keys,
        collate_fn=_unchanged,
        num_workers=count,
        worker_init_fn=_start_worker,
        # Also from a spawned process, whose workers would each import PyTorch and hold the labels anew.
        multiprocessing_context="fork" if count and sys.platform == "linux" else None,
        pin_memory=cfg.MODEL.DEVICE.startswith("cuda"),
    )
    items: Any = None
    try:
        items = iter(loader)
        yield items
    finally:
        try:
            if count and items is not None:
                items._shutdown_workers()
        finally:  # Python would wait for them at its exit
            if count and (left := set(multiprocessing.active_children()) - others):
                _kill(left)


def _kill(workers: set[BaseProcess]) -> None:
    """Unseen by PyTorch's handler, which would raise that a worker has died."""
    in_main = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL) if in_main else None
    try:
        for worker in workers:
            worker.kill()
            worker.join(5)
    finally:
        if handler:
            signal.signal(signal.SIGCHLD, handler)
