"""Checks that a group of processes, started as for training, can exchange tensors."""

import multiprocessing
import threading
from functools import partial

import torch
from detectron2.utils import comm
from torch import distributed

from cst_d2.doctor.checks import Verdict
from cst_d2.engine.launch import launch
from cst_d2.utils.errors import UserError

_PATIENCE_SECONDS = 120  # for the processes to start, meet and finish
_VALUES = 2**22  # in each exchanged tensor: enough to take the way that gradients take


def check_collectives(device: str, processes: int) -> Verdict:
    """Starts so many `processes` on `device`, and has them exchange known values. Any that hang are killed."""
    other_children = set(multiprocessing.active_children())
    timed_out = threading.Event()

    def end_the_group() -> None:
        timed_out.set()
        for child in set(multiprocessing.active_children()) - other_children:
            child.kill()

    backend = "NCCL" if device == "cuda" else "gloo"
    watchdog = threading.Timer(_PATIENCE_SECONDS, end_the_group)
    watchdog.start()
    try:
        launch(partial(_exchange, device), device, processes)
    except (UserError, RuntimeError) as error:
        if timed_out.is_set():
            hint = " NCCL_DEBUG=INFO shows where, and NCCL_P2P_DISABLE=1 may help." if device == "cuda" else ""
            return (
                False,
                f"A process hangs: {processes} had not finished over {backend} after {_PATIENCE_SECONDS} s.{hint}",
            )
        raise UserError(str(error).removesuffix(" Go on with --resume.")) from error
    finally:
        watchdog.cancel()
    return True, f"all-reduce, broadcast and gather are exact across {processes} processes over {backend}."


def _exchange(device: str) -> None:
    """Runs in each process the collectives that training uses, on whole numbers, which add up without rounding."""
    rank, size = comm.get_rank(), comm.get_world_size()
    pattern = (torch.arange(_VALUES, device=device) % 251).float()

    total = pattern * (rank + 1)
    distributed.all_reduce(total, async_op=True).wait()
    copy = pattern + rank
    distributed.broadcast(copy, src=0)
    is_right = {
        "all-reduce": torch.equal(total, pattern * sum(range(1, size + 1))),
        "broadcast": torch.equal(copy, pattern),
        "gather": comm.all_gather(rank) == list(range(size)),
    }
    for name, right in is_right.items():
        if not right:
            raise UserError(f"Process {rank} got wrong values from the {name}.")
