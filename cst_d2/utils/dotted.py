"""Settings under dotted keys, such as SOLVER.MAX_ITER. Needs no Detectron2."""

from collections.abc import Iterator
from typing import Any


def flatten(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting of a nested dict as its dotted key, which starts with `prefix`, and its value."""
    for key, value in node.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def as_pairs(settings: dict[str, Any]) -> list[Any]:
    """Returns the settings as the list KEY, VALUE, KEY, VALUE, ..., as on a command line."""
    return [item for pair in settings.items() for item in pair]
