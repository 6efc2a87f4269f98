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
from collections.abc import Callable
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
from cst_d2.utils.hardware import end_with_parent, usable_cores

Job = Callable[[], object]
_GRACE = 20  # seconds that the others have to end, after one has failed


def argument_parser() -> ArgumentParser:
    """Detectron2's, except that it finds a free port, so that several jobs can share a machine."""
    parser = default_argument_parser()
    parser.set_defaults(dist_url="auto")
    return parser


def launch_main(main: Callable[[Namespace], object], args: Namespace) -> None:
    """Run a script's `main(args)` in the processes that `args` asks for. A user's mistake ends with one message."""
    with exit_on_user_error():
        if not args.config_file:
            raise UserError("--config-file is required.")
        processes = _torchrun_processes() or args.num_gpus * args.num_machines
        device = choose_device(processes, args.opts, args.config_file)
        launch(partial(main, args), device, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


def _torchrun_processes() -> int:
    """How many torchrun has started on all machines; 0 without it."""
    return int(os.environ.get("WORLD_SIZE", 0)) if "LOCAL_RANK" in os.environ else 0


def launch(
    job: Job, device: str, processes: int = 1, machines: int = 1, machine_rank: int = 0, url: str = "auto"
) -> None:
    """Run the picklable `job` in `processes` processes on each of `machines` machines."""
    cuda = device.startswith("cuda")
    started = _torchrun_processes()
    if ":" in device and (started or processes * machines) > 1:
        raise UserError(f"MODEL.DEVICE {device} is one GPU. For several, use cuda and CUDA_VISIBLE_DEVICES.")
    if started:
        if "TORCHELASTIC_RUN_ID" in os.environ:  # each has a session of its own, and would outlive a killed torchrun
            end_with_parent(signal.SIGKILL)
        _join(job, cuda, "env://", int(os.environ["LOCAL_RANK"]), int(os.environ["RANK"]), started)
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

    if cuda:  # between its trainings, `cst-d2 rounds` has used the first GPU in this process
        gc.collect()
        torch.cuda.empty_cache()
    _supervise(partial(_spawned, job, cuda, url, processes, machines, machine_rank), processes)


def _supervise(target: Callable[[int, Connection], None], count: int) -> None:
    """Start `count` processes and forward signals to them. When one fails, end the others and raise the cause."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    children = [context.Process(target=target, args=(rank, pipe[1])) for rank, pipe in enumerate(pipes)]
    signals: list[int] = []

    def pass_on(number: int) -> None:
        signals.append(number)
        for child in filter(BaseProcess.is_alive, children):
            child.kill() if signals.count(signal.SIGINT) > 1 else child.terminate()

    with on_stop_signals(pass_on):
        for child in children:
            child.start()
        while None in (codes := [child.exitcode for child in children]) and not any(codes):
            time.sleep(0.1)  # their loader workers would hold a sentinel open
        deadline = time.monotonic() + _GRACE
        for child in children:
            child.terminate()
        while any(child.is_alive() for child in children) and time.monotonic() < deadline:
            time.sleep(0.1)
        for child in children:
            child.kill()
            child.join()
    if not (any(codes) or signals):
        return
    told = sorted((pipe[0].recv() for pipe in pipes if pipe[0].poll()), key=lambda pair: pair[0])
    endings = [ending for _, ending in told]
    if killed := [(rank, -code) for rank, code in enumerate(codes) if code and code < 0 and not signals]:
        rank, number = killed[0]
        hint = ", as the system does when memory runs out" * (number == signal.SIGKILL)
        raise UserError(f"Process {rank} was ended by {signal.Signals(number).name}{hint}. Go on with --resume.")
    if signals and not any(isinstance(ending, UserError) for ending in endings):
        raise Stopped(signals[0], next((ending.saved for ending in endings if isinstance(ending, Stopped)), None))
    raise endings[0] if endings else UserError(f"The processes ended with the statuses {codes}.")


def _require_gpus(count: int) -> None:
    if count > torch.cuda.device_count():
        raise UserError(
            f"{count} GPUs are asked for, but this machine has {torch.cuda.device_count()}. "
            "Fewer make the same update, by gradient accumulation."
        )


def _spawned(
    job: Job, cuda: bool, url: str, processes: int, machines: int, machine: int, local_rank: int, parent: Connection
) -> None:
    """Tells the parent how and when it failed. The first to fail is the cause; the others lose their peer."""
    end_with_parent(signal.SIGKILL)
    torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // processes)))
    ending: BaseException
    try:
        _join(job, cuda, url, local_rank, machine * processes + local_rank, machines * processes)
        return
    except (UserError, OSError) as error:
        ending = UserError(str(error)[:4000])
    except Stopped as stop:
        ending = stop
    except KeyboardInterrupt:
        ending = Stopped(signal.SIGINT)
    except Exception:
        ending = RuntimeError(f"In process {local_rank}:\n{traceback.format_exc()[-8000:]}")
    parent.send((time.time(), ending))
    os._exit(1)  # a process group whose peers have gone may hang as it is taken down


def _join(job: Job, cuda: bool, url: str, local_rank: int, rank: int, world: int) -> None:
    if cuda:
        _require_gpus(local_rank + 1)
        torch.cuda.set_device(local_rank)
    distributed.init_process_group("nccl" if cuda else "gloo", url, PATIENCE, world, rank)
    firsts = [0] * world  # for each process, the first rank on its machine
    distributed.all_gather_object(firsts, rank - local_rank)
    machines = [[each for each in range(world) if firsts[each] == first] for first in sorted(set(firsts))]
    comm._LOCAL_PROCESS_GROUP = distributed.new_subgroups_by_enumeration(machines)[0]  # for comm.get_local_rank()
    with logging_to_console(logging.INFO if rank == 0 else logging.WARNING):
        job()
    distributed.barrier(device_ids=[local_rank] if cuda else None)
    distributed.destroy_process_group()
