"""The versions and devices of this machine. This module loads without PyTorch, so that it can say what is missing."""

import os
import platform
import shutil
import subprocess
from importlib import import_module, metadata

from cst_d2.doctor.checks import Verdict, anonymous_line
from cst_d2.utils.hardware import usable_cores
from cst_d2.utils.installation import need_detectron2

_PACKAGES = ("cst_d2", "torch", "torchvision", "detectron2", "timm", "numpy")
_NVIDIA_SMI_SECONDS = 30


def versions() -> dict[str, str | None]:
    """Returns the versions of the system, of Python and of the main packages. A missing package has None."""
    by_name: dict[str, str | None] = {"system": platform.platform(), "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            by_name[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            by_name[package] = None
    return by_name


def check_libraries() -> Verdict:
    """Checks that the libraries for training are installed and can be imported."""
    need_detectron2()
    for module in ("torch", "torchvision", "detectron2.engine", "timm", "cst_d2.engine.trainer"):
        import_module(module)
    return True, "PyTorch, torchvision, Detectron2 and timm load."


def check_devices(requested: str | None) -> Verdict:
    """Describes the processor and the GPUs, or says why PyTorch sees no GPU.

    It fails if the `requested` device cannot be used. With none requested, it fails if NVIDIA's driver lists a GPU that
    PyTorch cannot use, because training would then fall back on the CPU.
    """
    import torch

    cores = f"{usable_cores()} CPU cores ({torch.backends.cpu.get_cpu_capability()})"
    driver = _nvidia_driver()
    if torch.cuda.is_available():
        gpus = ", ".join(_describe_gpu(index) for index in range(torch.cuda.device_count()))
        detail = f"{cores}; {gpus}; CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, driver {driver}."
        ok = True
    else:
        detail = f"{cores}. PyTorch sees no CUDA GPU: {_why_no_gpu(driver)}"
        has_unused_gpu = driver is not None and not _are_gpus_hidden()
        needs_gpu = requested.startswith("cuda") if requested else has_unused_gpu
        ok = not needs_gpu
    if ok and requested:
        torch.zeros(1, device=requested)  # raises for a device that this machine lacks
    return ok, detail


def _describe_gpu(index: int) -> str:
    import torch

    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor})"


def _nvidia_driver() -> str | None:
    """Returns the version of NVIDIA's driver, or None unless `nvidia-smi` lists a GPU."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=_NVIDIA_SMI_SECONDS)
    return next(iter(answer.stdout.split()), None) if answer.returncode == 0 else None


def _are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _why_no_gpu(driver: str | None) -> str:
    """Returns the reason why PyTorch sees no GPU, given the result of `_nvidia_driver`."""
    import torch

    if _are_gpus_hidden():
        return "CUDA_VISIBLE_DEVICES hides them all."
    if driver is None:
        return "`nvidia-smi` is missing or lists none."
    if torch.version.cuda is None:
        return f"driver {driver} lists one, but this build of PyTorch has no CUDA. Install one that has."
    reason = f"driver {driver} lists one, and this PyTorch is built for CUDA {torch.version.cuda}."
    try:
        torch.cuda.init()
    except RuntimeError as error:  # it names the cause, such as a driver that is too old for this build
        return f"{reason} {anonymous_line(str(error))}"
    return reason
