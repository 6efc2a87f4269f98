"""Runs CUDA code paths without a GPU.

After `install()`, a tensor sent to `cuda` reports that device and goes through PyTorch's real CUDA autocast, while its
values stay on the CPU. An operator that mixes devices raises, as on a GPU. NCCL, cuDNN, pinned memory and timing are
not emulated. This uses private parts of PyTorch and cannot be undone, so it needs a process of its own.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

_SOURCE = Path(__file__).with_name("accelerator.cpp")
_TORCH = distribution("torch")
_LIBRARIES = Path(str(_TORCH.locate_file("torch/lib")))
_HEADERS = _LIBRARIES.with_name("include")


def why_unavailable() -> str | None:
    """Returns the reason why this machine cannot fake a GPU, or None if it can."""
    return None if sys.platform == "linux" and shutil.which("c++") else "faking CUDA needs Linux and a C++ compiler"


def _build() -> Path:
    """The compiled accelerator.cpp, which is kept for each version of itself and of PyTorch."""
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{_LIBRARIES} {_TORCH.version}".encode()).hexdigest()[:16]
    library = _SOURCE.parent / "__pycache__" / f"accelerator.{key}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        linking = [f"-L{_LIBRARIES}", "-lc10", "-ltorch_cpu", "-shared", "-fPIC"]
        subprocess.run(["c++", "-std=c++20", f"-I{_HEADERS}", _SOURCE, "-o", partial, *linking], check=True)
        partial.replace(library)
    return library


def install(*, count_memory: bool = False) -> Any:
    """Gives this process one `FakeGpu`. Call it before PyTorch is imported, which settles what accelerator there is."""
    if reason := why_unavailable():
        raise SystemExit(reason)
    ctypes.CDLL(str((_LIBRARIES / "libtorch_cpu.so").resolve()))  # first, so that it brings its own C++ runtime
    accelerator = ctypes.CDLL(str(_build()))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU stays out of it
    from fake_cuda.gpu import FakeGpu

    accelerator.use_fake_guard()
    return FakeGpu(count_memory=count_memory).start()
