"""Starts a job on one or many processes: over NCCL on GPUs, over gloo on CPUs, or inside torchrun's.

Detectron2's own `launch` insists on CUDA, and shows a user's mistake as a traceback from every process.
"""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import time
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import torch
from detectron2.engine import default_argument_parser
from detectron2.utils import comm
from torch import distributed

from cst_d2.config.files import choose_device
from cst_d2.engine.stopping import PATIENCE, on_stop_signals
from cst_d2.utils.console import logging_to_console
from cst_d2.utils.errors import Stopped, UserError, exit_on_user_error
from cst_d2.utils.hardware import end_with_parent, keep_freed_memory, usable_cores

type Job = Callable[[], object]
_GRACE_SECONDS = 20  # that the other processes have to end, after one has failed
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class _Group:
    """The processes that work on one job together.

    Attributes:
        cuda: Whether each process has a GPU.
        url: Where the processes meet, as for `torch.distributed.init_process_group`.
        size: The number of processes on all machines.
    """

    cuda: bool
    url: str
    size: int


def argument_parser() -> ArgumentParser:
    """Returns Detectron2's argument parser, set to find a free port, so that several jobs can share a machine."""
    parser = default_argument_parser()
    parser.set_defaults(dist_url="auto")
    return parser


def launch_main(main: Callable[[Namespace], object], args: Namespace) -> None:
    """Runs a script's `main(args)` in the processes that `args` asks for. A user's mistake ends with one message."""
    with exit_on_user_error():
        if not args.config_file:
            raise UserError("--config-file is required.")
        processes = _torchrun_processes() or args.num_gpus * args.num_machines
        device = choose_device(processes, args.opts, args.config_file)
        if device == "cpu":
            keep_freed_memory()
        launch(partial(main, args), device, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


def launch(
    job: Job, device: str, processes: int = 1, machines: int = 1, machine_rank: int = 0, url: str = "auto"
) -> None:
    """Runs `job` in each of a group of processes, and returns when those of this machine have ended.

    A single process is the calling one. Under torchrun, the group is the one that torchrun has started.

    Args:
        job: A function without arguments that can be pickled.
        device: The value of MODEL.DEVICE.
        processes: The number of processes on each machine.
        machines: The number of machines, each of which makes this call.
        machine_rank: This machine's number, from 0.
        url: The address of machine 0, as tcp://ADDRESS:PORT. With one machine, "auto" finds a free port.
    """
    cuda = device.startswith("cuda")
    torchrun_size = _torchrun_processes()
    size = torchrun_size or processes * machines
    if size > 1 and device not in ("cpu", "cuda"):
        raise UserError(f"MODEL.DEVICE {device} is one GPU. For several, use cuda and CUDA_VISIBLE_DEVICES.")
    if torchrun_size:
        if "TORCHELASTIC_RUN_ID" in os.environ:  # each has a session of its own, and would outlive a killed torchrun
            end_with_parent()
        _run_in_group(job, _Group(cuda, "env://", size), int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]))
        return

    if processes < 1 or not 0 <= machine_rank < machines:
        raise UserError("--num-gpus must be at least 1, and --machine-rank between 0 and --num-machines − 1.")
    if cuda:
        _require_gpus(processes)
    if size == 1:
        with logging_to_console():
            job()
        return

    if url == "auto":
        if machines > 1:
            raise UserError("Several machines need --dist-url tcp://ADDRESS:PORT, that of the machine of rank 0.")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    if cuda:  # between its trainings, `cst-d2 rounds` has used the first GPU in this process
        gc.collect()
        torch.cuda.empty_cache()
    _supervise(partial(_run_as_child, job, _Group(cuda, url, size), processes, machine_rank), processes)


def _torchrun_processes() -> int:
    """Returns the number of processes that torchrun has started on all machines, or 0 without torchrun."""
    return int(os.environ.get("WORLD_SIZE", 0)) if "LOCAL_RANK" in os.environ else 0


def _require_gpus(count: int) -> None:
    if count > torch.cuda.device_count():
        raise UserError(
            f"{count} GPUs are asked for, but this machine has {torch.cuda.device_count()}. "
            "Fewer make the same update, by gradient accumulation."
        )


def _supervise(target: Callable[[int, Connection], None], count: int) -> None:
    """Starts `count` processes and forwards signals to them. When one fails, ends the others and raises the cause.

    Each process calls `target` with its local rank and a pipe, into which it may send the time and cause of a failure.
    """
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    children = [context.Process(target=target, args=(rank, sender)) for rank, (_, sender) in enumerate(pipes)]
    received_signals: list[int] = []

    def forward_signal(number: int) -> None:
        received_signals.append(number)
        is_second_interrupt = received_signals.count(signal.SIGINT) > 1
        for child in filter(BaseProcess.is_alive, children):
            if is_second_interrupt:
                child.kill()
            else:
                child.terminate()

    with on_stop_signals(forward_signal):
        for child in children:
            child.start()
        statuses = _wait_for_end_or_failure(children)
        _end_all(children)

    if any(statuses) or received_signals:
        reports = [receiver.recv() for receiver, _ in pipes if receiver.poll()]
        failures = [failure for _, failure in sorted(reports, key=lambda report: report[0])]
        raise _cause(statuses, failures, received_signals)


def _wait_for_end_or_failure(children: Sequence[BaseProcess]) -> list[int | None]:
    """Returns the exit statuses once all processes have ended or one has failed. A running one has None."""
    while True:
        statuses = [child.exitcode for child in children]
        if None not in statuses or any(statuses):
            return statuses
        time.sleep(_POLL_SECONDS)  # waiting on their sentinels would wait for their loader workers too


def _end_all(children: Sequence[BaseProcess]) -> None:
    """Asks the processes to end, and kills those that have not done so in time."""
    deadline = time.monotonic() + _GRACE_SECONDS
    for child in children:
        child.terminate()
    while any(child.is_alive() for child in children) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    for child in children:
        child.kill()
        child.join()


def _cause(statuses: list[int | None], failures: list[BaseException], received_signals: list[int]) -> BaseException:
    """Returns the exception that tells the user why a group of processes ended early.

    Args:
        statuses: The exit statuses when the first process failed. That of a killed one is minus its signal.
        failures: What the processes reported, earliest first. The first is the cause; the others lost their peer.
        received_signals: The signals that the parent received.
    """
    if received_signals and not any(isinstance(failure, UserError) for failure in failures):
        saved_steps = [failure.saved for failure in failures if isinstance(failure, Stopped)]
        return Stopped(received_signals[0], saved_steps[0] if saved_steps else None)
    for rank, status in enumerate(statuses):
        if status is not None and status < 0 and not received_signals:
            signal_name = signal.Signals(-status).name
            hint = ", as the system does when memory runs out" if signal_name == "SIGKILL" else ""
            return UserError(f"Process {rank} was ended by {signal_name}{hint}. Go on with --resume.")
    return failures[0] if failures else UserError(f"The processes ended with the statuses {statuses}.")


def _run_as_child(
    job: Job, group: _Group, processes: int, machine_rank: int, local_rank: int, to_parent: Connection
) -> None:
    """Runs `job` as one of this machine's `processes`, and tells the parent when and how it failed, if it does."""
    end_with_parent()
    torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // processes)))
    if not group.cuda:
        keep_freed_memory()
    failure: BaseException
    try:
        _run_in_group(job, group, machine_rank * processes + local_rank, local_rank)
        return
    except (UserError, OSError) as error:
        failure = UserError(str(error)[:4000])  # a pipe that is full would block
    except Stopped as stop:
        failure = stop
    except KeyboardInterrupt:
        failure = Stopped(signal.SIGINT)
    except Exception:
        failure = RuntimeError(f"In process {local_rank}:\n{traceback.format_exc()[-8000:]}")
    to_parent.send((time.time(), failure))
    os._exit(1)  # a process group whose peers have gone may hang as it is taken down


def _run_in_group(job: Job, group: _Group, rank: int, local_rank: int) -> None:
    """Joins the group of processes, runs `job`, and leaves the group together with the others."""
    if group.cuda:
        _require_gpus(local_rank + 1)
        torch.cuda.set_device(local_rank)
    backend = "nccl" if group.cuda else "gloo"
    distributed.init_process_group(backend, group.url, timeout=PATIENCE, world_size=group.size, rank=rank)

    # Detectron2's `comm.get_local_rank` needs a subgroup for each machine. A machine is known by its first rank.
    machine_of_rank = [0] * group.size
    distributed.all_gather_object(machine_of_rank, rank - local_rank)
    ranks_by_machine: dict[int, list[int]] = {}
    for other_rank, machine in enumerate(machine_of_rank):
        ranks_by_machine.setdefault(machine, []).append(other_rank)
    comm._LOCAL_PROCESS_GROUP, _ = distributed.new_subgroups_by_enumeration(list(ranks_by_machine.values()))

    with logging_to_console(logging.INFO if rank == 0 else logging.WARNING):
        job()
    distributed.barrier(device_ids=[local_rank] if group.cuda else None)
    distributed.destroy_process_group()
