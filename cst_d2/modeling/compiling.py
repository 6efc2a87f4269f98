"""Applies `torch.compile` to those parts of a detector whose shapes do not depend on the labels.

It compiles functions, not modules. So networks keep their keys and can be copied, and students and teachers share the
compiled code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, cast

import torch

_ENABLED = ContextVar("compiling", default=False)
# How often one function may be compiled. PyTorch's limit is 8, which a feature pyramid alone uses up: it runs with and
# without gradients, on odd and even heights and widths.
_MOST_VERSIONS = 32


@contextmanager
def compiling(enabled: bool) -> Iterator[None]:
    """Runs every `compilable` function compiled within this block, if `enabled`."""
    token = _ENABLED.set(enabled)
    try:
        yield
    finally:
        _ENABLED.reset(token)


def compilable[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a function to be compiled, for any image size, at its first call within `compiling`."""

    @cache
    def compiled_function() -> Callable[..., Any]:
        torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _MOST_VERSIONS)
        return torch.compile(function, dynamic=True)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if _ENABLED.get():
            return compiled_function()(*arguments)
        return function(*arguments)

    return cast(Function, call)
