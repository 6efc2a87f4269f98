"""Starts a job on one or many processes: over NCCL on GPUs, over gloo on CPUs, or inside torchrun's.

Detectron2's own `launch` insists on CUDA, and shows a user's mistake as a traceback from every process.
"""

import logging
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.queues import SimpleQueue

import torch
from torch import distributed, multiprocessing

from cst_d2.console import logging_to_console
from cst_d2.errors import UserError
from cst_d2.hardware import usable_cores

Job = Callable[[], object]
_TIMEOUT = timedelta(hours=1)  # the others wait this long while the first process scores an evaluation


def launch(
    job: Job, device: str, processes: int = 1, machines: int = 1, machine_rank: int = 0, url: str = "auto"
) -> None:
    """Run the picklable `job` in `processes` processes on each of `machines` machines."""
    cuda = device.startswith("cuda")
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:  # torchrun has started them
        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        _join(job, cuda, "env://", int(os.environ["LOCAL_RANK"]), rank, world)
        return
    if processes < 1 or not 0 <= machine_rank < machines:
        raise UserError("--num-gpus must be at least 1, and --machine-rank between 0 and --num-machines − 1.")
    if cuda:
        _require_gpus(processes)
    if processes * machines == 1:
        with logging_to_console():
            job()
        return
    if url == "auto":
        if machines > 1:
            raise UserError("Several machines need --dist-url tcp://ADDRESS:PORT, that of the machine of rank 0.")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"

    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # a line for each process it stops
    mistakes = multiprocessing.get_context("spawn").SimpleQueue()
    try:
        multiprocessing.spawn(_spawned, (job, cuda, url, processes, machines, machine_rank, mistakes), nprocs=processes)
    except (multiprocessing.ProcessExitedException, multiprocessing.ProcessRaisedException):
        if mistakes.empty():
            raise
        raise UserError(mistakes.get()) from None


def _require_gpus(count: int) -> None:
    if count > torch.cuda.device_count():
        raise UserError(
            f"{count} GPUs are asked for, but this machine has {torch.cuda.device_count()}. "
            "Fewer make the same update, by gradient accumulation."
        )


def _spawned(
    local_rank: int, job: Job, cuda: bool, url: str, processes: int, machines: int, machine: int, mistakes: SimpleQueue
) -> None:
    torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // processes)))
    try:
        _join(job, cuda, url, local_rank, machine * processes + local_rank, machines * processes)
    except (UserError, OSError) as error:
        mistakes.put(str(error)[:4000])
        raise


def _join(job: Job, cuda: bool, url: str, local_rank: int, rank: int, world: int) -> None:
    if cuda:
        _require_gpus(local_rank + 1)
        torch.cuda.set_device(local_rank)
    distributed.init_process_group("nccl" if cuda else "gloo", url, _TIMEOUT, world, rank)
    with logging_to_console(logging.INFO if rank == 0 else logging.WARNING):
        job()
    distributed.barrier(device_ids=[local_rank] if cuda else None)
    distributed.destroy_process_group()
