"""The loader's worker processes. They ignore the signals that stop a job, and end with their parent."""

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

# Forked workers share the parent's memory, where others each import PyTorch and hold the labels anew. But forking is
# safe only on Linux, so elsewhere the platform's own method is used.
_START_METHOD = "fork" if sys.platform == "linux" else None


@contextmanager
def loading(dataset: Dataset, cfg: CfgNode, keys: Iterable[object] | None = None) -> Iterator[Iterator[Any]]:
    """Loads the items of a data set in DATALOADER.NUM_WORKERS processes, which end with this block.

    Args:
        dataset: Makes the items. They are handed on as they are, in pinned memory if MODEL.DEVICE is a CUDA device.
        cfg: Gives the number of workers and the device.
        keys: Which items to load, and in which order. By default all of them are loaded.

    Yields:
        An iterator over the items.
    """
    worker_count = min(cfg.DATALOADER.NUM_WORKERS, usable_cores())
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=keys,
        collate_fn=_unchanged,
        num_workers=worker_count,
        worker_init_fn=_set_up_worker,
        multiprocessing_context=_START_METHOD if worker_count else None,
        pin_memory=cfg.MODEL.DEVICE.startswith("cuda"),
    )
    if not worker_count:
        yield iter(loader)
        return

    other_children = set(multiprocessing.active_children())
    try:
        with _opencv_threads_stopped():
            items: Any = iter(loader)  # this starts the workers
        try:
            yield items
        finally:
            items._shutdown_workers()  # PyTorch has no public way to do so
    finally:  # If starting or ending them was interrupted, Python would wait for the workers at its exit.
        _kill(set(multiprocessing.active_children()) - other_children)


@contextmanager
def objects_frozen() -> Iterator[None]:
    """Hides all present objects from the garbage collector within this block, which is meant to span a long run.

    A full collection would take seconds, and make the parent copy the pages of labels that it shares with its workers.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _opencv_threads_stopped() -> Iterator[None]:
    """Stops OpenCV's threads within this block. They do not survive a fork, so a child would wait for ever."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)


def _set_up_worker(_worker_number: int) -> None:
    cv2.setNumThreads(0)  # the workers already fill the cores
    gc.freeze()  # the collector would copy every page of the parent's objects
    for stop_signal in (signal.SIGINT, signal.SIGTERM):  # they reach the whole job, which still needs its batches
        signal.signal(stop_signal, signal.SIG_IGN)
    end_with_parent()


def _unchanged(item: object) -> object:
    return item


def _kill(workers: set[BaseProcess]) -> None:
    """Kills worker processes without PyTorch's noticing, which would raise an error that a worker has died."""
    # PyTorch learns of it through SIGCHLD, on the platforms that have that signal.
    child_signal = getattr(signal, "SIGCHLD", None)
    handler = None
    if workers and child_signal and threading.current_thread() is threading.main_thread():
        handler = signal.signal(child_signal, signal.SIG_DFL)
    try:
        for worker in workers:
            worker.kill()
            worker.join(5)
    finally:
        if child_signal and handler:
            signal.signal(child_signal, handler)
