"""`torch.compile` for the parts of a detector whose shapes do not depend on the labels.

It is functions that are compiled, not modules. So networks keep their keys and can be copied, and students and teachers
share the compiled code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ENABLED = ContextVar("compiling", default=False)
# Of one function. A pyramid alone has PyTorch's limit of 8: with and without gradients, for odd and even sides.
_MOST_VERSIONS = 32


@contextmanager
def compiling(enabled: bool) -> Iterator[None]:
    """If `enabled`, every `compilable` function runs compiled within this block."""
    token = _ENABLED.set(enabled)
    try:
        yield
    finally:
        _ENABLED.reset(token)


def compilable[Function: Callable[..., Any]](function: _Function) -> _Function:
    """Marks a function to be compiled, for any image size, at its first call within `compiling`."""

    @cache
    def compiled() -> Callable[..., Any]:
        torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _MOST_VERSIONS)
        return torch.compile(function, dynamic=True)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return (compiled() if _ENABLED.get() else function)(*arguments)

    return cast(Function, call)
