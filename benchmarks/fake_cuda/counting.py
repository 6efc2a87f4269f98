"""Counts the launches that the host makes on the fake GPU, and the times that it waits for it.

A launch is any operator on the device but a view. So an allocation counts although it launches nothing, and a sort or
an operator on a list of tensors counts once although it launches several kernels.

A wait is a read of a value, a copy to the host, a blocking copy to the device, an index that is a mask or is on the
host, or an operator whose output's shape depends on its input's values, such as `nonzero` and `nms`.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@dataclass
class Counts:
    """Each by the innermost function of cst_d2 that caused it."""

    launches: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)


_OPEN: list[Counts] = []


@contextmanager
def counted() -> Iterator[Counts]:
    _OPEN.append(Counts())
    try:
        yield _OPEN[-1]
    finally:
        _OPEN.pop()


def _caller() -> str:
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("cst_d2."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__'].removeprefix('cst_d2.')}.{frame.f_code.co_name}" if frame else "elsewhere"


def note_wait(cause: str) -> None:
    if _OPEN:
        _OPEN[-1].waits[f"{cause} in {_caller()}"] += 1


def _waits(func: Any, args: Any, options: dict[str, Any], to_gpu: bool) -> bool:
    if func._opname in ("copy_", "_to_copy"):
        source, non_blocking = (args[1], any(args[2:])) if func._opname == "copy_" else (args[0], False)
        return not to_gpu or (source.is_cpu and not (non_blocking or options.get("non_blocking")))
    if func._opname in INDEXING:
        return any(index is not None and (index.dtype == torch.bool or index.is_cpu) for index in args[1])
    return func._opname == "nms" or not _READS_VALUES.isdisjoint(func.tags)


def note_operator(func: Any, args: Any, options: dict[str, Any], *, to_gpu: bool) -> None:
    if _OPEN and not func.is_view:
        _OPEN[-1].launches[_caller()] += 1
        if _waits(func, args, options, to_gpu):
            note_wait(func._opname)
