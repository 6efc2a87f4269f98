"""Turns a slip in a call of the Python interface into a `UserError`, as the command line does for a wrong option."""

import inspect
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

from cst_d2.utils.errors import UserError
from cst_d2.utils.spelling import did_you_mean


class Kind(NamedTuple):
    """A kind of argument: how a message calls it, and the test that its values pass."""

    description: str
    accepts: Callable[[Any], bool]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | Path)


def _is_number(value: Any, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)


def _is_list_of(value: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(accepts, value))


def _are_settings(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) % 2 == 0 and all(isinstance(key, str) for key in value[::2])
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


TEXT = Kind("a string", lambda value: isinstance(value, str))
TEXTS = Kind("a string or a list of strings", lambda value: TEXT.accepts(value) or _is_list_of(value, TEXT.accepts))
PATH = Kind("a path", _is_path)
PATHS = Kind("a path or a list of paths", lambda value: _is_path(value) or _is_list_of(value, _is_path))
FLAG = Kind("True or False", lambda value: isinstance(value, numbers.Integral) and value in (0, 1))
NUMBER = Kind("a number", lambda value: _is_number(value, numbers.Real))
WHOLE_NUMBER = Kind("a whole number, 0 or more", lambda value: _is_number(value, numbers.Integral) and value >= 0)
SETTINGS = Kind('config keys with their values, such as {"SOLVER.MAX_ITER": 500}', _are_settings)


def checked[**Parameters, Result](
    **kinds: Kind,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Returns a decorator that checks the names and the kinds of a function's arguments at every call.

    An iterable of several values, such as a set or `Path.glob(...)`, reaches the function as a list.

    Args:
        kinds: The kind of each parameter, by its name. None passes too where it is the parameter's default.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            bound = _bind(function, args, kwargs)
            for name in bound.arguments.keys() & kinds.keys():
                parameter = bound.signature.parameters[name]
                bound.arguments[name] = _checked_value(function, parameter, kinds[name], bound.arguments[name])
            return function(*bound.args, **bound.kwargs)

        return call

    return decorate


def _bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    signature = inspect.signature(function)
    for name in kwargs:
        if name not in signature.parameters:
            advice = did_you_mean(name, signature.parameters) or f" It takes {', '.join(signature.parameters)}."
            raise UserError(f"cst_d2.{function.__name__} has no argument named {name}.{advice}")
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        usage = ", ".join(
            f"{name}=" if parameter.kind is parameter.KEYWORD_ONLY else name
            for name, parameter in signature.parameters.items()
        )
        raise UserError(f"cst_d2.{function.__name__}({usage}) was called wrongly: {error}.") from None


def _checked_value(function: Callable[..., Any], parameter: inspect.Parameter, kind: Kind, value: Any) -> Any:
    if value is None and parameter.default is None:
        return None
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        value = list(value)
    if not kind.accepts(value):
        subject = f"The argument {parameter.name} of cst_d2.{function.__name__}"
        raise UserError(f"{subject} must be {kind.description}, not {reprlib.repr(value)}.")
    return value
