"""Tensors that claim to be on a GPU, and the dispatch mode that computes with them."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fake_cuda import counting

_CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")


class FakeCudaTensor(Tensor):
    host: Tensor  # the values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, host: Tensor) -> FakeCudaTensor:
        tensor = Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=_CUDA
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} got a fake CUDA tensor outside the thread that called install().")

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def tolist(self) -> Any:
        counting.note_wait("tolist")
        return self.host.tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.host.__reduce_ex__(protocol)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` on every tensor of an operator's arguments or results. Several times faster than `tree_map`."""
    if isinstance(value, Tensor):
        return function(value)
    return [_map(function, each) for each in value] if isinstance(value, list | tuple) else value


class FakeGpu(TorchDispatchMode):
    """Runs every operator on the CPU, after checking its devices by CUDA's rules."""

    def __init__(self, *, count_memory: bool) -> None:
        super().__init__()
        self.capability = 8, 0  # 8 has bf16; 7 has fp16 alone
        self.bytes = self.peak_bytes = 0  # of the tensors on the device, if they are counted
        self._counted: set[int] | None = set() if count_memory else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_gpu: dict[int, Tensor] = {}
        on_cpu: list[Tensor] = []

        def unwrap(tensor: Tensor) -> Tensor:
            if isinstance(tensor, FakeCudaTensor):
                on_gpu[id(tensor.host)] = tensor
                return tensor.host
            on_cpu.append(tensor)
            return tensor

        host_args, options = _map(unwrap, args), {key: _map(unwrap, each) for key, each in (kwargs or {}).items()}
        if on_gpu and on_cpu:
            self._check_mixed(func, args, on_cpu)
        if on_gpu and func._opname.startswith("_fused_"):
            self._check_layouts(func, args)
        to_gpu = bool(on_gpu) and not (func._opname == "copy_" and args[0].is_cpu)
        if options.get("device") is not None:
            to_gpu, options["device"] = options["device"].type == "cuda", _CPU
        if on_gpu or to_gpu:
            counting.note_operator(func, args, options, to_gpu=to_gpu)
        result = func(*host_args, **options)
        if not to_gpu:
            return result
        written = on_gpu if func._schema.is_mutable else {}
        wrapped = _map(lambda host: written[id(host)] if id(host) in written else self._wrap(host), result)
        return tuple(wrapped) if isinstance(result, tuple) else wrapped

    @staticmethod
    def _check_mixed(func: Any, args: Any, on_cpu: list[Tensor]) -> None:
        """A GPU operator takes a CPU tensor only to copy it, as an index, or as a scalar that it does not write to."""
        if func._opname == "copy_":
            return
        if func._opname in counting.INDEXING:
            on_cpu = [tensor for tensor in on_cpu if not any(tensor is index for index in args[1])]
        writes_to_cpu = func._schema.is_mutable and any(tensor is args[0] for tensor in on_cpu)
        if writes_to_cpu or any(tensor.dim() for tensor in on_cpu):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got cuda:0 and cpu.")

    @staticmethod
    def _check_layouts(func: Any, args: Any) -> None:
        """CUDA's fused optimisers need a weight, its gradient and its moments to have one memory layout."""
        for group in zip(*(tensors for tensors in args[:4] if tensors), strict=True):
            if len({tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1) for t in group}) > 1:
                raise RuntimeError(f"{func} got tensors with different strides.")

    def _wrap(self, host: Tensor) -> Tensor:
        if self._counted is not None and (storage := host.untyped_storage()).data_ptr() not in self._counted:
            self._counted.add(storage.data_ptr())
            self.bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.bytes)
            weakref.finalize(storage, self._free, storage.data_ptr(), storage.nbytes())
        return FakeCudaTensor(host)

    def _free(self, address: int, size: int) -> None:
        assert self._counted is not None
        self._counted.remove(address)
        self.bytes -= size

    def start(self) -> FakeGpu:
        """Takes over `torch.cuda` and every operator, for the rest of the process."""
        answers = {
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "is_bf16_supported": True,
            "is_current_stream_capturing": False,
            "max_memory_allocated": 0,
            "memory_allocated": 0,
            "memory_reserved": 0,
            "mem_get_info": (80 * 2**30, 80 * 2**30),
        } | dict.fromkeys(("_lazy_init", "manual_seed_all", "set_device", "synchronize", "reset_peak_memory_stats"))
        for name, answer in answers.items():
            setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        torch.cuda.get_device_capability = lambda device=None: self.capability
        torch.accelerator.is_available = lambda: False  # so that data loaders pin no memory
        warnings.filterwarnings("ignore", "'pin_memory' argument")
        torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=)` then moves its data where we see it
        torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data =` cannot change a tensor's class
        torch.autograd.set_multithreading_enabled(False)
        return self.__enter__()
