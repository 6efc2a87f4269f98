"""How much more memory this process can take, within the limits of its machine, its container and its shell."""

import ctypes
import gc
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from cst_d2.utils.errors import UserError

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By a hierarchy's controller, which is "" in cgroup v2: its file of the limit, its file of the usage, and the
# entry of memory.stat that counts the cached files within that usage.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}
_AMPLE_BYTES = 16 * 10**9  # no build of PyTorch needs more to load


def free_bytes(device: str = "cpu", processes: int = 1) -> int:
    """Returns how many more bytes this process can allocate on a device.

    Args:
        device: As in MODEL.DEVICE. `cuda` stands for this process's own GPU.
        processes: How many processes of the job share this machine's main memory equally.
    """
    if device.startswith("cuda"):
        import torch

        unused_by_pytorch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_by_pytorch
    # An Apple GPU has no memory of its own, and so `mps` is counted as the CPU is.
    shared_room = min([psutil.virtual_memory().available, *_room_in_cgroups()])
    return max(0, min([shared_room // processes, *_room_under_ulimits()]))


def _room_in_cgroups() -> Iterator[int]:
    """Yields the bytes left under each limit of this process's control groups and their parents, on Linux."""
    if not _OWN_CGROUPS.is_file():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controller, group_name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cache_entries = _CGROUP_FILES[controller]
        own_group = PurePosixPath(group_name.lstrip("/"))
        for group in (own_group, *own_group.parents):
            folder = _CGROUP_ROOT / controller / group
            try:
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
            except OSError, ValueError:  # the limit is "max", or a container hides this group
                continue
            yield limit - usage + _cached_file_bytes(folder / "memory.stat", cache_entries)


def _cached_file_bytes(statistics: Path, entries: tuple[str, ...]) -> int:
    """Returns how much of a group's usage is cached files, which the kernel gives up when memory is short."""
    rows = map(str.split, statistics.read_text().splitlines()) if statistics.is_file() else ()
    return sum(int(row[1]) for row in rows if row[0] in entries)


def _room_under_ulimits() -> list[int]:
    """Returns the bytes left under `ulimit -v` and `ulimit -d`, for each of the two that is set."""
    process = psutil.Process()
    if not hasattr(process, "rlimit"):
        return []
    usage = process.memory_info()
    rooms = []
    for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
        limit, _ = process.rlimit(resource)
        if limit != psutil.RLIM_INFINITY:
            rooms.append(limit - used + _unused_heap_bytes())
    return rooms


class _HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo2`, whose ninth number is the free bytes within the heap."""

    _fields_ = (("before", 8 * ctypes.c_size_t), ("unused", ctypes.c_size_t), ("after", ctypes.c_size_t))


def _unused_heap_bytes() -> int:
    """Returns the size of the gaps in the heap. A `ulimit` counts them as used, but new tensors fill them first."""
    statistics = getattr(ctypes.CDLL(None), "mallinfo2", None)  # since glibc 2.33
    if statistics is None:
        return 0
    statistics.restype = _HeapStatistics
    return statistics().unused


def return_unused_memory() -> None:
    """Hands back to the system what this process has freed but still holds, so that `free_bytes` counts it."""
    gc.collect()
    psutil.heap_trim()


def require_room_to_import(module: str) -> None:
    """Refuses to go on if a module cannot be loaded under this process's `ulimit`.

    PyTorch's CUDA build maps gigabytes of libraries, and aborts the whole process if it cannot. So under a tight limit
    the import is first tried in another process.
    """
    room = min(_room_under_ulimits(), default=_AMPLE_BYTES)
    if module in sys.modules or room >= _AMPLE_BYTES:
        return
    trial = subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True)
    if trial.returncode != 0:
        raise UserError(
            f"PyTorch and Detectron2 cannot be loaded in the {room / 1e9:.1f} GB of memory that `ulimit` leaves this "
            "process. `ulimit -v` also counts libraries that are only mapped, which are gigabytes in PyTorch's CUDA "
            "build. Raise the limit, or limit the memory in use instead, as a container or `ulimit -d` does."
        )
